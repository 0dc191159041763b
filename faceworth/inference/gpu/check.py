"""Comparing a GPU's results on packaged faces with those of plain float32 on a CPU."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from faceworth.imaging.degradations import PORTRAIT_SIDE
from faceworth.imaging.sample_faces import build_pyramids, load_sample_faces
from faceworth.inference.batches import FaceResults, ImageBatch, create_requests
from faceworth.inference.embedder import load_embedder
from faceworth.inference.search import CANVAS_SIDE
from faceworth.models.network import Network, OnnxGraph
from faceworth.models.onnxruntime_network import load_onnxruntime_network
from faceworth.schemas.job import InferenceConfig, ModelSet, ModelSpec

_FACE_COUNT = 5  # Enough for a median
# These limits admit the rounding of float16, and not a wrong kernel.
_MAX_FACE_ERROR = 1.0  # Pixels of the canvas
_MAX_EMBEDDING_ERROR = 0.03  # Euclidean, between one comparator's unit vectors
_MAX_SERFIQ_ERROR = 0.005
_MAX_QUALITY_ERROR = 0.5  # Points of a score from 0 to 100


class GpuCheck:
    """The expected results of `models`. They are computed in a thread, while torch loads."""

    def __init__(self, config: InferenceConfig, models: ModelSet, graphs: Mapping[ModelSpec, OnnxGraph]) -> None:
        def load_network(spec: ModelSpec, side: int) -> Network:
            return load_onnxruntime_network(graphs[spec], side)

        def compute_reference() -> FaceResults:
            return load_embedder(config, models, load_network).embed_batch(self._batch)

        self._batch = _create_batch(models)
        pool = ThreadPoolExecutor(1)
        self._expected = pool.submit(compute_reference)
        pool.shutdown(wait=False)

    def validate_device(self, embed_batches: Callable[[Sequence[ImageBatch]], FaceResults]) -> None:
        """Raise ArithmeticError if the results of `embed_batches` differ from the reference."""
        expected = self._expected.result()
        actual = embed_batches([self._batch])
        is_given = np.isnan(self._batch.requests.windows[:, 0])  # The other models are compared on identical faces.
        if not is_given.all():
            face_errors = _compute_differences(actual.faces, expected.faces).max(axis=1)
            # The median, because rounding can swap two anchors of equal confidence, which moves a face by pixels.
            _validate_errors("faces", np.median(face_errors[~is_given]), _MAX_FACE_ERROR)

        comparator_count = expected.serfiq.shape[1]
        embedding_errors = np.linalg.norm(actual.embeddings - expected.embeddings, axis=1)
        embedding_limit = _MAX_EMBEDDING_ERROR * comparator_count**0.5
        _validate_errors("embeddings", embedding_errors[is_given & expected.is_finite], embedding_limit)
        serfiq_errors = _compute_differences(actual.serfiq, expected.serfiq)
        _validate_errors("SER-FIQ values", serfiq_errors[is_given], _MAX_SERFIQ_ERROR)
        quality_errors = _compute_differences(actual.qualities, expected.qualities)
        _validate_errors("quality scores", quality_errors[is_given], _MAX_QUALITY_ERROR)


def _compute_differences(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return the absolute differences, with NaN, which marks a missing value, read as 0."""
    return np.abs(np.nan_to_num(actual) - np.nan_to_num(expected))


def _validate_errors(name: str, errors: np.ndarray, limit: float) -> None:
    error = np.max(errors, initial=0)
    if np.isnan(error) or error > limit:
        raise ArithmeticError(f"{name} differ from float32 on a CPU by {error:.3g}, where the limit is {limit:.3g}")


def _create_batch(models: ModelSet) -> ImageBatch:
    """Return sample portraits with their faces given, followed by the same portraits as inputs of the detector."""
    pyramids, faces = build_pyramids(load_sample_faces()[:_FACE_COUNT])
    copy_count = 2 if models.has_detector else 1
    requests = create_requests(copy_count * len(faces))
    requests.levels[:] = np.tile(pyramids.levels, (copy_count, 1, 1))
    requests.image_sizes[:] = PORTRAIT_SIDE
    requests.faces[: len(faces)] = faces
    requests.windows[len(faces) :] = [0, 0, PORTRAIT_SIDE, PORTRAIT_SIDE]
    model_names = frozenset(spec.name for spec in models.crop_models)
    return ImageBatch(pyramids.pixels, requests, CANVAS_SIDE, model_names)
