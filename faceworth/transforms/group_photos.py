"""Finding the subject's face in a photo whose primary face is a bystander's."""

from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from operator import methodcaller

import apache_beam as beam
import numpy as np
import pyarrow as pa
from apache_beam.pvalue import AsList
from apache_beam.utils.shared import Shared

from faceworth.schemas.job import Block, Partition, PartitionKind
from faceworth.schemas.stages import EmbeddedRun, GroupedRun
from faceworth.scoring.embeddings import find_complete_rows
from faceworth.scoring.expectation import OUTLIER_THRESHOLD
from faceworth.scoring.groups import rank_within_groups
from faceworth.scoring.identity import compare_with_other_images, compute_other_means, find_checkable_images
from faceworth.scoring.image_rows import ImageRows
from faceworth.scoring.matching import SEARCH_THRESHOLD
from faceworth.storage import other_faces
from faceworth.storage.embedding_store import open_embedding_store
from faceworth.storage.progress import Stage
from faceworth.storage.work_directory import WorkFile, open_work_directory
from faceworth.transforms.embedding_worker import EmbeddingWorker
from faceworth.transforms.fan_out import DataclassTransform, MapTasks
from faceworth.transforms.range_tasks import RangeFn

_MAX_FACES_PER_IMAGE = 16  # Bounds the cost of a crowd, whose smallest faces are rarely the subject
_MIN_REPLACEMENT_SIMILARITY = 0.25  # Few bystanders reach it.
# A subject's only other image may itself be the wrong one, and a blurred bystander can then reach the lower limit.
_MIN_SINGLE_MATE_SIMILARITY = OUTLIER_THRESHOLD
_MIN_REPLACEMENT_MARGIN = 0.3  # By which another face must match the subject better than the primary one


@dataclass(eq=False)
class ReselectFaces(DataclassTransform):
    """GroupedRun -> EmbeddedRun. Other faces are embedded only where the primary one does not match its subject."""

    accelerator: str | None
    shared_worker: Shared

    def expand(self, runs: beam.PCollection[GroupedRun]) -> beam.PCollection[EmbeddedRun]:
        """Find the mismatches in each range, and then try their other faces in each partition."""
        range_names = runs | "FindMismatches" >> MapTasks(list_searched_partitions, FindMismatchesFn())
        blocks = runs | "TryOtherFaces" >> MapTasks(
            list_reselection_tasks, ReselectFacesFn(self.shared_worker), (AsList(range_names),), self.accelerator
        )
        return runs | "UpdateBlocks" >> beam.Map(update_blocks, AsList(blocks))


@dataclass(frozen=True)
class ReselectionTask:
    """A partition, and for the name of each of its blocks the other faces that the published run has stored."""

    partition: Partition
    published_other_faces: dict[str, str]


def list_searched_partitions(run: GroupedRun) -> Iterable[Partition]:
    """Return the partitions that can have group photos. Without a detector, an image has one face."""
    return run.plan.partitions if run.job.has_detector else ()


def list_reselection_tasks(run: GroupedRun) -> Iterator[ReselectionTask]:
    """Yield a task for each partition that can have group photos."""
    partitions = list_searched_partitions(run)
    if not partitions:
        return
    published = other_faces.read_published_other_faces(run.job.output_directory)
    for partition in partitions:
        names = {block.name: published[block.name] for block in partition.blocks if block.name in published}
        yield ReselectionTask(partition, names)


def update_blocks(run: GroupedRun, blocks: Iterable[Block]) -> EmbeddedRun:
    """Return `run` with `blocks` in place of the blocks at their offsets."""
    updated_blocks = _index_blocks(blocks)
    partitions = tuple(_replace_blocks(partition, updated_blocks) for partition in run.plan.partitions)
    return EmbeddedRun(replace(run.plan, partitions=partitions), run.dimensions)


def _index_blocks(blocks: Iterable[Block]) -> dict[tuple[str, int], Block]:
    return {(block.partition_name, block.offset): block for block in blocks}


