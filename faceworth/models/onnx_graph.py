"""Preparing model files as ONNX graphs that take a batch."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import replace

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from faceworth.imaging.alignment import ALIGNED_SIDE
from faceworth.models import onnx_edits
from faceworth.models.cache import load_cached_arrays
from faceworth.models.network import OnnxGraph
from faceworth.models.onnx_analysis import GraphAnalysis
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import ModelSpec
from faceworth.schemas.limits import MAX_EMBEDDING_DIMENSION
from faceworth.schemas.preprocessing import RAW_PIXELS, Preprocessing

_BATCH_DEPENDENT_OPERATORS = ("Reshape", "Expand", "Tile")
_QUALITY_OUTPUT_PATTERNS = ("", "^quality$", "quality|^qs$", "score")  # The first that fits one output selects it.


def load_graph(spec: ModelSpec) -> OnnxGraph:
    """Raises FaceworthError if the file is not a model of `spec.kind`."""
    with convert_model_errors(spec.file_name):
        if spec.kind == "scrfd":
            return _load_detector(spec)
        graph, inferred = load_complete_comparator(spec)
        graph = apply_preprocessing(graph, spec.preprocessing or inferred)
        return remove_last_layer(graph) if spec.has_last_layer else graph


def load_complete_comparator(spec: ModelSpec) -> tuple[OnnxGraph, Preprocessing]:
    """Return a graph with one output, and the input convention that it seems to have.

    The output is a quality model's score, or a comparator's embedding before its normalisation.
    """
    model = _parse_model(_load_facenet_export(spec) if spec.kind == "facenet" else spec.path, spec.file_name)
    batch_size, *shape = onnx_edits.get_input_shape(model)
    tensor_type = model.graph.input[0].type.tensor_type
    inferred = GraphAnalysis(model.graph).infer_preprocessing()
    if spec.kind == "facenet":
        inferred = Preprocessing(std=(128,))
    if tensor_type.elem_type != TensorProto.FLOAT:
        inferred = RAW_PIXELS if tensor_type.elem_type == TensorProto.UINT8 else inferred
        onnx_edits.prepend_node(model.graph, "Cast", to=tensor_type.elem_type)
    if shape[0] != 3 and shape[2] == 3:
        onnx_edits.prepend_node(model.graph, "Transpose", perm=[0, 2, 3, 1])
        shape = [3, *shape[:2]]
    if shape[0] not in (0, 3) or shape[1] != shape[2]:
        raise FaceworthError(f"{spec.file_name} takes {' x '.join(map(str, shape))}, and not square colour crops")
    side = shape[1] or ALIGNED_SIDE
    model.graph.input[0].type.CopyFrom(onnx.helper.make_tensor_type_proto(TensorProto.FLOAT, ["batch", 3, side, side]))
    graph = OnnxGraph(spec.file_name, model, 127.5, 127.5, side, fixed_batch_size=batch_size or 1)
    if spec.kind == "quality":
        output_name = _find_quality_output(graph)
    else:
        output_name = GraphAnalysis(model.graph).skip_normalization(_find_embedding_output(graph))
    onnx_edits.set_only_output(model.graph, output_name)
    return _free_batch_size(graph), inferred


def apply_preprocessing(graph: OnnxGraph, preprocessing: Preprocessing) -> OnnxGraph:
    """Another channel order, or values for each channel, become a 1 x 1 convolution on a copy of the graph."""
    if preprocessing.channels == "rgb" and len(preprocessing.mean) == len(preprocessing.std) == 1:
        return replace(graph, mean=preprocessing.mean[0], std=preprocessing.std[0])
    order = np.eye(3) if preprocessing.channels == "rgb" else np.eye(3)[::-1]
    model = deepcopy(graph.model)
    mean, std = (np.broadcast_to(values, 3) for values in (preprocessing.mean, preprocessing.std))
    constants = (order * 127.5 / std[:, None])[..., None, None], (127.5 - mean) / std
    onnx_edits.prepend_node(
        model.graph, "Conv", (values.astype(np.float32) for values in constants), kernel_shape=[1, 1]
    )
    return replace(graph, model=model, mean=127.5, std=127.5)


def remove_last_layer(graph: OnnxGraph) -> OnnxGraph:
    """Return the backbone with its `last_layer`, or `graph` if it has none. The model is changed in place."""
    found = GraphAnalysis(graph.model.graph).find_last_layer(graph.model.graph.output[0].name)
    if found is None:
        return graph
    onnx_edits.set_only_output(graph.model.graph, found[0])
    return replace(graph, last_layer=found[1])


def run_on_noise(graph: OnnxGraph, image_count: int = 1) -> list[np.ndarray]:
    """Return each output for seeded images, computed by onnxruntime."""
    from faceworth.models.onnxruntime_network import load_onnxruntime_network

    side = graph.side or 256
    images = np.random.default_rng(0).integers(0, 256, (image_count, side, side, 3), np.uint8)
    return load_onnxruntime_network(graph, side).run(images)


@contextmanager
def convert_model_errors(file_name: str) -> Iterator[None]:
    try:
        yield
    except (FaceworthError, MemoryError):
        raise
    except Exception as error:  # onnx, onnxruntime and torch raise many types for an invalid file.
        raise FaceworthError(f"cannot load {file_name}: {' '.join(str(error).split())[:300]}") from None


def _load_detector(spec: ModelSpec) -> OnnxGraph:
    model = _parse_model(spec.path, spec.file_name)
    if len(model.graph.output) != 9:
        raise FaceworthError(f"{spec.file_name} is not an SCRFD detector with landmarks, such as det_10g.onnx")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    for node in model.graph.node:
        # InsightFace's exports flatten a batch as (position, image, anchor); put the image first.
        if node.op_type == "Transpose" and list(node.attribute[0].ints) == [2, 3, 0, 1]:
            node.attribute[0].ints[:] = [0, 2, 3, 1]
    return OnnxGraph(spec.file_name, model, 127.5, 128)


def _parse_model(file: str | io.BytesIO, file_name: str) -> onnx.ModelProto:
    try:
        model = onnx.load(file, format="protobuf", load_external_data=False)
    except Exception as error:
        raise FaceworthError(f"{file_name} is not an ONNX file: {error}") from None
    constants = {tensor.name for tensor in model.graph.initializer}
    onnx_edits.filter_in_place(model.graph.input, lambda value: value.name not in constants)
    if len(model.graph.input) != 1 or len(onnx_edits.get_input_shape(model)) != 4:
        raise FaceworthError(f"{file_name} is not a network whose one input is a batch of images")
    model = onnx_edits.canonicalize_graph(model)
    # Declared shapes name a batch of one, which the networks do not need.
    del model.graph.value_info[:]
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    return model


def _find_embedding_output(graph: OnnxGraph) -> str:
    """Other outputs are norms, qualities, class scores or feature maps. The embedding is the smallest vector."""
    names = [output.name for output in graph.model.graph.output]
    sizes = [output.shape[1] for output in run_on_noise(graph)] if names[1:] else [MAX_EMBEDDING_DIMENSION]
    vectors = [(size < 32, size, index) for index, size in enumerate(sizes) if 1 < size <= MAX_EMBEDDING_DIMENSION]
    if not vectors:
        raise FaceworthError(f"{graph.path} has no output that is an embedding")
    return names[min(vectors)[2]]


def _find_quality_output(graph: OnnxGraph) -> str:
    """Return the only output with one number for each image, or among several the one that is named like a quality."""
    names = [output.name for output in graph.model.graph.output]
    if len(names) == 1:
        return names[0]
    scalar_names = [name for name, output in zip(names, run_on_noise(graph), strict=True) if output.shape[1] == 1]
    if not scalar_names:
        raise FaceworthError(f"{graph.path} is not a quality model: that returns one number for each crop")
    for pattern in _QUALITY_OUTPUT_PATTERNS:
        matching_names = [name for name in scalar_names if re.search(pattern, name, re.IGNORECASE)]
        if len(matching_names) == 1:
            return matching_names[0]
    raise FaceworthError(
        f"{graph.path} has several outputs that could be its quality: {', '.join(scalar_names)}; "
        "name that one `quality`, or keep only it with onnx.utils.extract_model"
    )


def _free_batch_size(graph: OnnxGraph) -> OnnxGraph:
    """Return a graph for any batch size if that gives the same embeddings, or else `graph`."""
    if not any(node.op_type in _BATCH_DEPENDENT_OPERATORS for node in graph.model.graph.node):
        return replace(graph, fixed_batch_size=0)
    model = deepcopy(graph.model)
    image_count = graph.fixed_batch_size + 1
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "Reshape" and node.input[1] in constants:
            shape = numpy_helper.to_array(constants[node.input[1]]).copy()
            if len(shape) and shape[0] == graph.fixed_batch_size:
                shape[0] = 0  # That of the input
                node.input[1] = onnx_edits.add_constant(model.graph, f"{node.output[0]}:shape", shape)
                onnx_edits.filter_in_place(node.attribute, lambda attribute: attribute.name != "allowzero")
    (expected,) = run_on_noise(graph, image_count)
    with suppress(FaceworthError):
        (actual,) = run_on_noise(replace(graph, model=model, fixed_batch_size=image_count), image_count)
        if actual.shape == expected.shape and np.linalg.norm(actual - expected) <= 1e-3 * np.linalg.norm(expected):
            return replace(graph, model=model, fixed_batch_size=0)
    return graph


def _load_facenet_export(spec: ModelSpec) -> io.BytesIO:
    def export_network() -> dict[str, np.ndarray]:
        from faceworth.models.checkpoints import export_checkpoint  # Imports torch

        return {"onnx": np.frombuffer(export_checkpoint(spec.path, spec.file_name)[1], np.uint8)}

    return io.BytesIO(load_cached_arrays("facenet-export", [spec.sha256], export_network)["onnx"].data)
