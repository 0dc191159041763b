"""From decoded images to faces, portrait measures, embeddings and scores, in the same array code on every device.

On a GPU a CUDA graph contains each stage, so a stage must not synchronise with the host: see `imaging.arrays`.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from array_api_compat import array_namespace

from faceworth.imaging.alignment import ALIGNED_SIDE, compute_window_transforms
from faceworth.imaging.arrays import Array, select_indices
from faceworth.imaging.portrait import compute_portrait_measures
from faceworth.imaging.pyramid import Pyramids
from faceworth.inference.batches import FaceRequests, FaceResults, ImageBatch, create_results
from faceworth.inference.face_selection import select_primary_faces, suppress_overlaps
from faceworth.inference.search import CANVAS_SIDE, CERTAIN_CONFIDENCE
from faceworth.models.comparators import Comparator, crop_aligned_faces
from faceworth.models.detectors import Detector
from faceworth.models.handlers import QUALITY_MODEL_HANDLER, get_comparator_handler, get_detector_handler
from faceworth.models.handlers.base import LoadContext
from faceworth.models.handlers.quality import QualityModel
from faceworth.models.network import Network
from faceworth.schemas.job import FACE_TABLE, InferenceConfig, ModelSet, ModelSpec, Runtime
from faceworth.scoring.embeddings import l2_normalize


@dataclass(frozen=True)
class Stage:
    """A step that writes into the results in place. A CUDA graph can contain it if `is_capturable`."""

    name: str
    run: Callable[[Pyramids, FaceRequests, FaceResults], None]
    is_capturable: bool = True


class FaceEmbedder:
    """One device's models. Thread-safe.

    Attributes:
        dimensions: The embedding dimension of each comparator, in the order of the results' columns.
        quality_model_names: The quality models, in the order of the results' columns.
        model_names: The comparators and the quality models.
        runtimes: The backend and precision of each of those, and of the detector under FACE_TABLE.
    """

    def __init__(
        self,
        detector: Detector | None,
        comparators: Mapping[str, Comparator],
        quality_models: Mapping[str, QualityModel],
    ) -> None:
        self._detector = detector
        self._comparators = comparators
        self._quality_models = quality_models
        self.dimensions = {name: comparator.dimension for name, comparator in comparators.items()}
        self.quality_model_names = list(quality_models)
        self.model_names = frozenset([*comparators, *quality_models])
        self.runtimes: dict[str, Runtime] = {name: comparator.runtime for name, comparator in comparators.items()}
        self.runtimes |= {name: model.runtime for name, model in quality_models.items()}
        if detector is not None:
            self.runtimes[FACE_TABLE] = detector.runtime

    def create_results(self, row_count: int) -> FaceResults:
        """Return empty results on the host, with the columns of these models."""
        return create_results(row_count, list(self.dimensions.values()), len(self.quality_model_names))

    def embed_batch(self, batch: ImageBatch) -> FaceResults:
        """Run all stages on the host."""
        stages = self.list_stages(has_windows(batch.requests), batch.canvas_side, batch.model_names)
        return self._run_stages(stages, batch)

    def locate_faces(self, batch: ImageBatch) -> FaceResults:
        """Run only the detection on the host, without the portrait measures and the other models."""
        stages = self._list_detection_stages(has_windows(batch.requests), batch.canvas_side)
        return self._run_stages(stages, batch)

    def list_stages(self, needs_detection: bool, canvas_side: int, model_names: Collection[str]) -> Iterator[Stage]:
        """Yield a batch's stages in their order. Of the comparators and quality models, only `model_names` run."""
        yield from self._list_detection_stages(needs_detection, canvas_side)
        if canvas_side != CANVAS_SIDE:  # A larger canvas only detects, and a follow-up task embeds its face.
            return
        yield Stage("measure", _measure_portraits)
        first_column = 0
        for index, (name, comparator) in enumerate(self._comparators.items()):
            columns = slice(first_column, first_column + comparator.dimension)
            first_column = columns.stop
            if name in model_names:
                yield Stage(
                    f"embed {name}", partial(_embed_faces, comparator, index, columns), comparator.is_capturable
                )
        for index, (name, model) in enumerate(self._quality_models.items()):
            if name in model_names:
                yield Stage(f"score {name}", partial(_score_faces, model, index))

    def _list_detection_stages(self, needs_detection: bool, canvas_side: int) -> Iterator[Stage]:
        yield Stage("initialize", _initialize_results)
        if needs_detection and self._detector is not None:
            is_capturable = self._detector.is_capturable and canvas_side == CANVAS_SIDE
            yield Stage(f"detect {canvas_side}", partial(_detect_faces, self._detector, canvas_side), is_capturable)

    def _run_stages(self, stages: Iterable[Stage], batch: ImageBatch) -> FaceResults:
        pyramids = Pyramids(batch.pixels, batch.requests.levels)
        results = self.create_results(batch.row_count)
        with np.errstate(all="ignore"):  # Reported in `is_finite`
            for stage in stages:
                stage.run(pyramids, batch.requests, results)
        return results


