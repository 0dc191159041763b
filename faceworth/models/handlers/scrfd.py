"""`--detector FILE`: InsightFace's SCRFD with landmarks."""

from functools import partial

from faceworth.models.cache import Arrays, load_cached_arrays
from faceworth.models.detectors import (
    CANVAS_SIDE,
    SCRFD_INPUT_MEAN,
    SCRFD_INPUT_STD,
    Detector,
    ScrfdDetector,
    compute_scrfd_output_sizes,
)
from faceworth.models.files import hash_file, resolve_onnx_file
from faceworth.models.handlers.base import DetectorHandler, LoadContext
from faceworth.models.network import OnnxGraph, convert_model_errors
from faceworth.models.weights_staging import fetch_staged_weights
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import ModelSpec, NumberFormat

# InsightFace's exports flatten a batch as (position, image, anchor), and the backends need the image first.
_POSITION_FIRST_PERMUTATION = [2, 3, 0, 1]
_IMAGE_FIRST_PERMUTATION = [0, 2, 3, 1]


class ScrfdHandler(DetectorHandler):
    """An SCRFD detector in an ONNX file."""

    kind = "scrfd"

    def resolve(self, argument: str) -> ModelSpec:
        """Return the detector in the file `argument`. Raises FaceworthError if it has other outputs than SCRFD."""
        path, sha256 = hash_file(argument)
        spec = resolve_onnx_file(ModelSpec("detector", self.kind, path, sha256))
        load_cached_arrays("detector-check", [spec.sha256], partial(self._validate_outputs, spec))
        return spec

    def select_precision(self, planned_precision: NumberFormat) -> NumberFormat:
        """Return float16 where it is planned, which moves utility scores by at most 0.4 points, or else float32."""
        return "float16" if planned_precision == "float16" else "float32"

    def load_graph(self, spec: ModelSpec) -> OnnxGraph:
        """Return the graph, changed to take a batch."""
        from faceworth.models.onnx_graph import parse_model

        model = parse_model(spec.path, spec.file_name)
        if len(model.graph.output) != len(compute_scrfd_output_sizes(CANVAS_SIDE)):
            raise _create_output_error(spec)
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
        for node in model.graph.node:
            if node.op_type == "Transpose" and list(node.attribute[0].ints) == _POSITION_FIRST_PERMUTATION:
                node.attribute[0].ints[:] = _IMAGE_FIRST_PERMUTATION
        return OnnxGraph(spec.file_name, model, SCRFD_INPUT_MEAN, SCRFD_INPUT_STD)

    def load_detector(self, spec: ModelSpec, context: LoadContext) -> Detector:
        """Return the detector, which compiles its graph once for each canvas side."""
        return ScrfdDetector(partial(context.load_network, spec), context.upload)

    def _validate_outputs(self, spec: ModelSpec) -> Arrays:
        from faceworth.models.onnx_graph import run_on_noise

        local_spec = fetch_staged_weights(spec)
        with convert_model_errors(spec.file_name):
            graph = self.load_graph(local_spec)
        actual_sizes = [output.shape[1] for output in run_on_noise(graph)]
        if actual_sizes != compute_scrfd_output_sizes(CANVAS_SIDE):
            raise _create_output_error(spec)
        return {}


def _create_output_error(spec: ModelSpec) -> FaceworthError:
    return FaceworthError(f"{spec.file_name} is not an SCRFD detector with landmarks, such as det_10g.onnx")
