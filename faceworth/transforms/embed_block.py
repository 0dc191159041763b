"""Embedding one block: reuse what is stored, compute the rest, and store it."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import compress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.filesystem.remote import export_options
from faceworth.imaging.alignment import ALIGNED_SIDE, get_aligned_face
from faceworth.inference.batches import FaceResults
from faceworth.inference.engine import ProgressCallback, start_engine
from faceworth.inference.search import ImageTask
from faceworth.models.weights_staging import fetch_staged_models
from faceworth.readers.images import read_images_with_options
from faceworth.schemas.columns import STORED_FACE_SCHEMA, STORED_QUALITIES, cast_to_schema
from faceworth.schemas.errors import CorruptFileError, FaceworthError
from faceworth.schemas.job import FACE_TABLE, Block, PartitionKind
from faceworth.schemas.stages import BlockResult, Plan
from faceworth.scoring.embeddings import has_embedding
from faceworth.storage.embedding_store import EmbeddingStore, find_unmeasured_faces, open_embedding_store, replace_rows
from faceworth.storage.progress import ProgressWriter, Stage
from faceworth.storage.work_directory import WorkFile, open_work_directory
from faceworth.transforms import block_columns

_MAX_TEMPLATE_ERROR = 0.1  # Pixels. An image that is one pixel larger than a crop moves the template by more.

_logger = logging.getLogger(__name__)


class _EmbeddingRows:
    """One comparator's results for a block. An unknown embedding is zero."""

    def __init__(self, table: str, row_count: int, comparator_index: int, columns: slice) -> None:
        self._table = table
        self._comparator_index = comparator_index
        self._columns = columns  # Of FaceResults.embeddings
        self._embeddings = np.zeros((row_count, columns.stop - columns.start), np.float32)
        self._qualities = np.full((row_count, len(STORED_QUALITIES)), np.nan)

    def find_unknown_rows(self) -> np.ndarray:
        """Return a mask of the rows without a result."""
        return ~has_embedding(self._embeddings)

    def copy_stored_rows(
        self, rows: np.ndarray, store: EmbeddingStore, block_name: str, stored_rows: np.ndarray
    ) -> None:
        """Fill `rows` from `stored_rows` of a stored block. Raises CorruptFileError without an intact shard."""
        embeddings, qualities = store.read_embeddings(self._table, block_name)
        self._embeddings[rows, : embeddings.shape[1]] = embeddings[stored_rows]
        self._qualities[rows] = qualities[stored_rows]

    def copy_results(self, rows: np.ndarray, results: FaceResults) -> None:
        """Fill `rows` from the complete rows of `results`."""
        has_face = results.is_complete
        serfiq = results.serfiq[has_face, self._comparator_index]
        norms = results.norms[has_face, self._comparator_index]
        self._embeddings[rows] = results.embeddings[has_face, self._columns]
        self._qualities[rows] = np.column_stack([serfiq, norms])

    def write_shard(self, store: EmbeddingStore, block_name: str) -> None:
        """Store all rows."""
        store.write_embeddings(self._table, block_name, self._embeddings, self._qualities)


class _ScoreRows:
    """One quality model's results for a block. An unknown score is NaN."""

    def __init__(self, table: str, row_count: int, model_index: int) -> None:
        self._table = table
        self._model_index = model_index
        self._scores = np.full(row_count, np.nan)

    def find_unknown_rows(self) -> np.ndarray:
        """Return a mask of the rows without a result."""
        return np.isnan(self._scores)

    def copy_stored_rows(
        self, rows: np.ndarray, store: EmbeddingStore, block_name: str, stored_rows: np.ndarray
    ) -> None:
        """Fill `rows` from `stored_rows` of a stored block. Raises CorruptFileError without an intact shard."""
        self._scores[rows] = store.read_scores(self._table, block_name)[stored_rows]

    def copy_results(self, rows: np.ndarray, results: FaceResults) -> None:
        """Fill `rows` from the complete rows of `results`."""
        self._scores[rows] = results.qualities[results.is_complete, self._model_index]

    def write_shard(self, store: EmbeddingStore, block_name: str) -> None:
        """Store all rows."""
        store.write_scores(self._table, block_name, self._scores)


type _ModelRows = _EmbeddingRows | _ScoreRows


@dataclass
class _BlockRows:
    """What is known of a block's samples. An unknown face has a null status."""

    samples: pa.Table
    faces: pa.Table
    models: dict[str, _ModelRows]