def load_embedder(
    config: InferenceConfig,
    models: ModelSet,
    load_network: Callable[[ModelSpec, int], Network],
    device: str = "cpu",
    upload: Callable[[np.ndarray], Array] = np.asarray,
) -> FaceEmbedder:
    """Load `models` on one device. The other arguments are the fields of `LoadContext`."""
    context = LoadContext(config, load_network, device, upload)
    detector = get_detector_handler(models.detector.kind).load_detector(models.detector, context)
    comparators = {}
    for spec in models.comparators:
        comparators[spec.name] = get_comparator_handler(spec.kind).load_comparator(spec, context)
    quality_models = {}
    for spec in models.quality_models:
        quality_models[spec.name] = QUALITY_MODEL_HANDLER.load_quality_model(spec, context)
    return FaceEmbedder(detector, comparators, quality_models)


def has_windows(requests: FaceRequests) -> bool:
    """Return whether any of the host's `requests` needs the detector."""
    return not np.isnan(requests.windows).all()


def _select_images(pyramids: Pyramids, rows: Array | slice) -> Pyramids:
    return replace(pyramids, levels=pyramids.levels[rows])


def _initialize_results(_: Pyramids, requests: FaceRequests, results: FaceResults) -> None:
    xp = array_namespace(requests.faces)
    results.faces[:] = requests.faces
    results.face_counts[:] = requests.face_counts
    results.is_complete[:] = ~xp.isnan(requests.faces[:, 0])
    results.is_finite[:] = xp.ones_like(results.is_finite)


def _detect_faces(
    detector: Detector, side: int, pyramids: Pyramids, requests: FaceRequests, results: FaceResults
) -> None:
    """Detect in each row's window, and store its primary face and whether that needs a follow-up task."""
    xp = array_namespace(requests.faces)
    has_window = ~xp.isnan(requests.windows[:, 0])
    rows = select_indices(has_window)
    has_window = has_window[rows]
    windows = requests.windows[rows]
    canvases = _select_images(pyramids, rows).resample(compute_window_transforms(windows, side), side)
    confidences, candidates = detector.detect_faces(canvases)
    is_kept = suppress_overlaps(confidences, candidates) & has_window[:, None]
    candidates = _convert_to_image_coordinates(candidates, windows, side)
    faces, is_found = select_primary_faces(
        candidates, is_kept, requests.image_sizes[rows], requests.hints[rows], requests.ranks[rows]
    )

    is_face_finite = xp.isfinite(xp.sum(faces, axis=1)) | ~is_found
    is_finite = xp.isfinite(confidences[:, 0]) & is_face_finite
    results.is_finite[rows] = is_finite | ~has_window
    # A refinement keeps the first attempt's count, and its face if it finds none.
    is_first_detection = is_found & xp.isnan(requests.faces[rows, 0])
    face_counts = xp.astype(xp.sum(is_kept, axis=1), xp.int32)
    results.face_counts[rows] = xp.where(is_first_detection, face_counts, requests.face_counts[rows])
    faces = xp.where(is_found[:, None], faces, requests.faces[rows])
    results.faces[rows] = faces

    # A hint is a user's box or an earlier detection. Other faces of a photo are tried after its first was accepted.
    has_evidence = ~xp.isnan(requests.hints[rows, 0]) | (requests.ranks[rows] > 0) | ~has_window
    is_certain = has_evidence | (confidences[:, 0] >= CERTAIN_CONFIDENCE)
    results.is_certain[rows] = is_certain
    has_valid_size = _has_valid_size(faces, requests.min_box_widths[rows], requests.extent_limits[rows])
    results.is_complete[rows] = is_certain & has_valid_size


