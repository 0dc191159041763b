"""Finding the subject's face in a photo whose primary face is a bystander's."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from operator import methodcaller

import apache_beam as beam
import numpy as np
import pyarrow as pa
from apache_beam.pvalue import AsList
from apache_beam.utils.shared import Shared

from faceworth.schemas.fingerprints import compute_fingerprint
from faceworth.schemas.job import OTHER_FACES_PREFIX, Block, Partition
from faceworth.schemas.stages import CentroidRun, EmbeddedRun
from faceworth.scoring.embeddings import find_complete_rows
from faceworth.scoring.identity import SEARCH_THRESHOLD, select_replacements
from faceworth.storage.embedding_store import open_embedding_store
from faceworth.storage.progress import Stage
from faceworth.storage.work_directory import WorkFile, open_work_directory
from faceworth.transforms.centroids import Subjects
from faceworth.transforms.embedding_worker import EmbeddingWorker
from faceworth.transforms.fan_out import DataclassTransform, MapTasks, TaskFn

_MAX_FACES_PER_IMAGE = 16


@dataclass(eq=False)
class ReselectFaces(DataclassTransform):
    """CentroidRun -> EmbeddedRun. Other faces are embedded only where the primary one does not match its subject."""

    accelerator: str | None
    shared_worker: Shared

    def expand(self, runs: beam.PCollection[CentroidRun]) -> beam.PCollection[EmbeddedRun]:
        blocks = runs | "TryOtherFaces" >> MapTasks(
            list_searched_partitions, ReselectFacesFn(self.shared_worker), accelerator=self.accelerator
        )
        return runs | "UpdateBlocks" >> beam.Map(update_blocks, AsList(blocks))


def list_searched_partitions(run: CentroidRun) -> Iterable[Partition]:
    return run.plan.partitions if run.job.detector.kind != "none" else ()


def update_blocks(run: CentroidRun, blocks: Iterable[Block]) -> EmbeddedRun:
    updated = {(block.partition_name, block.offset): block for block in blocks}
    partitions = tuple(
        replace(partition, blocks=tuple(updated.get((partition.name, b.offset), b) for b in partition.blocks))
        for partition in run.plan.partitions
    )
    corrected_names = tuple(sorted({block.partition_name for block in updated.values() if block.replaced_rows}))
    return EmbeddedRun(replace(run.plan, partitions=partitions), run.dimensions, corrected_names)


class ReselectFacesFn(TaskFn):
    """Partition -> each block whose other faces were tried, once they and the centroids' corrections are stored."""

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

    def process(self, partition: Partition, run: CentroidRun) -> Iterator[Block]:
        with self.track_task(run, partition.row_count):
            blocks = self._reselect_faces(partition, run)
        yield from blocks

    def _reselect_faces(self, partition: Partition, run: CentroidRun) -> list[Block]:
        store, work_directory = open_embedding_store(run.plan), open_work_directory(run.job)
        samples = work_directory.read_table(
            WorkFile.SAMPLES, partition.name, ["subject_key", "uri", "box", "landmarks"]
        )
        faces = store.read_partition_faces(partition, ["face_count", "digest"])
        face_counts = np.minimum(faces["face_count"].fill_null(0), _MAX_FACES_PER_IMAGE)
        if not len(rows := np.flatnonzero((face_counts > 1) & np.asarray(samples["box"].is_null()))):
            return []
        subjects = self.load_shared(lambda: Subjects.load(run))
        primaries = np.hstack([store.take_embeddings(*item, partition.blocks, rows) for item in run.dimensions.items()])
        subject_indices = np.searchsorted(subjects.keys, samples["subject_key"].take(rows))
        similarities = subjects.index.compare_with_other_images(primaries, primaries, subject_indices)

        # One trial for each other face of each mismatched image. `trials` index the arrays above.
        mismatched = np.flatnonzero(similarities < SEARCH_THRESHOLD)
        trials = mismatched.repeat(face_counts[rows[mismatched]] - 1)
        blocks = self._store_other_faces(partition, run, samples.append_column("digest", faces["digest"]), rows[trials])
        if not blocks:
            return []
        other_faces = Partition.from_block_sizes("", [(block.other_faces, count) for block, count in blocks])
        others, _ = store.read_partition_embeddings(other_faces, run.dimensions)
        other_similarities = subjects.index.compare_with_other_images(
            others, primaries[trials], subject_indices[trials]
        )
        other_similarities[np.setdiff1d(np.arange(len(others)), find_complete_rows(others, run.dimensions))] = -np.inf
        chosen = select_replacements(trials, other_similarities, similarities[trials])

        corrections = {
            "subject_index": subject_indices[trials[chosen]],
            "difference": pa.array(list(others[chosen] - primaries[trials[chosen]]), pa.list_(pa.float32())),
        }
        work_directory.write_table(WorkFile.CENTROID_CORRECTIONS, pa.table(corrections), partition.name)
        updated_blocks = []
        for (block, _), other in zip(blocks, other_faces.blocks, strict=True):
            indices = chosen[(chosen >= other.offset) & (chosen < other.offset + other.row_count)]
            pairs = zip((rows[trials[indices]] - block.offset).tolist(), (indices - other.offset).tolist(), strict=True)
            updated_blocks.append(replace(block, replaced_rows=tuple(pairs)))
        return updated_blocks

    def _store_other_faces(
        self, partition: Partition, run: CentroidRun, samples: pa.Table, rows: np.ndarray
    ) -> list[tuple[Block, int]]:
        """Return each block with some of `rows`, and their number. A row is repeated for each of its other faces."""
        store, blocks, futures = open_embedding_store(run.plan), [], []
        for block in partition.blocks:
            if len(block_rows := rows[(rows >= block.offset) & (rows < block.offset + block.row_count)]):
                images, ranks = (
                    samples.take(block_rows),
                    1 + np.arange(len(block_rows)) - block_rows.searchsorted(block_rows),
                )
                name = OTHER_FACES_PREFIX + compute_fingerprint(images["digest"].to_pylist(), ranks.tolist())
                blocks.append((replace(block, other_faces=name), len(block_rows)))
                if not all(store.has_intact_shard(table, name) for table in store.table_names):
                    task = methodcaller("embed_other_faces", name, images, ranks.tolist())
                    futures.append(self._worker.submit_task(run.plan, task))
        for future in futures:
            future.result()
        return blocks
