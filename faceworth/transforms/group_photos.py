"""Finding the subject's face in a photo whose primary face is a bystander's."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from operator import methodcaller

import apache_beam as beam
import numpy as np
import pyarrow as pa
from apache_beam.pvalue import AsList
from apache_beam.utils.shared import Shared

from faceworth.schemas.fingerprints import compute_fingerprint
from faceworth.schemas.job import OTHER_FACES_PREFIX, Block, Partition
from faceworth.schemas.stages import EmbeddedRun, GroupedRun
from faceworth.scoring.embeddings import find_complete_rows
from faceworth.scoring.identity import compare_with_other_images, compute_other_means, find_checkable_images
from faceworth.scoring.image_rows import ImageRows
from faceworth.scoring.matching import SEARCH_THRESHOLD
from faceworth.storage.embedding_store import open_embedding_store
from faceworth.storage.progress import Stage
from faceworth.storage.work_directory import WorkFile, open_work_directory
from faceworth.transforms.embedding_worker import EmbeddingWorker
from faceworth.transforms.fan_out import DataclassTransform, MapTasks
from faceworth.transforms.range_tasks import RangeFn

_MAX_FACES_PER_IMAGE = 16
_MIN_REPLACEMENT_SIMILARITY = 0.25  # Few bystanders reach it.
_MIN_REPLACEMENT_MARGIN = 0.3  # By which another face must match the subject better than the primary one


@dataclass(eq=False)
class ReselectFaces(DataclassTransform):
    """GroupedRun -> EmbeddedRun. Other faces are embedded only where the primary one does not match its subject."""

    accelerator: str | None
    shared_worker: Shared

    def expand(self, runs: beam.PCollection[GroupedRun]) -> beam.PCollection[EmbeddedRun]:
        range_names = runs | "FindMismatches" >> MapTasks(list_searched_partitions, FindMismatchesFn())
        blocks = runs | "TryOtherFaces" >> MapTasks(
            list_searched_partitions, ReselectFacesFn(self.shared_worker), (AsList(range_names),), self.accelerator
        )
        return runs | "UpdateBlocks" >> beam.Map(update_blocks, AsList(blocks))


def list_searched_partitions(run: GroupedRun) -> Iterable[Partition]:
    return run.plan.partitions if run.job.has_detector else ()


def update_blocks(run: GroupedRun, blocks: Iterable[Block]) -> EmbeddedRun:
    updated = {(block.partition_name, block.offset): block for block in blocks}
    partitions = tuple(_replace_blocks(partition, updated) for partition in run.plan.partitions)
    return EmbeddedRun(replace(run.plan, partitions=partitions), run.dimensions)


def _replace_blocks(partition: Partition, updated: Mapping[tuple[str, int], Block]) -> Partition:
    blocks = tuple(updated.get((partition.name, block.offset), block) for block in partition.blocks)
    return replace(partition, blocks=blocks)


class FindMismatchesFn(RangeFn):
    """Write one range's group photos that do not match their subject, each with the mean of its other images."""

    stage = Stage.GROUP_PHOTOS

    def process(self, partition: Partition, run: GroupedRun) -> Iterator[str]:
        with self.track_task(run, 0):
            files = self.open_files(run)
            images = files.read_images(partition)
            is_checkable = find_checkable_images(images, run.dimensions)
            similarities = compare_with_other_images(images, is_checkable, files.gallery.model.similarity)
            is_group_photo = (images.get_values("face_count") > 1) & ~images.get_mask("has_given_box")
            rows = np.flatnonzero(is_group_photo & (similarities < SEARCH_THRESHOLD))
            photos = images.table.select(["partition_index", "row_index", "digest", "face_count"])
            photos = photos.append_column("similarity", [similarities]).take(rows)
            mismatches = ImageRows(photos, compute_other_means(images, is_checkable, rows))
            files.ranges.write_results(WorkFile.GROUP_PHOTOS, partition.name, mismatches.to_table())
        yield partition.name