def _convert_to_image_coordinates(candidates: Array, windows: Array, canvas_side: int) -> Array:
    """Map `candidates` from the pixels of each canvas to those of the image that its window lies in."""
    xp = array_namespace(candidates)
    scales = (windows[:, 2] - windows[:, 0]) / canvas_side
    canvas_points = xp.reshape(candidates, (len(windows), -1, 2))
    image_points = canvas_points * scales[:, None, None] + windows[:, None, :2]
    return xp.reshape(image_points, candidates.shape)


def _has_valid_size(faces: Array, min_box_widths: Array, extent_limits: Array) -> Array:
    """Return a mask of the faces whose box is within the limits of their request. It is false for NaN."""
    xp = array_namespace(faces)
    box_sizes = faces[:, 2:4] - faces[:, :2]
    extents = xp.max(box_sizes, axis=1)
    is_detailed = box_sizes[:, 0] >= min_box_widths
    return is_detailed & (extents >= extent_limits[:, 0]) & (extents <= extent_limits[:, 1])


def _measure_portraits(pyramids: Pyramids, _: FaceRequests, results: FaceResults) -> None:
    rows = select_indices(results.is_complete)
    faces = results.faces[rows]
    if len(faces) == 0:
        return
    crops = crop_aligned_faces(_select_images(pyramids, rows), faces, ALIGNED_SIDE)
    results.measures[rows] = compute_portrait_measures(faces, crops)


def _embed_faces(
    comparator: Comparator, index: int, columns: slice, pyramids: Pyramids, _: FaceRequests, results: FaceResults
) -> None:
    """Store the results of the comparator at `index`, whose embeddings are the `columns` of `results.embeddings`."""
    xp = array_namespace(results.faces)
    rows = select_indices(results.is_complete)
    faces = results.faces[rows]
    if len(faces) == 0:
        return
    embeddings, serfiq = comparator.embed_faces(_select_images(pyramids, rows), faces)
    results.embeddings[rows, columns] = l2_normalize(embeddings)
    results.serfiq[rows, index] = serfiq
    results.norms[rows, index] = xp.linalg.vector_norm(embeddings, axis=1)
    _record_non_finite(results, rows, xp.sum(embeddings, axis=1))


def _score_faces(model: QualityModel, index: int, pyramids: Pyramids, _: FaceRequests, results: FaceResults) -> None:
    """Store the scores of the quality model at `index`."""
    rows = select_indices(results.is_complete)
    faces = results.faces[rows]
    if len(faces) == 0:
        return
    scores = model.score_faces(_select_images(pyramids, rows), faces)
    results.qualities[rows, index] = scores
    _record_non_finite(results, rows, scores)


def _record_non_finite(results: FaceResults, rows: Array | slice, values: Array) -> None:
    """Clear `is_finite` in each of `rows` that has a face and whose element of `values` is NaN or infinite."""
    xp = array_namespace(values)
    is_finite = xp.isfinite(values) | ~results.is_complete[rows]
    results.is_finite[rows] = results.is_finite[rows] & is_finite
