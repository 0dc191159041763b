"""`--model NAME=FILE`: an ONNX network from aligned crops to one quality score each."""

from faceworth.imaging.arrays import Array
from faceworth.imaging.pyramid import Pyramids
from faceworth.models.comparators import crop_aligned_faces
from faceworth.models.handlers.base import LoadContext, ModelHandler
from faceworth.models.network import Network, OnnxGraph
from faceworth.models.quality_models import QUALITY_KIND, load_quality_graph
from faceworth.schemas.job import ModelSpec, NumberFormat


class QualityModel:
    """A loaded quality model."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self.runtime = network.runtime

    def score_faces(self, pyramids: Pyramids, faces: Array) -> Array:
        """Return one score for each face, in the model's own units. A CUDA graph can contain this call."""
        (scores,) = self._network.run(crop_aligned_faces(pyramids, faces, self._network.side))
        return scores[:, 0]


class QualityModelHandler(ModelHandler):
    """A model from `faceworth train`, or another author's. `resolve_quality_models` creates its specs."""

    kind = QUALITY_KIND

    def select_precision(self, planned_precision: NumberFormat) -> NumberFormat:
        """Return float32, because no check measures how far a score drifts in fewer bits."""
        return "float32"

    def load_graph(self, spec: ModelSpec) -> OnnxGraph:
        """Return the graph with its input convention, and with the score as its only output."""
        from faceworth.models.onnx_graph import apply_preprocessing

        graph, default_preprocessing = load_quality_graph(spec)
        return apply_preprocessing(graph, spec.preprocessing or default_preprocessing)

    def load_quality_model(self, spec: ModelSpec, context: LoadContext) -> QualityModel:
        """Return the model on the device of `context`."""
        return QualityModel(context.load_network(spec, 0))
