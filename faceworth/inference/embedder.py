"""From decoded images to faces, portrait measures, embeddings and SER-FIQ, in the same array code on every device."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
from array_api_compat import array_namespace

from faceworth.imaging.alignment import ALIGNED_SIDE, compute_alignment_transforms, compute_window_transforms
from faceworth.imaging.arrays import Array, select_indices
from faceworth.imaging.portrait import compute_portrait_measures
from faceworth.imaging.pyramid import Pyramids
from faceworth.inference.batches import FaceRequests, FaceResults, ImageBatch, create_results
from faceworth.inference.face_selection import select_primary_faces, suppress_overlaps
from faceworth.inference.search import CANVAS_SIDE, CERTAIN_CONFIDENCE
from faceworth.models.comparators import Comparator, NeuralComparator, QualityModel, TextureComparator
from faceworth.models.detectors import Detector, MtcnnDetector, ScrfdDetector
from faceworth.models.network import Network
from faceworth.models.serfiq import l2_normalize
from faceworth.schemas.job import FACE_TABLE, InferenceConfig, ModelSpec, Runtime


@dataclass(frozen=True)
class Stage:
    """A step that writes into the results in place. A CUDA graph can contain it if `is_capturable`."""

    name: str
    run: Callable[[Pyramids, FaceRequests, FaceResults], None]
    is_capturable: bool = True


class FaceEmbedder:
    """One device's models. Thread-safe."""

    def __init__(self, detector: Detector | None, comparators: Mapping[str, Comparator]) -> None:
        self._detector, self._comparators = detector, comparators
        self.dimensions = {name: comparator.dimension for name, comparator in comparators.items()}
        self.runtimes: dict[str, Runtime] = {name: comparator.runtime for name, comparator in comparators.items()}
        if detector:
            self.runtimes[FACE_TABLE] = detector.runtime

    def create_results(self, row_count: int) -> FaceResults:
        return create_results(row_count, list(self.dimensions.values()))

    def embed_batch(self, batch: ImageBatch) -> FaceResults:
        """Run all stages on the host."""
        pyramids, results = (
            Pyramids(batch.pixels, batch.requests.levels),
            self.create_results(len(batch.requests.faces)),
        )
        with np.errstate(all="ignore"):  # Reported in `is_finite`
            for stage in self.list_stages(has_windows(batch.requests), batch.canvas_side, batch.comparator_names):
                stage.run(pyramids, batch.requests, results)
        return results

    def list_stages(self, detects: bool, canvas_side: int, comparator_names: Collection[str]) -> Iterator[Stage]:
        yield Stage("initialize", _initialize_results)
        if detects and self._detector:
            is_capturable = self._detector.is_capturable and canvas_side == CANVAS_SIDE
            yield Stage(f"detect {canvas_side}", partial(_detect_faces, self._detector, canvas_side), is_capturable)
        if canvas_side == CANVAS_SIDE:
            yield Stage("measure", _measure_portraits)
            bounds = pairwise(accumulate(self.dimensions.values(), initial=0))
            for index, ((name, comparator), (start, stop)) in enumerate(
                zip(self._comparators.items(), bounds, strict=True)
            ):
                if name in comparator_names:
                    run = partial(_embed_faces, comparator, index, slice(start, stop))
                    yield Stage(f"embed {name}", run, comparator.is_capturable)


def load_embedder(
    config: InferenceConfig,
    detector_spec: ModelSpec,
    comparator_specs: Collection[ModelSpec],
    load_network: Callable[[ModelSpec, int], Network],
    device: str = "cpu",
    upload: Callable[[np.ndarray], Array] = np.asarray,
) -> FaceEmbedder:
    """`load_network` takes a model and, for a detector, its canvas side. `upload` moves an array to `device`."""
    detector: Detector | None = None
    if detector_spec.kind == "scrfd":
        detector = ScrfdDetector(partial(load_network, detector_spec), upload)
    elif detector_spec.kind == "mtcnn":
        detector = MtcnnDetector(device, upload)

    def load_comparator(spec: ModelSpec) -> Comparator:
        if spec.kind == "quality":
            return QualityModel(spec, load_network(spec, 0))
        return (
            NeuralComparator(spec, load_network(spec, 0), config, upload)
            if spec.path
            else TextureComparator(spec, upload)
        )

    return FaceEmbedder(detector, {spec.name: load_comparator(spec) for spec in comparator_specs})