class BlockEmbedder:
    """Loads the plan's models, which stay loaded until `resources` closes. Thread-safe."""

    def __init__(self, plan: Plan, resources: ExitStack) -> None:
        self._job = plan.job
        self._store = open_embedding_store(plan)
        self._get_progress_writer = cache(partial(ProgressWriter, plan.job))
        self._record_runtime = cache(self._store.record_runtime)  # Writes each record once
        read_images = partial(read_images_with_options, export_options())
        self._engine = start_engine(plan.config, fetch_staged_models(plan.job.models), read_images, resources)
        self.buffer_count = self._engine.buffer_count

    def embed_block(self, block: Block, total_count: int) -> BlockResult:
        """Compute and store what the block's shards lack. `total_count` counts the images of all pending blocks."""
        stage = Stage.VARIANTS if _has_variants(block) else Stage.EMBEDDING
        report_progress = self._get_progress_writer(stage, total_count).add_images
        store = self._store
        missing_tables = {table for table in store.table_names if not store.has_intact_shard(table, block.name)}
        rows = self._reuse_rows(block, has_stored_faces=FACE_TABLE not in missing_tables)

        may_have_face = np.asarray(pc.equal(rows.faces["status"], "ok").fill_null(True))
        needs_measures = find_unmeasured_faces(rows.faces)
        needs_model = np.column_stack([may_have_face & model.find_unknown_rows() for model in rows.models.values()])
        is_pending = needs_model.any(axis=1) | needs_measures
        pending_count = int(is_pending.sum())
        report_progress(block.row_count - pending_count)
        # The rows that need the same models are computed together.
        for model_mask in np.unique(needs_model[is_pending], axis=0):
            indices = np.flatnonzero(is_pending & (needs_model == model_mask).all(axis=1))
            model_names = list(compress(rows.models, model_mask))
            self._compute_rows(rows, indices, model_names, report_progress)

        if FACE_TABLE in missing_tables or needs_measures.any():
            store.write_faces(block.name, rows.faces.set_column(0, "key", rows.samples["key"]))
        for name, model_rows in rows.models.items():
            if name in missing_tables:
                model_rows.write_shard(store, block.name)
        _logger.info("stored block %s of %d images", block.name, block.row_count)
        return BlockResult.from_faces(rows.faces, pending_count)

    def embed_other_faces(self, block_name: str, images: pa.Table, ranks: Sequence[int]) -> None:
        """Store, as a block, the face of the given rank in each of `images`, which have the digests of their bytes."""
        tasks = [ImageTask(uri, rank=rank) for uri, rank in zip(images["uri"].to_pylist(), ranks, strict=True)]
        embedded = self._engine.embed_images(tasks, self._engine.model_names)
        faces = block_columns.format_faces(images, embedded)
        _validate_digests(images["uri"], faces["digest"], images["digest"], np.ones(len(images), bool))
        self._store.write_faces(block_name, faces)
        face_rows = np.flatnonzero(embedded.results.is_complete)
        for model_rows in self._create_model_rows(len(images)).values():
            model_rows.copy_results(face_rows, embedded.results)
            model_rows.write_shard(self._store, block_name)

    def _create_model_rows(self, row_count: int) -> dict[str, _ModelRows]:
        """Return unknown results for each comparator and each quality model."""
        models: dict[str, _ModelRows] = {}
        first_column = 0
        for index, (name, dimension) in enumerate(self._engine.dimensions.items()):
            models[name] = _EmbeddingRows(name, row_count, index, slice(first_column, first_column + dimension))
            first_column += dimension
        for index, name in enumerate(self._engine.quality_model_names):
            models[name] = _ScoreRows(name, row_count, index)
        return models

    def _read_samples(self, block: Block) -> pa.Table:
        columns = list(block_columns.SAMPLE_COLUMNS)
        if _has_variants(block):
            columns.extend(block_columns.DEGRADATION_COLUMNS)
        samples = open_work_directory(self._job).read_table(WorkFile.SAMPLES, block.partition_name, columns)
        return samples.slice(block.offset, block.row_count)

    def _reuse_rows(self, block: Block, has_stored_faces: bool) -> _BlockRows:
        """Match stored results by content, so that a moved, copied or touched file is read but not embedded again."""
        samples = self._read_samples(block)
        faces_by_block = {}
        if has_stored_faces:
            faces_by_block[block.name] = self._store.read_faces(block.name)
        for block_name in block.reusable_blocks:
            with suppress(CorruptFileError):
                faces_by_block[block_name] = self._store.read_faces(block_name)
        if has_stored_faces:
            faces = faces_by_block[block.name]
        else:
            faces = self._reuse_faces(samples, list(faces_by_block.values()))

        models = self._create_model_rows(block.row_count)
        for block_name, stored_faces in faces_by_block.items():
            matches = pc.index_in(faces["content"], stored_faces["content"], skip_nulls=True)
            matched_rows = np.flatnonzero(matches.is_valid())
            stored_rows = matches.drop_null().to_numpy()
            for model_rows in models.values():
                with suppress(CorruptFileError):
                    model_rows.copy_stored_rows(matched_rows, self._store, block_name, stored_rows)
        return _BlockRows(samples, faces, models)

    def _reuse_faces(self, samples: pa.Table, reusable_faces: list[pa.Table]) -> pa.Table:
        """Return each sample's row of `reusable_faces`, or its error from the listing, or else a row of nulls."""
        is_readable = np.asarray(samples["error"].is_null())
        statuses = pa.array(np.full(len(samples), "unreadable"), mask=is_readable)
        faces = cast_to_schema(pa.table({"status": statuses, "error": samples["error"]}), STORED_FACE_SCHEMA)
        if not reusable_faces:
            return faces
        readable_samples = samples.filter(is_readable)
        tasks = block_columns.create_tasks(readable_samples, faces.filter(is_readable), self._job)
        contents = block_columns.hash_contents(readable_samples, self._engine.compute_digests(tasks))
        stored_faces = pa.concat_tables(reusable_faces)
        matches = pc.index_in(contents, stored_faces["content"], skip_nulls=True)
        return replace_rows(faces, np.flatnonzero(is_readable), stored_faces.take(matches))

    def _compute_rows(
        self, rows: _BlockRows, indices: np.ndarray, model_names: list[str], report_progress: ProgressCallback
    ) -> None:
        """Fill `rows` at `indices` with their faces and the results of the given models."""
        samples = rows.samples.take(indices)
        stored_faces = rows.faces.take(indices)
        tasks = block_columns.create_tasks(samples, stored_faces, self._job)
        embedded = self._engine.embed_images(tasks, model_names, report_progress)
        new_faces = block_columns.format_faces(samples, embedded)
        is_stored = np.asarray(stored_faces["status"].is_valid())
        _validate_digests(samples["uri"], new_faces["digest"], stored_faces["digest"], is_stored)
        assumes_aligned_crops = not self._job.has_detector and not self._job.options.detector
        if assumes_aligned_crops and not samples["landmarks"][0].is_valid:
            _validate_aligned_sizes(samples["uri"], embedded.results)

        computed_tables = set(model_names)
        if not is_stored.all():
            computed_tables.add(FACE_TABLE)
        for table, runtime in self._engine.list_runtimes():
            if table in computed_tables:
                self._record_runtime(table, runtime)

        rows.faces = replace_rows(rows.faces, indices, block_columns.merge_faces(stored_faces, new_faces))
        face_rows = indices[embedded.results.is_complete]
        for name in model_names:
            rows.models[name].copy_results(face_rows, embedded.results)


