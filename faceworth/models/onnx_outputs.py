"""Reducing a network of crops to one output, and to any batch size where that gives the same values."""

import re
from copy import deepcopy
from dataclasses import replace

import numpy as np
import onnx
from onnx import numpy_helper

from faceworth.models import onnx_edits
from faceworth.models.network import OnnxGraph
from faceworth.models.onnx_analysis import GraphAnalysis
from faceworth.models.onnx_graph import run_on_noise
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.limits import MAX_EMBEDDING_DIMENSION

_BATCH_DEPENDENT_OPERATORS = ("Reshape", "Expand", "Tile")
_MAX_BATCH_ERROR = 1e-3  # Relative. Another batch size changes only the rounding.
_MIN_TYPICAL_DIMENSION = 32  # A shorter vector beside a longer one is a head's output, such as a pose.
_QUALITY_OUTPUT_PATTERNS = ("^quality$", "quality|^qs$", "score")  # The first that matches one output selects it.


def select_embedding_output(graph: OnnxGraph) -> OnnxGraph:
    """Return `graph` with its unnormalised embedding as the only output. The model is changed in place."""
    output_name = _find_embedding_output(graph)
    return _keep_only_output(graph, GraphAnalysis(graph.model.graph).skip_normalization(output_name))


def select_quality_output(graph: OnnxGraph) -> OnnxGraph:
    """Return `graph` with its quality score as the only output. The model is changed in place."""
    return _keep_only_output(graph, _find_quality_output(graph))


def _keep_only_output(graph: OnnxGraph, output_name: str) -> OnnxGraph:
    onnx_edits.set_only_output(graph.model.graph, output_name)
    return _free_batch_size(graph)


def _measure_output_sizes(graph: OnnxGraph) -> dict[str, int]:
    """Return the number of values for one image in each output."""
    outputs = zip(graph.model.graph.output, run_on_noise(graph), strict=True)
    return {output.name: values.shape[1] for output, values in outputs}


def _find_embedding_output(graph: OnnxGraph) -> str:
    """Return the smallest vector. Other outputs are norms, qualities, class scores or feature maps."""
    if len(graph.model.graph.output) == 1:
        return graph.model.graph.output[0].name
    sizes = _measure_output_sizes(graph)
    vector_names = [name for name, size in sizes.items() if 1 < size <= MAX_EMBEDDING_DIMENSION]
    if not vector_names:
        raise FaceworthError(f"{graph.path} has no output that is an embedding")
    typical_names = [name for name in vector_names if sizes[name] >= _MIN_TYPICAL_DIMENSION]
    return min(typical_names or vector_names, key=lambda name: sizes[name])


def _find_quality_output(graph: OnnxGraph) -> str:
    """Return the only output with one number for each image, or among several the one that is named like a quality."""
    if len(graph.model.graph.output) == 1:
        return graph.model.graph.output[0].name
    scalar_names = [name for name, size in _measure_output_sizes(graph).items() if size == 1]
    if not scalar_names:
        raise FaceworthError(f"{graph.path} is not a quality model: that returns one number for each crop")
    if len(scalar_names) == 1:
        return scalar_names[0]
    for pattern in _QUALITY_OUTPUT_PATTERNS:
        matching_names = [name for name in scalar_names if re.search(pattern, name, re.IGNORECASE)]
        if len(matching_names) == 1:
            return matching_names[0]
    raise FaceworthError(
        f"{graph.path} has several outputs that could be its quality: {', '.join(scalar_names)}; "
        "name that one `quality`, or keep only it with onnx.utils.extract_model"
    )


def _free_batch_size(graph: OnnxGraph) -> OnnxGraph:
    """Return a graph for any batch size if that gives the same outputs, or else `graph`."""
    if not any(node.op_type in _BATCH_DEPENDENT_OPERATORS for node in graph.model.graph.node):
        return replace(graph, fixed_batch_size=0)
    model = deepcopy(graph.model)
    _remove_batch_size_from_reshapes(model.graph, graph.fixed_batch_size)
    image_count = graph.fixed_batch_size + 1
    (expected,) = run_on_noise(graph, image_count)
    try:
        (actual,) = run_on_noise(replace(graph, model=model, fixed_batch_size=image_count), image_count)
    except FaceworthError:
        return graph
    tolerance = _MAX_BATCH_ERROR * np.linalg.norm(expected)
    if actual.shape == expected.shape and np.linalg.norm(actual - expected) <= tolerance:
        return replace(graph, model=model, fixed_batch_size=0)
    return graph


def _remove_batch_size_from_reshapes(graph: onnx.GraphProto, batch_size: int) -> None:
    """Make each Reshape whose first dimension is the constant `batch_size` copy its input's first dimension."""
    constants = onnx_edits.get_constants(graph)
    for node in graph.node:
        if node.op_type != "Reshape" or node.input[1] not in constants:
            continue
        shape = numpy_helper.to_array(constants[node.input[1]]).copy()
        if len(shape) > 0 and shape[0] == batch_size:
            shape[0] = 0  # Without `allowzero`, 0 stands for the input's size.
            node.input[1] = onnx_edits.add_constant(graph, f"{node.output[0]}:shape", shape)
            onnx_edits.remove_attribute(node, "allowzero")
