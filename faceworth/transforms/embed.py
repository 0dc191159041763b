"""The embedding stage."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

import apache_beam as beam
import numpy as np
import pyarrow.compute as pc
from apache_beam.transforms.window import GlobalWindows
from apache_beam.utils.shared import Shared
from apache_beam.utils.windowed_value import WindowedValue

from faceworth.filesystem.prefetch import prefetch
from faceworth.planning.removal_checks import validate_removals
from faceworth.planning.usability_checks import exceeds_failure_limit
from faceworth.schemas.errors import CorruptFileError, FaceworthError
from faceworth.schemas.job import Block, Partition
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
        """Embed each image's primary face, and then the other faces of the group photos that need it."""
        return (
            plans
            | EmbedBlocks(self.accelerator, self.shared_worker)
            | GroupBySubject()
            | ReselectFaces(self.accelerator, self.shared_worker)
        )


@dataclass(eq=False)
class EmbedBlocks(DataclassTransform):
    """Run the models on each image's primary face, and store the results.

    Input: one Plan. Output: one StoredRun. The arguments are those of `EmbedFaces`.
    """

    accelerator: str | None = None
    shared_worker: Shared = field(default_factory=Shared)

    def expand(self, plans: beam.PCollection[Plan]) -> beam.PCollection[StoredRun]:
        """Verify the stored blocks, and embed the pending and the invalid ones."""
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
    """Return `plan` with the stored blocks that failed their verification as pending blocks."""
    image_count = plan.pending_image_count + sum(block.row_count for block in stored.invalid_blocks)
    return replace(plan, pending_blocks=plan.pending_blocks + stored.invalid_blocks, pending_image_count=image_count)


def list_pending_blocks(plan: Plan) -> Iterable[Block]:
    """Return the blocks to embed."""
    return plan.pending_blocks


def list_stored_partitions(plan: Plan) -> Iterator[Partition]:
    """Yield each partition with only the blocks that are not pending."""
    pending_names = {block.name for block in plan.pending_blocks}
    for partition in plan.partitions:
        blocks = tuple(block for block in partition.blocks if block.name not in pending_names)
        if blocks:
            yield replace(partition, blocks=blocks)


def validate_embeddings(plan: Plan, stored: BlockResult, new: BlockResult) -> StoredRun:
    """Return the stage's result. Raises FaceworthError if too many images are unreadable or have no face."""
    total = stored + new
    _validate_lost_images(plan, total)
    _validate_failure_rate(plan, total)
    dimensions = {name: _read_dimension(plan, name) for name in plan.job.comparator_names}
    return StoredRun(plan, dimensions)


def _validate_lost_images(plan: Plan, total: BlockResult) -> None:
    """Count an image that has become unreadable as removed from the earlier run, and check the removals again."""
    lost_status = "unreadable" if plan.job.has_images else "no_face"
    if plan.removal_allowance is None or total.status_counts[lost_status] <= plan.removal_allowance:
        return
    store = open_embedding_store(plan)

    def read_present_keys() -> Iterator[np.ndarray]:
        for partition in plan.partitions:
            faces = store.read_partition_faces(partition, ["key", "status"])
            is_present = pc.not_equal(faces["status"], lost_status)
            yield np.asarray(faces["key"].filter(is_present))

    validate_removals(plan.job, read_present_keys())


def _validate_failure_rate(plan: Plan, total: BlockResult) -> None:
    image_count = total.status_counts.total()
    failure_count = image_count - total.status_counts["ok"]
    if exceeds_failure_limit(plan.job, failure_count, image_count):
        cause, cause_count = total.error_counts.most_common(1)[0]
        raise FaceworthError(
            f"{failure_count:,} of {image_count:,} images are unreadable or have no face, so nothing was published. "
            f"The most frequent cause ({cause_count:,} images): {cause}"
        )


def _read_dimension(plan: Plan, comparator_name: str) -> int:
    """Return the dimension of the comparator's first stored embedding."""
    store = open_embedding_store(plan)
    for partition in plan.partitions:
        for block in partition.blocks:
            embeddings, _ = store.read_embeddings(comparator_name, block.name)
            if embeddings.shape[1] > 0:
                return embeddings.shape[1]
    raise FaceworthError(f"no image has an embedding from {comparator_name}")


