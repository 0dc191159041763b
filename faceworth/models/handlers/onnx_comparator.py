"""`--comparator NAME=FILE`: an ONNX network of aligned crops, or an IResNet checkpoint, which is exported to one."""

from dataclasses import replace
from functools import partial

import numpy as np

from faceworth.models import weights
from faceworth.models.cache import Arrays, load_cached_arrays
from faceworth.models.files import convert_iresnet_checkpoint, is_checkpoint, resolve_onnx_file
from faceworth.models.handlers.base import ComparatorRequest, NeuralComparatorHandler, select_preprocessing
from faceworth.models.network import OnnxGraph, convert_model_errors
from faceworth.models.weights_staging import fetch_staged_weights
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import ModelSpec
from faceworth.schemas.limits import MAX_EMBEDDING_DIMENSION
from faceworth.schemas.preprocessing import Preprocessing

_DEFAULT_DROPOUT = 0.4  # The rate that InsightFace trains with
_MAX_LAYER_ERROR = 0.05  # Relative. Quantised outputs differ by about a hundredth.
_CHECK_IMAGE_COUNT = 2  # With one, a graph that cannot take a batch would pass.


class OnnxComparatorHandler(NeuralComparatorHandler):
    """Any network from square, five-point aligned crops to embeddings."""

    kind = "onnx"
    can_be_backbone = True

    def accepts(self, name: str, file: str) -> bool:
        """Return whether `file` has the suffix of an ONNX model or of a checkpoint."""
        return file.lower().endswith(".onnx") or is_checkpoint(file)

    def resolve(self, request: ComparatorRequest) -> ModelSpec | None:
        """Return the model with its convention and whether it has a last layer, or None for FaceNet's checkpoint."""
        source = ModelSpec(request.name, self.kind, request.path, request.sha256)
        spec = convert_iresnet_checkpoint(source) if is_checkpoint(source.path) else resolve_onnx_file(source)
        if spec is None:
            return None
        analysis = self._load_analysis(spec)
        inferred = Preprocessing().update(str(analysis["convention"]))
        return replace(
            spec,
            dropout=request.dropout or _DEFAULT_DROPOUT,
            preprocessing=select_preprocessing(inferred, request.convention, Preprocessing()),
            has_last_layer=bool(analysis["has_last_layer"]),
        )

    def get_dimension(self, spec: ModelSpec) -> int:
        """Return the size of the output, as measured when the model was resolved."""
        return int(self._load_analysis(spec)["dimension"])

    def has_uncertain_convention(self, spec: ModelSpec) -> bool:
        """Return True for all files but the default ArcFace, whose convention is published."""
        return spec.sha256 != weights.DEFAULTS["arcface"].sha256

    def load_complete_graph(self, spec: ModelSpec) -> tuple[OnnxGraph, Preprocessing]:
        """Return the graph up to the unnormalised embedding, and the convention that its first operators imply."""
        from faceworth.models import onnx_graph, onnx_outputs

        graph, inferred = onnx_graph.load_crop_graph(spec.path, spec.file_name)
        return onnx_outputs.select_embedding_output(graph), inferred

    def _load_analysis(self, spec: ModelSpec) -> Arrays:
        return load_cached_arrays("comparator-analysis", [spec.sha256], partial(self._analyze_model, spec))

    def _analyze_model(self, spec: ModelSpec) -> Arrays:
        from faceworth.models import onnx_graph

        with convert_model_errors(spec.file_name):
            graph, convention = self.load_complete_graph(fetch_staged_weights(spec))
            graph = onnx_graph.apply_preprocessing(graph, convention)
            (embeddings,) = onnx_graph.run_on_noise(graph, _CHECK_IMAGE_COUNT)
            dimension = embeddings.shape[1]
            if not 1 < dimension <= MAX_EMBEDDING_DIMENSION:
                raise FaceworthError(f"{spec.file_name} returns {dimension:,} numbers, which is not an embedding")
            has_last_layer = _reproduces_embeddings(onnx_graph.remove_last_layer(graph), embeddings)
        return {
            "convention": np.array(str(convention)),
            "has_last_layer": np.array(has_last_layer),
            "dimension": np.array(dimension),
        }


def _reproduces_embeddings(backbone: OnnxGraph, expected: np.ndarray) -> bool:
    """Return whether `backbone` has a last layer, and the two together give the `expected` embeddings of the noise."""
    from faceworth.models.onnx_graph import run_on_noise

    layer = backbone.last_layer
    if layer is None or layer.weight.shape[1] != expected.shape[1]:
        return False
    (hidden,) = run_on_noise(backbone, len(expected))
    if hidden.shape[1] != len(layer.weight):
        return False
    error = np.linalg.norm(hidden @ layer.weight + layer.bias - expected)
    return not error > _MAX_LAYER_ERROR * np.linalg.norm(expected)  # NaN is reported with the first image.
