"""Embedding one block: reuse what is stored, compute the rest, and store it.

It works on columns, because per-image Python here would hold the GIL against the threads that drive the GPUs.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import compress, product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.filesystem import parse_file_size
from faceworth.filesystem.remote import export_options
from faceworth.imaging.alignment import ALIGNED_SIDE, get_aligned_face
from faceworth.imaging.variants import Recipe
from faceworth.inference.batches import FaceResults
from faceworth.inference.engine import EmbeddedImages, start_engine
from faceworth.inference.search import ImageTask, create_image_task
from faceworth.models.weights_staging import fetch_staged_weights
from faceworth.readers.images import is_aligned_by_convention, read_images_with_options
from faceworth.schemas.columns import MEASURES, STORED_FACE_SCHEMA, STORED_QUALITIES, cast_to_schema
from faceworth.schemas.errors import CorruptFileError, FaceworthError
from faceworth.schemas.fingerprints import compute_content_hash
from faceworth.schemas.job import FACE_TABLE, VARIANTS_PREFIX, Block, Job
from faceworth.schemas.stages import BlockResult, Plan
from faceworth.scoring.embeddings import has_embedding, split_by_comparator
from faceworth.storage.embedding_store import find_unmeasured_faces, open_embedding_store, replace_rows
from faceworth.storage.progress import ProgressWriter, Stage
from faceworth.storage.work_directory import WorkFile, open_work_directory

_POSE_MEASURES = ("yaw", "pitch", "roll")
_ADDED_MEASURES = ("occlusion", "expression")  # A stored face of format 1 gets them, and keeps its other columns.

_logger = logging.getLogger(__name__)


@dataclass
class _BlockRows:
    """What is known of a block. An unknown face has a null status, and an unknown embedding is zero."""

    faces: pa.Table
    embeddings: dict[str, np.ndarray]
    qualities: dict[str, np.ndarray]


class BlockEmbedder:
    """Loads the plan's models, which stay loaded until `resources` closes. Thread-safe."""

    def __init__(self, plan: Plan, resources: ExitStack) -> None:
        self._job = plan.job
        self._store = open_embedding_store(plan)
        self._get_progress = cache(partial(ProgressWriter, plan.job))
        detector, *comparators = map(fetch_staged_weights, (plan.job.detector, *plan.job.comparators))
        read_images = partial(read_images_with_options, export_options())
        self._engine = start_engine(plan.config, detector, comparators, read_images, resources)
        self._record_runtime = cache(self._store.record_runtime)
        self.slot_count = self._engine.slot_count

    def embed_block(self, block: Block, total_count: int) -> BlockResult:
        """`total_count` is the number of images in all pending blocks."""
        has_variants = block.name.startswith(VARIANTS_PREFIX)
        report_progress = self._get_progress(
            Stage.VARIANTS if has_variants else Stage.EMBEDDING, total_count
        ).add_images
        store = self._store
        missing_tables = [table for table in store.table_names if not store.has_intact_shard(table, block.name)]
        columns = ["key", "uri", "change_token", "error", "box", "landmarks", *(Recipe._fields if has_variants else ())]
        samples = open_work_directory(self._job).read_table(WorkFile.SAMPLES, block.partition_name, columns)
        samples = samples.slice(block.offset, block.row_count)
        rows = self._reuse_rows(block, samples, FACE_TABLE not in missing_tables)

        is_usable = np.asarray(pc.equal(rows.faces["status"], "ok").fill_null(True))
        is_unmeasured = find_unmeasured_faces(rows.faces)
        is_missing = np.column_stack(
            [*(is_usable & ~has_embedding(rows.embeddings[name]) for name in self._job.comparator_names), is_unmeasured]
        )
        embedded_count = int(is_missing.any(axis=1).sum())
        report_progress(block.row_count - embedded_count)
        for pattern in filter(np.any, np.unique(is_missing, axis=0)):
            names = list(compress(self._job.comparator_names, pattern))
            self._compute_rows(
                samples, rows, np.flatnonzero((is_missing == pattern).all(axis=1)), names, report_progress
            )

        if FACE_TABLE in missing_tables or is_unmeasured.any():
            self._store.write_faces(block.name, rows.faces.set_column(0, "key", samples["key"]))
        for name in set(missing_tables) - {FACE_TABLE}:
            self._store.write_embeddings(name, block.name, rows.embeddings[name], rows.qualities[name])
        _logger.info("stored block %s of %d images", block.name, block.row_count)
        return BlockResult.from_faces(rows.faces, embedded_count)

    def embed_other_faces(self, block_name: str, images: pa.Table, ranks: Sequence[int]) -> None:
        """Store, as a block, the face of the given rank in each of `images`, which have the digests of their bytes."""
        tasks = [ImageTask(uri, rank=rank) for uri, rank in zip(images["uri"].to_pylist(), ranks, strict=True)]
        embedded = self._engine.embed_images(tasks, self._job.comparator_names)
        faces = _format_faces(images, embedded)
        results = embedded.results
        _validate_digests(images, faces["digest"], images["digest"], np.ones(len(images), bool))
        self._store.write_faces(block_name, faces)
        embeddings = split_by_comparator(
            np.where(results.is_complete[:, None], results.embeddings, 0), self._engine.dimensions
        )
        for name, qualities in zip(embeddings, _stack_qualities(results), strict=True):
            self._store.write_embeddings(name, block_name, embeddings[name], qualities)

    def _reuse_rows(self, block: Block, samples: pa.Table, has_stored_faces: bool) -> _BlockRows:
        """Match stored results by content, so that a moved, copied or touched file is read but not embedded again."""
        sources = {}
        for source in (block.name, *block.reusable_blocks) if has_stored_faces else block.reusable_blocks:
            with suppress(CorruptFileError):
                sources[source] = self._store.read_faces(source)
        rows = _BlockRows(
            sources[block.name] if has_stored_faces else self._reuse_faces(samples, list(sources.values())),
            {name: np.zeros((block.row_count, size), np.float32) for name, size in self._engine.dimensions.items()},
            {name: np.full((block.row_count, len(STORED_QUALITIES)), np.nan) for name in self._job.comparator_names},
        )
        for (source, faces), name in product(sources.items(), self._job.comparator_names):
            with suppress(CorruptFileError):  # Also if the shard is missing
                embeddings, qualities = self._store.read_embeddings(name, source)
                matches = pc.index_in(rows.faces["content"], faces["content"], skip_nulls=True)
                targets = np.flatnonzero(matches.is_valid())
                matches = matches.drop_null().to_numpy()
                rows.embeddings[name][targets, : embeddings.shape[1]] = embeddings[matches]
                rows.qualities[name][targets] = qualities[matches]
        return rows

    def _reuse_faces(self, samples: pa.Table, reusable_faces: list[pa.Table]) -> pa.Table:
        has_error = np.asarray(samples["error"].is_valid())  # Found while listing
        statuses = pa.array(np.full(len(samples), "unreadable"), mask=~has_error)
        faces = cast_to_schema(pa.table({"status": statuses, "error": samples["error"]}), STORED_FACE_SCHEMA)
        if not reusable_faces:
            return faces
        readable = samples.filter(~has_error)
        stored = pa.concat_tables(reusable_faces)
        tasks = _create_tasks(readable, faces.filter(~has_error), self._job)
        contents = _hash_contents(readable, self._engine.compute_digests(tasks))
        matches = pc.index_in(contents, stored["content"], skip_nulls=True)
        return replace_rows(faces, np.flatnonzero(~has_error), stored.take(matches))

    def _compute_rows(
        self,
        samples: pa.Table,
        rows: _BlockRows,
        indices: np.ndarray,
        names: list[str],
        report_progress: Callable[[int], None],
    ) -> None:
        samples = samples.take(indices)
        stored = rows.faces.take(indices)
        embedded = self._engine.embed_images(_create_tasks(samples, stored, self._job), names, report_progress)
        faces = _format_faces(samples, embedded)
        is_new = np.asarray(stored["status"].is_null())
        _validate_digests(samples, faces["digest"], stored["digest"], ~is_new)
        if (
            self._job.detector.kind == "none"
            and not self._job.options.detector
            and not samples["landmarks"][0].is_valid
        ):
            _validate_aligned_sizes(samples, embedded)
        for table, runtime in self._engine.list_runtimes():
            if table in names or (table == FACE_TABLE and is_new.any()):
                self._record_runtime(table, runtime)

        merged = pa.table(
            {name: pc.coalesce(stored[name], faces[name]) for name in _ADDED_MEASURES}
            | {
                name: pc.if_else(is_new, faces[name], stored[name])
                for name in faces.column_names
                if name not in _ADDED_MEASURES
            }
        )
        rows.faces = replace_rows(rows.faces, indices, merged.select(faces.column_names))
        results = embedded.results
        embeddings = split_by_comparator(results.embeddings[results.is_complete], self._engine.dimensions)
        for name, qualities in zip(embeddings, _stack_qualities(results)[:, results.is_complete], strict=True):
            if name in names:
                rows.embeddings[name][indices[results.is_complete]] = embeddings[name]
                rows.qualities[name][indices[results.is_complete]] = qualities


