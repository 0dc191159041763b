"""Loading an ONNX file as a graph with a known input, and changing its input convention and its end."""

import io
from copy import deepcopy
from dataclasses import replace

import numpy as np
import onnx
from onnx import TensorProto

from faceworth.imaging.alignment import ALIGNED_SIDE
from faceworth.models import onnx_edits
from faceworth.models.batch_loop import remove_batch_loop
from faceworth.models.detectors import CANVAS_SIDE
from faceworth.models.network import OnnxGraph
from faceworth.models.onnx_analysis import GraphAnalysis
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.preprocessing import RAW_PIXELS, Preprocessing

_CHANNEL_COUNT = 3
_HALF_PIXEL_RANGE = 127.5  # As both the mean and the std, it maps pixels to [-1, 1].


def parse_model(file: str | io.BytesIO, file_name: str) -> onnx.ModelProto:
    """Return the canonical form of an ONNX file. Raises FaceworthError unless its one input is a batch of images."""
    try:
        model = onnx.load(file, format="protobuf", load_external_data=False)
    except Exception as error:
        raise FaceworthError(f"{file_name} is not an ONNX file: {error}") from None
    remove_batch_loop(model)
    constant_names = {tensor.name for tensor in model.graph.initializer}
    onnx_edits.filter_in_place(model.graph.input, lambda value: value.name not in constant_names)
    if len(model.graph.input) != 1 or len(onnx_edits.get_input_shape(model)) != 4:
        raise FaceworthError(f"{file_name} is not a network whose one input is a batch of images")
    model = onnx_edits.canonicalize_graph(model)
    # Declared shapes name a batch of one, which the networks do not need.
    del model.graph.value_info[:]
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    return model


def load_crop_graph(file: str | io.BytesIO, file_name: str) -> tuple[OnnxGraph, Preprocessing]:
    """Return a network of square crops with a float32, channels-first input, and the convention that it implies.

    The graph still has all of its outputs and a fixed batch size: see `onnx_outputs`.

    Raises:
        FaceworthError: If the file is not an ONNX network of square colour images.
    """
    model = parse_model(file, file_name)
    batch_size, *image_shape = onnx_edits.get_input_shape(model)
    input_type = model.graph.input[0].type.tensor_type.elem_type
    inferred = RAW_PIXELS if input_type == TensorProto.UINT8 else GraphAnalysis(model.graph).infer_preprocessing()
    if input_type != TensorProto.FLOAT:
        onnx_edits.prepend_node(model.graph, "Cast", to=input_type)
    has_channels_last = image_shape[0] != _CHANNEL_COUNT and image_shape[2] == _CHANNEL_COUNT
    if has_channels_last:
        onnx_edits.prepend_node(model.graph, "Transpose", perm=[0, 2, 3, 1])
        image_shape = [_CHANNEL_COUNT, *image_shape[:2]]
    channel_count, height, width = image_shape
    if channel_count not in (0, _CHANNEL_COUNT) or height != width:
        raise FaceworthError(f"{file_name} takes {channel_count} x {height} x {width}, and not square colour crops")
    side = height or ALIGNED_SIDE
    float_type = onnx.helper.make_tensor_type_proto(TensorProto.FLOAT, ["batch", _CHANNEL_COUNT, side, side])
    model.graph.input[0].type.CopyFrom(float_type)
    graph = OnnxGraph(file_name, model, _HALF_PIXEL_RANGE, _HALF_PIXEL_RANGE, side, fixed_batch_size=batch_size or 1)
    return graph, inferred


def apply_preprocessing(graph: OnnxGraph, preprocessing: Preprocessing) -> OnnxGraph:
    """Return a graph whose network receives its input in the convention `preprocessing`.

    Another channel order, or values for each channel, become a 1 x 1 convolution on a copy of the model.
    """
    is_rgb = preprocessing.channels == "rgb"
    if is_rgb and len(preprocessing.mean) == 1 and len(preprocessing.std) == 1:
        return replace(graph, mean=preprocessing.mean[0], std=preprocessing.std[0])
    permutation = np.eye(_CHANNEL_COUNT) if is_rgb else np.eye(_CHANNEL_COUNT)[::-1]
    mean = np.broadcast_to(preprocessing.mean, _CHANNEL_COUNT)
    std = np.broadcast_to(preprocessing.std, _CHANNEL_COUNT)
    weight = permutation * _HALF_PIXEL_RANGE / std[:, None]
    kernel = weight[..., None, None].astype(np.float32)
    bias = ((_HALF_PIXEL_RANGE - mean) / std).astype(np.float32)
    model = deepcopy(graph.model)
    onnx_edits.prepend_node(model.graph, "Conv", [kernel, bias], kernel_shape=[1, 1])
    return replace(graph, model=model, mean=_HALF_PIXEL_RANGE, std=_HALF_PIXEL_RANGE)


def remove_last_layer(graph: OnnxGraph) -> OnnxGraph:
    """Return the backbone with its `last_layer`, or `graph` if it has none. The model is changed in place."""
    output_name = graph.model.graph.output[0].name
    match = GraphAnalysis(graph.model.graph).find_last_layer(output_name)
    if match is None:
        return graph
    hidden_name, layer = match
    onnx_edits.set_only_output(graph.model.graph, hidden_name)
    return replace(graph, last_layer=layer)


def run_on_noise(graph: OnnxGraph, image_count: int = 1) -> list[np.ndarray]:
    """Return each output for seeded random images, computed by onnxruntime."""
    from faceworth.models.onnxruntime_network import load_onnxruntime_network

    side = graph.side or CANVAS_SIDE  # A detector takes any side.
    return load_onnxruntime_network(graph, side).run(create_noise_images(image_count, side))


def create_noise_images(image_count: int, side: int) -> np.ndarray:
    """Return uint8 RGB images that are the same in every call."""
    return np.random.default_rng(0).integers(0, 256, (image_count, side, side, _CHANNEL_COUNT), np.uint8)
