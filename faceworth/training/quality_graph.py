"""The ONNX graph of a quality model: a frozen backbone, its pooled activations, a linear head and a range check."""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper
from PIL import Image

from faceworth.imaging.alignment import ALIGNED_SIDE
from faceworth.models import onnx_edits
from faceworth.models.handlers import load_complete_comparator
from faceworth.models.network import convert_model_errors
from faceworth.models.onnx_graph import apply_preprocessing, run_on_noise
from faceworth.models.quality_models import TRAIN_PRODUCER_NAME
from faceworth.schemas.job import ModelSpec
from faceworth.training.ridge import LinearModel

INPUT_NAME = "crops"
OUTPUT_NAME = "quality"
MAX_QUALITY = 100

_ACTIVATION_OPERATORS = ("PRelu", "Relu", "LeakyRelu", "HardSwish", "Gelu", "Elu", "Clip")
_MAX_ACTIVATION_COUNT = 5  # Earlier activations do not improve the pAUC.
_MAX_CHANNEL_COUNT = 2048  # Of those activations together. The sums of the fit grow with its square.
_MIN_SQUARED_NORM = 1e-12  # Keeps the logarithm of a zero embedding finite.
_SOFT_LIMIT_WIDTH = 3  # In points. Unlike clipping, a soft limit keeps the order of the worst images.
_INPUT_TOLERANCE = 0.001  # Accepts the rounding error of 255 * (1 / 255), also in float16.


def build_feature_model(backbone: ModelSpec) -> onnx.ModelProto:
    """Return a network from RGB crops in [0, 1] to features. It keeps a batch size that the backbone needs.

    The features are the log of the embedding's squared norm, and each channel's mean and RMS in the last convolutional
    activations. A backbone that has none, such as a transformer, contributes its embedding instead.

    Raises:
        FaceworthError: If the backbone cannot be loaded.
    """
    with convert_model_errors(backbone.file_name):
        network, inferred_preprocessing = load_complete_comparator(backbone)
        network = apply_preprocessing(network, backbone.preprocessing or inferred_preprocessing)
        (embeddings,) = run_on_noise(network)
        activation_names = _find_last_activations(network.model)
    graph = network.model.graph
    if network.side != ALIGNED_SIDE:
        _prepend_resize(graph, network.side)
    onnx_edits.prepend_node(graph, "Sub", [np.array(network.mean / network.std, np.float32)])
    onnx_edits.prepend_node(graph, "Mul", [np.array(255 / network.std, np.float32)])
    graph.input[0].name = INPUT_NAME
    graph.node[0].input[0] = INPUT_NAME  # After `prepend_node`, no other node reads the input.
    if network.fixed_batch_size:
        graph.input[0].type.tensor_type.shape.dim[0].dim_value = network.fixed_batch_size

    features = _append_features(graph, embeddings.shape[1], activation_names)
    onnx_edits.set_only_output(graph, features)
    return network.model


def append_head(model: onnx.ModelProto, head: LinearModel) -> None:
    """Make a model from `build_feature_model` return one score in [0, 100] for each crop, or NaN for an invalid one."""
    graph = model.graph
    centred_features = _append_node(graph, "Sub", graph.output[0].name, head.means)
    deviations = _append_node(graph, "MatMul", centred_features, head.coefficients[:, None])
    predictions = _append_node(graph, "Add", deviations, head.intercept)
    limited_predictions = _append_soft_limits(graph, predictions)
    is_invalid = _append_range_check(graph)
    scores = _append_node(graph, "Where", is_invalid, np.nan, limited_predictions)

    shape = onnx_edits.add_constant(graph, "quality:shape", np.array([-1], np.int64))
    graph.node.append(helper.make_node("Reshape", [scores, shape], [OUTPUT_NAME]))
    batch_size = onnx_edits.get_input_shape(model)[0] or "batch"
    graph.output[0].CopyFrom(helper.make_tensor_value_info(OUTPUT_NAME, TensorProto.FLOAT, [batch_size]))
    model.producer_name = TRAIN_PRODUCER_NAME


def _find_last_activations(model: onnx.ModelProto) -> list[str]:
    """Return the names of the last activations that are feature maps, from the output backwards."""
    values = onnx.shape_inference.infer_shapes(model).graph.value_info
    shapes = {value.name: value.type.tensor_type.shape.dim for value in values}
    names: list[str] = []
    channel_count = 0
    for node in reversed(model.graph.node):
        shape = shapes.get(node.output[0], ())
        if node.op_type not in _ACTIVATION_OPERATORS or len(shape) != 4:
            continue
        channel_count += shape[1].dim_value
        if len(names) == _MAX_ACTIVATION_COUNT or channel_count > _MAX_CHANNEL_COUNT:
            break
        names.append(node.output[0])
    return names