def _stack_qualities(results: FaceResults) -> np.ndarray:
    """Return (comparators, images, STORED_QUALITIES)."""
    return np.stack([results.serfiq.T, results.norms.T], axis=2)


def _list_recipes(samples: pa.Table) -> list[Recipe | None]:
    if "degradation" not in samples.column_names:
        return [None] * len(samples)
    return [Recipe(**row) for row in samples.select(Recipe._fields).to_pylist()]


def _validate_digests(samples: pa.Table, actual: pa.ChunkedArray, expected: pa.ChunkedArray, mask: np.ndarray) -> None:
    for index in np.flatnonzero(mask & ~np.asarray(pc.equal(actual, expected).fill_null(False))):
        raise FaceworthError(f"{samples['uri'][index]} changed or became unreadable during the run; rerun to resume")


def _validate_aligned_sizes(samples: pa.Table, embedded: EmbeddedImages) -> None:
    """Only a sample of the archive was examined when the job was created without a detector."""
    has_other_size = (np.abs(embedded.results.faces - get_aligned_face((ALIGNED_SIDE,) * 2)) > 0.1).any(axis=1)
    for index in np.flatnonzero(has_other_size & embedded.results.is_complete):
        raise FaceworthError(f"{samples['uri'][index]} is not a 112 x 112 crop, as the others are; name a --detector")