class ReselectFacesFn(RangeFn):
    """Partition -> each block whose other faces were tried, once they are stored and its foreign rows are updated."""

    stage = Stage.GROUP_PHOTOS

    def __init__(self, shared_worker: Shared) -> None:
        super().__init__()
        self._shared_worker = shared_worker

    def setup(self) -> None:
        super().setup()
        self._worker: EmbeddingWorker = self._shared_worker.acquire(EmbeddingWorker)
        self._worker.retain()

    def teardown(self) -> None:
        super().teardown()
        self._worker.release()

    def process(self, partition: Partition, run: GroupedRun, _range_names: Iterable[str]) -> Iterator[Block]:
        """The side input `_range_names` delays the task until all mismatches are written."""
        with self.track_task(run, partition.row_count):
            ranges = self.open_files(run).ranges
            mismatches = ranges.read_results(WorkFile.GROUP_PHOTOS, partition.name)
            if len(mismatches) == 0:
                return
            blocks = self._reselect_faces(partition, run, ImageRows.from_table(mismatches))
            ranges.write_foreign_rows(_replace_blocks(partition, {(partition.name, b.offset): b for b in blocks}))
        yield from blocks

    def _reselect_faces(self, partition: Partition, run: GroupedRun, mismatches: ImageRows) -> list[Block]:
        face_counts = np.minimum(mismatches.get_values("face_count"), _MAX_FACES_PER_IMAGE)
        trials = mismatches.take(np.arange(len(mismatches)).repeat(face_counts - 1))  # One for each other face
        rows = trials.get_values("row_index")
        blocks = self._store_other_faces(partition, run, trials.table)
        other_faces = Partition.from_block_sizes("", [(block.other_faces, count) for block, count in blocks])
        others, _ = open_embedding_store(run.plan).read_partition_embeddings(other_faces, run.dimensions)
        complete_rows = find_complete_rows(others, run.dimensions)
        similarity = self.open_files(run).gallery.model.similarity
        similarities = np.full(len(others), -np.inf)
        similarities[complete_rows] = similarity.compare_rows(others, trials.embeddings)[complete_rows]
        chosen = select_replacements(rows, similarities, trials.get_values("similarity"))

        updated_blocks = []
        for (block, _), other in zip(blocks, other_faces.blocks, strict=True):
            indices = chosen[(chosen >= other.offset) & (chosen < other.offset + other.row_count)]
            pairs = zip((rows[indices] - block.offset).tolist(), (indices - other.offset).tolist(), strict=True)
            updated_blocks.append(replace(block, replaced_rows=tuple(pairs)))
        return updated_blocks

    def _store_other_faces(self, partition: Partition, run: GroupedRun, trials: pa.Table) -> list[tuple[Block, int]]:
        """Return each block with some of `trials`, and their number. An image is repeated for each other face."""
        store = open_embedding_store(run.plan)
        samples = open_work_directory(run.job).read_table(WorkFile.SAMPLES, partition.name, ["uri", "box", "landmarks"])
        all_rows = trials["row_index"].to_numpy()
        blocks = []
        futures = []
        for block in partition.blocks:
            is_in_block = (all_rows >= block.offset) & (all_rows < block.offset + block.row_count)
            rows = all_rows[is_in_block]
            if len(rows) == 0:
                continue
            images = samples.take(rows).append_column("digest", trials["digest"].filter(is_in_block))
            ranks = (1 + np.arange(len(rows)) - rows.searchsorted(rows)).tolist()
            name = OTHER_FACES_PREFIX + compute_fingerprint(images["digest"].to_pylist(), ranks)
            blocks.append((replace(block, other_faces=name), len(rows)))
            if not all(store.has_intact_shard(table, name) for table in store.table_names):
                task = methodcaller("embed_other_faces", name, images, ranks)
                futures.append(self._worker.submit_task(run.plan, task))
        for future in futures:
            future.result()
        return blocks


def select_replacements(
    image_indices: np.ndarray, similarities: np.ndarray, primary_similarities: np.ndarray
) -> np.ndarray:
    """Return the index of each image's best other face, if it matches the subject clearly better than the first."""
    order = np.lexsort((-similarities, image_indices))
    best = order[np.unique(image_indices[order], return_index=True)[1]]
    thresholds = np.maximum(_MIN_REPLACEMENT_SIMILARITY, primary_similarities[best] + _MIN_REPLACEMENT_MARGIN)
    return best[similarities[best] > thresholds]
