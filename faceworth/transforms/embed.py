"""The embedding stage."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from operator import add
from typing import TYPE_CHECKING

import apache_beam as beam
import numpy as np
import pyarrow.compute as pc
from apache_beam.transforms.window import GlobalWindows
from apache_beam.utils.shared import Shared
from apache_beam.utils.windowed_value import WindowedValue

from faceworth.filesystem.prefetch import prefetch
from faceworth.planning.removal_check import validate_removals
from faceworth.planning.usability_checks import exceeds_failure_limit
from faceworth.schemas.errors import CorruptFileError, FaceworthError
from faceworth.schemas.job import FACE_TABLE, Block, Partition
from faceworth.schemas.stages import BlockResult, EmbeddedRun, Plan, StoredRun
from faceworth.storage.embedding_store import find_unmeasured_faces, open_embedding_store
from faceworth.storage.progress import Stage
from faceworth.transforms import metrics
from faceworth.transforms.embedding_worker import EmbeddingWorker
from faceworth.transforms.fan_out import DataclassTransform, MapTasks, MergeFn
from faceworth.transforms.group_photos import ReselectFaces
from faceworth.transforms.grouping import GroupBySubject

if TYPE_CHECKING:
    from faceworth.transforms.embed_block import BlockEmbedder


@dataclass(eq=False)
class EmbedFaces(DataclassTransform):
    """Detect and embed the face of each image's subject, on every core or GPU of each worker.

    Input: one Plan. Output: one EmbeddedRun.

    Args:
        accelerator: Beam's resource hint of that name, for only the steps that run networks.
        shared_worker: The handle of the loaded models, for a later stage to use them too.

    Raises:
        FaceworthError: On a worker, if a model cannot be run, or if too many images are unreadable or have no face.
    """

    accelerator: str | None = None
    shared_worker: Shared = field(default_factory=Shared)

    def expand(self, plans: beam.PCollection[Plan]) -> beam.PCollection[EmbeddedRun]:
        shared_worker = self.shared_worker
        return (
            plans
            | EmbedBlocks(self.accelerator, shared_worker)
            | GroupBySubject()
            | ReselectFaces(self.accelerator, shared_worker)
        )


@dataclass(eq=False)
class EmbedBlocks(DataclassTransform):
    """Plan -> StoredRun. Verifies the stored blocks, and embeds the primary faces of the pending and invalid ones."""

    accelerator: str | None = None
    shared_worker: Shared = field(default_factory=Shared)

    def expand(self, plans: beam.PCollection[Plan]) -> beam.PCollection[StoredRun]:
        stored_total = (
            plans
            | "VerifyBlocks" >> MapTasks(list_stored_partitions, VerifyBlocksFn())
            | "MergeStoredResults" >> beam.CombineGlobally(MergeFn(BlockResult)).as_singleton_view()
        )
        new_total = (
            plans
            | "AddInvalidBlocks" >> beam.Map(add_invalid_blocks, stored_total)
            | "EmbedPendingBlocks"
            >> MapTasks(list_pending_blocks, EmbedBlocksFn(self.shared_worker), accelerator=self.accelerator)
            | "MergeResults" >> beam.CombineGlobally(MergeFn(BlockResult)).as_singleton_view()
        )
        return plans | "CheckFailureRate" >> beam.Map(validate_embeddings, stored_total, new_total)


def add_invalid_blocks(plan: Plan, stored: BlockResult) -> Plan:
    image_count = plan.pending_image_count + sum(block.row_count for block in stored.invalid_blocks)
    return replace(plan, pending_blocks=plan.pending_blocks + stored.invalid_blocks, pending_image_count=image_count)


def list_pending_blocks(plan: Plan) -> Iterable[Block]:
    return plan.pending_blocks


def list_stored_partitions(plan: Plan) -> Iterator[Partition]:
    """Yield each partition with only the blocks that are not pending."""
    pending_names = {block.name for block in plan.pending_blocks}
    for partition in plan.partitions:
        blocks = tuple(block for block in partition.blocks if block.name not in pending_names)
        if blocks:
            yield replace(partition, blocks=blocks)


def validate_embeddings(plan: Plan, stored: BlockResult, new: BlockResult) -> StoredRun:
    total = stored + new
    lost_status = "unreadable" if plan.job.has_images else "no_face"
    if plan.removal_allowance is not None and total.status_counts[lost_status] > plan.removal_allowance:
        tables = (open_embedding_store(plan).read_partition_faces(p, ["key", "status"]) for p in plan.partitions)
        validate_removals(
            plan.job, (np.asarray(t["key"].filter(pc.not_equal(t["status"], lost_status))) for t in tables)
        )
    image_count = total.status_counts.total()
    failure_count = image_count - total.status_counts["ok"]
    if exceeds_failure_limit(plan.job, failure_count, image_count):
        cause, cause_count = total.error_counts.most_common(1)[0]
        raise FaceworthError(
            f"{failure_count:,} of {image_count:,} images are unreadable or have no face, so nothing was published. "
            f"The most frequent cause ({cause_count:,} images): {cause}"
        )
    store = open_embedding_store(plan)
    dimensions = {}
    for name in plan.job.comparator_names:
        blocks = (block for partition in plan.partitions for block in partition.blocks)
        dimensions[name] = next(filter(None, (store.read_embeddings(name, b.name)[0].shape[1] for b in blocks)))
    return StoredRun(plan, dimensions)


def _count_images(result: BlockResult, has_images: bool = True) -> None:
    """Scoring counts the images with a face, because it may change their status."""
    metrics.count_statuses({status: count for status, count in result.status_counts.items() if status != "ok"})
    cache_hit_count = result.status_counts.total() - result.embedded_count if has_images else 0
    metrics.count_embeddings(embedded_count=result.embedded_count, cache_hit_count=cache_hit_count)


class VerifyBlocksFn(beam.DoFn):
    """Partition -> the BlockResult of its blocks, which were stored before this stage."""

    def process(self, partition: Partition, plan: Plan) -> Iterator[BlockResult]:
        results = prefetch(partial(_verify_block, plan), partition.blocks, open_embedding_store(plan).io_concurrency)
        result = reduce(add, results)
        _count_images(result, plan.job.has_images)
        yield result


def _verify_block(plan: Plan, block: Block) -> BlockResult:
    """A block is invalid if a shard is corrupt, or if it is of format 1 and lacks the newer measures."""
    store = open_embedding_store(plan)
    if not plan.job.has_images:  # Its import has verified it.
        return BlockResult.from_faces(store.read_faces(block.name, ["status", "error"]))
    with suppress(CorruptFileError):
        faces = store.read_faces(block.name)
        if not find_unmeasured_faces(faces).any() and all(
            store.has_intact_shard(name, block.name) for name in store.table_names if name != FACE_TABLE
        ):
            return BlockResult.from_faces(faces)
    return BlockResult(invalid_blocks=(block,))


class EmbedBlocksFn(beam.DoFn):
    """Block -> its BlockResult, once it is stored.

    `process` returns before its block is done, so that one thread of any runner keeps all devices of a worker busy and
    batches span blocks. All instances in a process share one EmbeddingWorker, which the last `teardown` stops.
    """

    def __init__(self, shared_worker: Shared) -> None:
        self._shared_worker = shared_worker

    def setup(self) -> None:
        self._worker: EmbeddingWorker = self._shared_worker.acquire(EmbeddingWorker)
        self._pending: deque[Future[tuple[BlockResult, float]]] = deque()
        self._worker.retain()

    def process(self, block: Block, plan: Plan) -> Iterator[BlockResult]:
        self._pending.append(self._worker.submit_task(plan, partial(_time_block, block, plan.pending_image_count)))
        yield from self._collect_blocks(self._worker.max_pending_blocks)

    def finish_bundle(self) -> Iterator[WindowedValue]:
        yield from map(GlobalWindows.windowed_value, self._collect_blocks(0))

    def teardown(self) -> None:
        for future in self._pending:
            future.cancel()
        self._worker.release()

    def _collect_blocks(self, max_pending: int) -> Iterator[BlockResult]:
        while self._pending and (len(self._pending) > max_pending or self._pending[0].done()):
            result, seconds = self._pending.popleft().result()
            metrics.record_latency(Stage.EMBEDDING, seconds)
            _count_images(result)
            yield result


def _time_block(block: Block, total_count: int, embedder: "BlockEmbedder") -> tuple[BlockResult, float]:
    start_time = time.perf_counter()
    return embedder.embed_block(block, total_count), time.perf_counter() - start_time
