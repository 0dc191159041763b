"""The ONNX graph of a quality model: a frozen backbone, its pooled activations, and a linear head."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper
from PIL import Image

from faceworth.imaging.alignment import ALIGNED_SIDE
from faceworth.models import onnx_edits
from faceworth.models.onnx_graph import (
    apply_preprocessing,
    convert_model_errors,
    load_complete_comparator,
    run_on_noise,
)
from faceworth.models.quality_models import TRAIN_PRODUCER_NAME
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import ModelSpec
from faceworth.training.ridge import LinearModel

_ACTIVATIONS = ("PRelu", "Relu", "LeakyRelu", "HardSwish", "Gelu", "Elu", "Clip")
_MAX_CHANNELS = 2048  # Of the last activations together. Earlier ones transfer worse between data sets.
_SOFT_LIMIT_WIDTH = 3  # In points. Unlike clipping, a soft limit keeps the order of the worst images.


def build_feature_model(backbone: ModelSpec) -> onnx.ModelProto:
    """Return a network from RGB crops in [0, 1] to features.

    These are the log of the embedding's squared norm, and each channel's mean and RMS in the last convolutional
    activations. A backbone that has none, such as a transformer, contributes its embedding instead.

    Raises:
        FaceworthError: If the backbone cannot be loaded, or has a fixed batch size.
    """
    with convert_model_errors(backbone.file_name):
        network, inferred = load_complete_comparator(backbone)
        network = apply_preprocessing(network, backbone.preprocessing or inferred)
        dimension = run_on_noise(network)[0].shape[1]
        activations = list(_find_last_activations(network.model))
    if network.fixed_batch_size:
        raise FaceworthError(f"{backbone.file_name} has a fixed batch size; pass another --backbone")
    graph = network.model.graph
    if network.side != ALIGNED_SIDE:
        _prepend_resize(graph, network.side)
    onnx_edits.prepend_node(graph, "Sub", [np.array(network.mean / network.std, np.float32)])
    onnx_edits.prepend_node(graph, "Mul", [np.array(255 / network.std, np.float32)])
    _rename_input(graph, "crops")

    def pool_channels(name: str) -> str:
        return _append_node(graph, "Flatten", _append_node(graph, "GlobalAveragePool", name))

    embedding = _append_node(graph, "Flatten", graph.output[0].name)
    squared_norm = _append_node(
        graph, "MatMul", _append_node(graph, "Mul", embedding, embedding), np.ones((dimension, 1))
    )
    features = [_append_node(graph, "Log", _append_node(graph, "Add", squared_norm, 1e-12))]
    for name in activations:
        mean_square = pool_channels(_append_node(graph, "Mul", name, name))
        features += [pool_channels(name), _append_node(graph, "Sqrt", mean_square)]
    features += [] if activations else [embedding]
    onnx_edits.set_only_output(graph, _append_node(graph, "Concat", *features, axis=1))
    return network.model


def append_head(model: onnx.ModelProto, head: LinearModel) -> None:
    """Make a model from `build_feature_model` return `quality`: one score in [0, 100] for each crop."""
    graph = model.graph
    width = _SOFT_LIMIT_WIDTH
    value = _append_node(graph, "Sub", graph.output[0].name, head.means)
    value = _append_node(graph, "MatMul", value, head.coefficients[:, None] / width)
    value = _append_node(graph, "Softplus", _append_node(graph, "Add", value, head.intercept / width))
    headroom = _append_node(graph, "Softplus", _append_node(graph, "Sub", 100 / width, value))
    value = _append_node(graph, "Relu", _append_node(graph, "Sub", 100, _append_node(graph, "Mul", headroom, width)))
    shape = onnx_edits.add_constant(graph, "quality:shape", np.array([-1], np.int64))
    graph.node.append(helper.make_node("Reshape", [value, shape], ["quality"]))
    graph.output[0].CopyFrom(helper.make_tensor_value_info("quality", TensorProto.FLOAT, ["batch"]))
    model.producer_name = TRAIN_PRODUCER_NAME
    model.doc_string = "Face image quality in [0, 100] of ArcFace-aligned RGB crops in [0, 1], N x 3 x 112 x 112"


def _find_last_activations(model: onnx.ModelProto) -> Iterator[str]:
    values = onnx.shape_inference.infer_shapes(model).graph.value_info
    shapes = {value.name: value.type.tensor_type.shape.dim for value in values}
    channel_count = 0
    for node in reversed(model.graph.node):
        shape = shapes.get(node.output[0], ())
        if node.op_type in _ACTIVATIONS and len(shape) == 4:
            channel_count += shape[1].dim_value
            if channel_count > _MAX_CHANNELS:
                return
            yield node.output[0]


def _append_node(graph: onnx.GraphProto, operator: str, *inputs: str | float | np.ndarray, **attributes: Any) -> str:
    """Return the name of the new node's output. An input that is not a name becomes a float32 constant."""
    output = f"quality:{len(graph.node)}"
    names = [
        value
        if isinstance(value, str)
        else onnx_edits.add_constant(graph, f"{output}:{index}", np.asarray(value, np.float32))
        for index, value in enumerate(inputs)
    ]
    graph.node.append(helper.make_node(operator, names, [output], **attributes))
    return output


def _prepend_resize(graph: onnx.GraphProto, side: int) -> None:
    """Resize with matrix products, which unlike the operator Resize are the same in every opset."""
    identity = Image.fromarray(np.eye(ALIGNED_SIDE, dtype=np.float32))
    matrix = np.asarray(identity.resize((side, ALIGNED_SIDE), Image.Resampling.BILINEAR))
    for axis in (2, 3):
        onnx_edits.prepend_node(graph, "Transpose", perm=[0, 1, 3, 2])
        onnx_edits.prepend_node(graph, "MatMul", [matrix])
        graph.input[0].type.tensor_type.shape.dim[axis].dim_value = ALIGNED_SIDE


def _rename_input(graph: onnx.GraphProto, name: str) -> None:
    """Only the first node may read the input."""
    graph.input[0].name = graph.node[0].input[0] = name