def _replace_blocks(partition: Partition, updated_blocks: Mapping[tuple[str, int], Block]) -> Partition:
    blocks = tuple(updated_blocks.get((partition.name, block.offset), block) for block in partition.blocks)
    return replace(partition, blocks=blocks)


class FindMismatchesFn(RangeFn):
    """Partition -> its name, once the mismatched group photos of its range are written."""

    stage = Stage.GROUP_PHOTOS

    def process(self, partition: Partition, run: GroupedRun) -> Iterator[str]:
        """Write the group photos that do not match their subject, each with the mean of the subject's other images."""
        with self.track_task(run, 0):
            files = self.open_files(run)
            images = files.read_images(partition)
            is_checkable = find_checkable_images(images, run.dimensions)
            similarities = compare_with_other_images(images, is_checkable, files.gallery.model.similarity)
            is_group_photo = (images.get_values("face_count") > 1) & ~images.get_mask("has_given_box")
            rows = np.flatnonzero(is_group_photo & (similarities < SEARCH_THRESHOLD))
            photos = images.table.select(["partition_index", "row_index", "digest", "face_count"])
            photos = photos.append_column("similarity", [similarities])
            photos = photos.append_column("mate_count", [images.count_in_subject(is_checkable) - 1]).take(rows)
            mismatches = ImageRows(photos, compute_other_means(images, is_checkable, rows))
            files.ranges.write_results(WorkFile.GROUP_PHOTOS, partition.name, mismatches.to_table())
        yield partition.name


class ReselectFacesFn(RangeFn):
    """ReselectionTask -> each block whose other faces were tried."""

    stage = Stage.GROUP_PHOTOS

    def __init__(self, shared_worker: Shared) -> None:
        super().__init__()
        self._shared_worker = shared_worker

    def setup(self) -> None:
        """Acquire the process's embedding worker, which loads the models only for its first task."""
        super().setup()
        self._worker: EmbeddingWorker = self._shared_worker.acquire(EmbeddingWorker)
        self._worker.retain()

    def teardown(self) -> None:
        """Release the embedding worker."""
        super().teardown()
        self._worker.release()

    def process(self, task: ReselectionTask, run: GroupedRun, _range_names: Iterable[str]) -> Iterator[Block]:
        """Store and compare the other faces of the partition's mismatches, and update its foreign rows.

        The side input `_range_names` delays the task until all mismatches are written.
        """
        partition = task.partition
        with self.track_task(run, partition.row_count):
            ranges = self.open_files(run).ranges
            mismatches = ranges.read_results(WorkFile.GROUP_PHOTOS, partition.name)
            if len(mismatches) == 0:
                return
            blocks = self._reselect_faces(task, run, ImageRows.from_table(mismatches))
            ranges.write_foreign_rows(_replace_blocks(partition, _index_blocks(blocks)))
        yield from blocks

    def _reselect_faces(self, task: ReselectionTask, run: GroupedRun, mismatches: ImageRows) -> list[Block]:
        face_counts = np.minimum(mismatches.get_values("face_count"), _MAX_FACES_PER_IMAGE)
        trials = mismatches.take(np.arange(len(mismatches)).repeat(face_counts - 1))  # One for each other face
        faces_by_block = _list_other_faces(task.partition, run, trials.table)
        self._store_other_faces(task, run, faces_by_block)

        block_sizes = [(block.other_faces, len(faces)) for block, faces in faces_by_block.items()]
        stored_faces = Partition.from_block_sizes("", block_sizes, PartitionKind.OTHER_FACES)
        embeddings, _ = open_embedding_store(run.plan).read_partition_embeddings(stored_faces, run.dimensions)
        complete_rows = find_complete_rows(embeddings, run.dimensions)
        similarity = self.open_files(run).gallery.model.similarity
        similarities = np.full(len(embeddings), -np.inf)
        similarities[complete_rows] = similarity.compare_rows(embeddings, trials.embeddings)[complete_rows]
        image_rows = trials.get_values("row_index")
        selected_trials = select_replacements(
            image_rows, similarities, trials.get_values("similarity"), trials.get_values("mate_count")
        )

        updated_blocks = []
        for block, face_block in zip(faces_by_block, stored_faces.blocks, strict=True):
            block_trials = selected_trials[_is_in_block(selected_trials, face_block)]
            block_rows = (image_rows[block_trials] - block.offset).tolist()
            face_rows = (block_trials - face_block.offset).tolist()
            updated_blocks.append(replace(block, replaced_rows=tuple(zip(block_rows, face_rows, strict=True))))
        return updated_blocks

    def _store_other_faces(self, task: ReselectionTask, run: GroupedRun, faces_by_block: dict[Block, pa.Table]) -> None:
        """Store each block's other faces, and embed only those that the published run has not stored."""
        store = open_embedding_store(run.plan)
        futures = []
        source_names_by_block = {}
        for block, faces in faces_by_block.items():
            if other_faces.is_block_stored(store, block.other_faces):
                continue
            source_names = []
            published_name = task.published_other_faces.get(block.name)
            if published_name and other_faces.is_block_stored(store, published_name):
                source_names.append(published_name)
            new_faces = faces.filter(~other_faces.find_stored_faces(store, source_names, faces))
            if len(new_faces) > 0:
                source_names.append(other_faces.format_other_faces_name(new_faces))
                futures.append(self._submit_faces(run, new_faces))
            if len(new_faces) < len(faces):
                source_names_by_block[block] = source_names
        for future in futures:
            future.result()
        for block, source_names in source_names_by_block.items():
            other_faces.assemble_other_faces(store, source_names, faces_by_block[block], run.dimensions)

    def _submit_faces(self, run: GroupedRun, faces: pa.Table) -> Future:
        block_name = other_faces.format_other_faces_name(faces)
        embed_faces = methodcaller("embed_other_faces", block_name, faces, faces["rank"].to_pylist())
        return self._worker.submit_task(run.plan, embed_faces)


