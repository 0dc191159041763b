"""The kinds of models. Each has one module here, and one entry in a list below.

Other code gets the handler of a ModelSpec and calls its methods. It never compares `ModelSpec.kind` with a name.
"""

from collections.abc import Iterable

from faceworth.models.handlers.base import ComparatorHandler, DetectorHandler, ModelHandler
from faceworth.models.handlers.facenet import FaceNetHandler
from faceworth.models.handlers.given_embeddings import GivenEmbeddingsHandler
from faceworth.models.handlers.mtcnn import MtcnnHandler
from faceworth.models.handlers.no_detector import NoDetectorHandler
from faceworth.models.handlers.onnx_comparator import OnnxComparatorHandler
from faceworth.models.handlers.quality import QualityModelHandler
from faceworth.models.handlers.scrfd import ScrfdHandler
from faceworth.models.handlers.texture import HogHandler, LbpHandler
from faceworth.models.network import OnnxGraph, convert_model_errors
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import ModelSpec
from faceworth.schemas.preprocessing import Preprocessing

# An option's value belongs to the first handler that resolves it. SCRFD is last, because it takes any value as a file.
DETECTOR_HANDLERS: list[DetectorHandler] = [NoDetectorHandler(), MtcnnHandler(), ScrfdHandler()]
COMPARATOR_HANDLERS: list[ComparatorHandler] = [
    OnnxComparatorHandler(),
    FaceNetHandler(),
    LbpHandler(),
    HogHandler(),
    GivenEmbeddingsHandler(),
]
QUALITY_MODEL_HANDLER = QualityModelHandler()


def get_handler(kind: str) -> ModelHandler:
    """Return the handler of a detector, a comparator or a quality model."""
    return _find_handler(kind, [*DETECTOR_HANDLERS, *COMPARATOR_HANDLERS, QUALITY_MODEL_HANDLER])


def get_detector_handler(kind: str) -> DetectorHandler:
    """Return the handler of a detector."""
    return _find_handler(kind, DETECTOR_HANDLERS)


def get_comparator_handler(kind: str) -> ComparatorHandler:
    """Return the handler of a comparator."""
    return _find_handler(kind, COMPARATOR_HANDLERS)


def load_graph(spec: ModelSpec) -> OnnxGraph:
    """Return the graph that a backend compiles for `spec`. Raises FaceworthError if its file is invalid."""
    with convert_model_errors(spec.file_name):
        return get_handler(spec.kind).load_graph(spec)


def load_complete_comparator(spec: ModelSpec) -> tuple[OnnxGraph, Preprocessing]:
    """Return a comparator's graph up to its unnormalised embedding, and the input convention that it implies."""
    return get_comparator_handler(spec.kind).load_complete_graph(spec)


def _find_handler[T: ModelHandler](kind: str, handlers: Iterable[T]) -> T:
    for handler in handlers:
        if handler.kind == kind:
            return handler
    raise FaceworthError(f"this version of faceworth has no model of the kind {kind!r}")