def has_windows(requests: FaceRequests) -> bool:
    """Return whether any of the host's `requests` needs the detector."""
    return not np.isnan(requests.windows).all()


def _initialize_results(_: Pyramids, requests: FaceRequests, results: FaceResults) -> None:
    xp = array_namespace(requests.faces)
    results.faces[:], results.face_counts[:] = requests.faces, requests.face_counts
    results.is_complete[:] = ~xp.isnan(requests.faces[:, 0])
    results.is_finite[:] = xp.ones_like(results.is_finite)


def _detect_faces(
    detector: Detector, side: int, pyramids: Pyramids, requests: FaceRequests, results: FaceResults
) -> None:
    xp = array_namespace(requests.faces)
    rows = select_indices(has_window := ~xp.isnan(requests.windows[:, 0]))
    windows, has_window = requests.windows[rows], has_window[rows]
    canvases = replace(pyramids, levels=pyramids.levels[rows]).resample(compute_window_transforms(windows, side), side)
    confidences, candidates = detector.detect_faces(canvases)
    is_kept = suppress_overlaps(confidences, candidates) & has_window[:, None]
    steps = (windows[:, 2] - windows[:, 0]) / side
    points = xp.reshape(candidates, (len(windows), -1, 2)) * steps[:, None, None] + windows[:, None, :2]
    candidates = xp.reshape(points, candidates.shape)
    faces, is_found = select_primary_faces(
        candidates, is_kept, requests.image_sizes[rows], requests.hints[rows], requests.ranks[rows]
    )

    is_finite = xp.isfinite(confidences[:, 0]) & (xp.isfinite(xp.sum(faces, axis=1)) | ~is_found)
    results.is_finite[rows] = is_finite | ~has_window
    # A refinement keeps the first attempt's count, and its face if it finds none.
    is_first = is_found & xp.isnan(requests.faces[rows, 0])
    face_counts = xp.astype(xp.sum(is_kept, axis=1), xp.int32)
    results.face_counts[rows] = xp.where(is_first, face_counts, requests.face_counts[rows])
    results.faces[rows] = faces = xp.where(is_found[:, None], faces, requests.faces[rows])

    # A hint is a user's box or an earlier detection. Other faces of a photo are tried after its first was accepted.
    has_evidence = ~xp.isnan(requests.hints[rows, 0]) | (requests.ranks[rows] > 0) | ~has_window
    is_certain = has_evidence | (confidences[:, 0] >= CERTAIN_CONFIDENCE)
    box_sizes = faces[:, 2:4] - faces[:, :2]
    extents = xp.max(box_sizes, axis=1)
    limits = requests.extent_limits[rows]
    is_detailed = box_sizes[:, 0] >= requests.min_box_widths[rows]
    results.is_certain[rows] = is_certain
    results.is_complete[rows] = is_certain & is_detailed & (extents >= limits[:, 0]) & (extents <= limits[:, 1])


def _measure_portraits(pyramids: Pyramids, _: FaceRequests, results: FaceResults) -> None:
    rows = select_indices(results.is_complete)
    if len(faces := results.faces[rows]):
        transforms = compute_alignment_transforms(faces, ALIGNED_SIDE)
        crops = replace(pyramids, levels=pyramids.levels[rows]).resample(transforms, ALIGNED_SIDE)
        results.measures[rows] = compute_portrait_measures(faces, crops)


def _embed_faces(
    comparator: Comparator, index: int, columns: slice, pyramids: Pyramids, _: FaceRequests, results: FaceResults
) -> None:
    xp, rows = array_namespace(results.faces), select_indices(results.is_complete)
    if len(faces := results.faces[rows]):
        embeddings, qualities = comparator.embed_faces(replace(pyramids, levels=pyramids.levels[rows]), faces)
        results.embeddings[rows, columns], results.serfiq[rows, index] = l2_normalize(embeddings), qualities
        results.norms[rows, index] = xp.linalg.vector_norm(embeddings, axis=1)
        is_finite = xp.isfinite(xp.sum(embeddings, axis=1)) | ~results.is_complete[rows]
        results.is_finite[rows] = results.is_finite[rows] & is_finite