def _count_images(result: BlockResult, has_images: bool = True) -> None:
    """Add `result` to the metrics. A later stage counts the images with a face, because it may change their status."""
    metrics.count_statuses({status: count for status, count in result.status_counts.items() if status != "ok"})
    cache_hit_count = result.status_counts.total() - result.embedded_count if has_images else 0
    metrics.count_embeddings(embedded_count=result.embedded_count, cache_hit_count=cache_hit_count)


class VerifyBlocksFn(beam.DoFn):
    """Partition -> the BlockResult of its blocks, which were stored before this stage."""

    def process(self, partition: Partition, plan: Plan) -> Iterator[BlockResult]:
        """Read every shard of the partition's blocks, and yield their merged result."""
        thread_count = open_embedding_store(plan).io_concurrency
        block_results = prefetch(partial(_verify_block, plan), partition.blocks, thread_count)
        result = sum(block_results, BlockResult())
        _count_images(result, plan.job.has_images)
        yield result


def _verify_block(plan: Plan, block: Block) -> BlockResult:
    """Return the block's counts, or list it as invalid if a shard is corrupt or lacks the measures after format 1."""
    store = open_embedding_store(plan)
    if not plan.job.has_images:  # Its import has verified it.
        return BlockResult.from_faces(store.read_faces(block.name, ["status", "error"]))
    invalid_result = BlockResult(invalid_blocks=(block,))
    try:
        faces = store.read_faces(block.name)
    except CorruptFileError:
        return invalid_result
    if find_unmeasured_faces(faces).any():
        return invalid_result
    if not all(store.has_intact_shard(spec.name, block.name) for spec in plan.job.models.crop_models):
        return invalid_result
    return BlockResult.from_faces(faces)


class EmbedBlocksFn(beam.DoFn):
    """Block -> its BlockResult, once it is stored.

    `process` returns before its block is done, so that one thread of any runner keeps all devices of a worker busy and
    batches span blocks. All instances in a process share one EmbeddingWorker, which the last `teardown` stops.
    """

    def __init__(self, shared_worker: Shared) -> None:
        self._shared_worker = shared_worker

    def setup(self) -> None:
        """Retain the process's EmbeddingWorker."""
        self._worker: EmbeddingWorker = self._shared_worker.acquire(EmbeddingWorker)
        self._pending: deque[Future[tuple[BlockResult, float]]] = deque()
        self._worker.retain()

    def process(self, block: Block, plan: Plan) -> Iterator[BlockResult]:
        """Submit `block`, and yield the results of earlier blocks. It waits only if too many are pending."""
        task = partial(_time_block, block, plan.pending_image_count)
        self._pending.append(self._worker.submit_task(plan, task))
        yield from self._collect_blocks(self._worker.max_pending_blocks)

    def finish_bundle(self) -> Iterator[WindowedValue]:
        """Wait for all pending blocks, and yield their results."""
        for result in self._collect_blocks(max_pending=0):
            yield GlobalWindows.windowed_value(result)

    def teardown(self) -> None:
        """Cancel the blocks that have not started, and release the worker."""
        for future in self._pending:
            future.cancel()
        self._worker.release()

    def _collect_blocks(self, max_pending: int) -> Iterator[BlockResult]:
        """Yield the oldest blocks' results while they are done, or while more than `max_pending` blocks are pending."""
        while self._pending:
            if len(self._pending) <= max_pending and not self._pending[0].done():
                return
            result, seconds = self._pending.popleft().result()
            metrics.record_latency(Stage.EMBEDDING, seconds)
            _count_images(result)
            yield result


def _time_block(block: Block, total_count: int, embedder: "BlockEmbedder") -> tuple[BlockResult, float]:
    """Embed `block`, and return its result and the seconds that it took."""
    start_time = time.perf_counter()
    result = embedder.embed_block(block, total_count)
    return result, time.perf_counter() - start_time