def _hash_contents(samples: pa.Table, digests: Sequence[int | None]) -> pa.Array:
    """Return a hash of everything that determines each image's results."""
    columns = (samples[name].to_pylist() for name in ("uri", "box", "landmarks"))
    hashes = [
        None
        if digest is None
        else compute_content_hash(digest, bool(is_aligned_by_convention(uri)), box, landmarks, *(recipe or ()))
        for digest, recipe, uri, box, landmarks in zip(digests, _list_recipes(samples), *columns, strict=True)
    ]
    return pa.array(hashes, pa.uint64())


def _create_tasks(samples: pa.Table, stored: pa.Table, job: Job) -> list[ImageTask]:
    """A stored face takes precedence over a given one."""
    boxes, landmarks = (pc.coalesce(stored[name], samples[name]).to_pylist() for name in ("box", "landmarks"))
    uris = samples["uri"].to_pylist()
    sizes = map(parse_file_size, samples["change_token"].to_pylist())
    may_be_aligned = (job.options.aligned != "no" and bool(is_aligned_by_convention(uri)) for uri in uris)
    return list(map(create_image_task, uris, boxes, landmarks, may_be_aligned, sizes, _list_recipes(samples)))


def _format_faces(samples: pa.Table, embedded: EmbeddedImages) -> pa.Table:
    """Return rows of STORED_FACE_SCHEMA, without their keys."""
    results = embedded.results
    errors = np.full(len(samples), "no face was found", object)
    has_face = results.is_complete
    is_unreadable = np.isin(np.arange(len(samples)), list(embedded.errors))
    errors[np.asarray(samples["box"].is_valid())] = "no detected face overlaps the given box"
    errors[list(embedded.errors)] = list(embedded.errors.values())
    is_aligned = has_face & (results.face_counts == 0)  # Its landmarks are the template's, which says nothing of pose.
    columns = {
        "digest": pa.array(embedded.digests, pa.uint64()),
        "content": _hash_contents(samples, embedded.digests),
        "status": np.select([is_unreadable, has_face], ["unreadable", "ok"], "no_face"),
        "error": pa.array(errors, pa.string(), mask=has_face),
        "face_count": pa.array(results.face_counts, mask=is_aligned | is_unreadable),
    }
    for name, points in (("box", results.faces[:, :4]), ("landmarks", results.faces[:, 4:])):
        columns[name] = pa.FixedSizeListArray.from_arrays(points.ravel(), points.shape[1], mask=pa.array(~has_face))
    for name, values in zip(MEASURES, results.measures.T, strict=True):
        columns[name] = pa.array(values, mask=~has_face | (is_aligned & (name in _POSE_MEASURES)))
    if "degradation" in samples.column_names:  # A variant keeps its source's coordinates.
        eyes = np.array(samples["landmarks"].to_pylist())[:, :4]
        columns |= {name: samples[name] for name in ("box", "landmarks")}
        columns["eye_distance"] = np.linalg.norm(eyes[:, :2] - eyes[:, 2:], axis=1).astype(np.float32)
    return cast_to_schema(pa.table(columns), STORED_FACE_SCHEMA)