def _has_variants(block: Block) -> bool:
    return block.kind is PartitionKind.VARIANTS


def _validate_digests(
    uris: pa.ChunkedArray, actual: pa.ChunkedArray, expected: pa.ChunkedArray, is_checked: np.ndarray
) -> None:
    """Raise FaceworthError if a checked image's `actual` digest is null or is not the `expected` one."""
    is_unchanged = np.asarray(pc.equal(actual, expected).fill_null(False))
    changed_rows = np.flatnonzero(is_checked & ~is_unchanged)
    if len(changed_rows) > 0:
        raise FaceworthError(f"{uris[changed_rows[0]]} changed or became unreadable during the run; rerun to resume")


def _validate_aligned_sizes(uris: pa.ChunkedArray, results: FaceResults) -> None:
    """Raise FaceworthError for an image that is not 112 x 112 pixels.

    The job has no detector because a sample of the archive had that size, so the other images are checked here.
    """
    expected_face = get_aligned_face((ALIGNED_SIDE, ALIGNED_SIDE))
    has_other_size = (np.abs(results.faces - expected_face) > _MAX_TEMPLATE_ERROR).any(axis=1)
    invalid_rows = np.flatnonzero(has_other_size & results.is_complete)
    if len(invalid_rows) > 0:
        raise FaceworthError(f"{uris[invalid_rows[0]]} is not a 112 x 112 crop, as the others are; name a --detector")