def _list_other_faces(partition: Partition, run: GroupedRun, trials: pa.Table) -> dict[Block, pa.Table]:
    """Return each block that has some of `trials`, with its `other_faces` named, and the table of those faces."""
    samples = open_work_directory(run.job).read_table(WorkFile.SAMPLES, partition.name, ["uri", "box", "landmarks"])
    rows = trials["row_index"].to_numpy()
    all_faces = samples.take(rows).append_column("digest", trials["digest"])
    all_faces = all_faces.append_column("rank", [1 + rank_within_groups(rows)])  # The primary face has rank 0.
    faces_by_block = {}
    for block in partition.blocks:
        faces = all_faces.filter(_is_in_block(rows, block))
        if len(faces) > 0:
            named_block = replace(block, other_faces=other_faces.format_other_faces_name(faces))
            faces_by_block[named_block] = faces
    return faces_by_block


def _is_in_block(row_indices: np.ndarray, block: Block) -> np.ndarray:
    return (row_indices >= block.offset) & (row_indices < block.offset + block.row_count)


def select_replacements(
    image_indices: np.ndarray, similarities: np.ndarray, primary_similarities: np.ndarray, mate_counts: np.ndarray
) -> np.ndarray:
    """Return the index of each image's best other face, if it matches the subject clearly better than the first.

    Args:
        image_indices: The image of each other face.
        similarities: Each face's similarity to the subject's other images.
        primary_similarities: That of the primary face of its image.
        mate_counts: The number of those other images.
    """
    order = np.lexsort((-similarities, image_indices))
    best_faces = order[rank_within_groups(image_indices[order]) == 0]
    min_similarities = np.where(mate_counts == 1, _MIN_SINGLE_MATE_SIMILARITY, _MIN_REPLACEMENT_SIMILARITY)
    thresholds = np.maximum(min_similarities, primary_similarities + _MIN_REPLACEMENT_MARGIN)
    return best_faces[similarities[best_faces] > thresholds[best_faces]]