def _append_features(graph: onnx.GraphProto, dimension: int, activation_names: list[str]) -> str:
    """Return the name of the features, given the `dimension` of the embedding that is the graph's output."""
    embedding = _append_node(graph, "Flatten", graph.output[0].name)
    squares = _append_node(graph, "Mul", embedding, embedding)
    squared_norm = _append_row_sums(graph, squares, dimension)
    positive_squared_norm = _append_node(graph, "Add", squared_norm, _MIN_SQUARED_NORM)
    features = [_append_node(graph, "Log", positive_squared_norm)]
    for activation in activation_names:
        squares = _append_node(graph, "Mul", activation, activation)
        mean_squares = _append_channel_means(graph, squares)
        features.append(_append_channel_means(graph, activation))
        features.append(_append_node(graph, "Sqrt", mean_squares))
    if not activation_names:
        features.append(embedding)
    return _append_node(graph, "Concat", *features, axis=1)


def _append_soft_limits(graph: onnx.GraphProto, values: str) -> str:
    """Return the name of `values` within [0, MAX_QUALITY]. Only those near a limit or beyond it change much."""
    scaled_values = _append_node(graph, "Mul", values, 1 / _SOFT_LIMIT_WIDTH)
    scaled_positive_values = _append_node(graph, "Softplus", scaled_values)
    scaled_distances = _append_node(graph, "Sub", MAX_QUALITY / _SOFT_LIMIT_WIDTH, scaled_positive_values)
    scaled_positive_distances = _append_node(graph, "Softplus", scaled_distances)
    distances_from_maximum = _append_node(graph, "Mul", scaled_positive_distances, _SOFT_LIMIT_WIDTH)
    limited_values = _append_node(graph, "Sub", MAX_QUALITY, distances_from_maximum)
    return _append_node(graph, "Relu", limited_values)  # Rounding may give a value just below 0.


def _append_range_check(graph: onnx.GraphProto) -> str:
    """Return the name of a column of booleans: whether each crop has a value that is outside [0, 1] or NaN."""
    differences = _append_node(graph, "Sub", INPUT_NAME, 0.5)
    distances = _append_node(graph, "Abs", differences)
    # A comparison with NaN is false on every backend, whereas a maximum ignores NaN on some.
    is_valid = _append_node(graph, "Less", distances, 0.5 + _INPUT_TOLERANCE)
    valid_indicators = _append_node(graph, "Cast", is_valid, to=TensorProto.FLOAT)
    invalid_indicators = _append_node(graph, "Sub", 1, valid_indicators)
    channel_maxima = _append_node(graph, "GlobalMaxPool", invalid_indicators)
    channel_indicators = _append_node(graph, "Flatten", channel_maxima)
    invalid_channel_counts = _append_row_sums(graph, channel_indicators, column_count=3)
    return _append_node(graph, "Greater", invalid_channel_counts, 0)


def _append_channel_means(graph: onnx.GraphProto, feature_map: str) -> str:
    """Return the name of a matrix with the mean of each crop's channels."""
    means = _append_node(graph, "GlobalAveragePool", feature_map)
    return _append_node(graph, "Flatten", means)


def _append_row_sums(graph: onnx.GraphProto, matrix: str, column_count: int) -> str:
    """Return the name of a column of sums. Unlike ReduceSum, a matrix product is the same in every opset."""
    return _append_node(graph, "MatMul", matrix, np.ones((column_count, 1)))


def _append_node(graph: onnx.GraphProto, operator: str, *inputs: str | float | np.ndarray, **attributes: Any) -> str:
    """Return the name of the new node's output. An input that is not a name becomes a float32 constant."""
    output_name = f"quality:{len(graph.node)}"
    input_names = []
    for index, value in enumerate(inputs):
        if isinstance(value, str):
            input_names.append(value)
        else:
            constant = np.asarray(value, np.float32)
            input_names.append(onnx_edits.add_constant(graph, f"{output_name}:{index}", constant))
    graph.node.append(helper.make_node(operator, input_names, [output_name], **attributes))
    return output_name


def _prepend_resize(graph: onnx.GraphProto, side: int) -> None:
    """Resize the crops to `side` with matrix products, which unlike the operator Resize are the same in every opset."""
    identity = Image.fromarray(np.eye(ALIGNED_SIDE, dtype=np.float32))
    matrix = np.asarray(identity.resize((side, ALIGNED_SIDE), Image.Resampling.BILINEAR))
    for axis in (2, 3):
        onnx_edits.prepend_node(graph, "Transpose", perm=[0, 1, 3, 2])
        onnx_edits.prepend_node(graph, "MatMul", [matrix])
        graph.input[0].type.tensor_type.shape.dim[axis].dim_value = ALIGNED_SIDE
