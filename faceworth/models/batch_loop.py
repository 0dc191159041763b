"""A loop inside an ONNX file, with which a quality model of a fixed batch size takes any number of crops."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper, version_converter

from faceworth.models import onnx_edits

_LOOP_NODE_NAME = "faceworth:batch_loop"
_MIN_OPSET = 11  # The first with the operator Range


def add_batch_loop(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a model that runs `model` on each batch of its input, or `model` itself if it takes any batch size.

    `model` must return one number for each crop. The last batch is filled with repeats of the first crops.
    """
    batch_size, *crop_shape = onnx_edits.get_input_shape(model)
    if batch_size == 0:
        return model
    if onnx_edits.get_opset(model) < _MIN_OPSET:
        model = version_converter.convert_version(model, _MIN_OPSET)
    input_name = model.graph.input[0].name
    output_name = model.graph.output[0].name
    body = onnx.compose.add_prefix_graph(model.graph, "batch:")  # A subgraph must not reuse an outer name.
    constants = {
        "zero": 0,
        "one": 1,
        "batch_size": batch_size,
        "max_padding": batch_size - 1,
        "batched_shape": [-1, batch_size],
        "flat_shape": [-1],
    }
    nodes = [
        helper.make_node("Shape", [input_name], ["input_shape"]),
        helper.make_node("Gather", ["input_shape", "zero"], ["crop_count"]),
        helper.make_node("Add", ["crop_count", "max_padding"], ["max_padded_count"]),
        helper.make_node("Div", ["max_padded_count", "batch_size"], ["batch_count"]),
        helper.make_node("Mul", ["batch_count", "batch_size"], ["padded_count"]),
        helper.make_node("Range", ["zero", "padded_count", "one"], ["padded_indices"]),
        helper.make_node("Mod", ["padded_indices", "crop_count"], ["wrapped_indices"]),
        helper.make_node("Reshape", ["wrapped_indices", "batched_shape"], ["batched_indices"]),
        helper.make_node("Gather", [input_name, "batched_indices"], ["batches"]),
        helper.make_node("Scan", ["batches"], ["batched_scores"], _LOOP_NODE_NAME, body=body, num_scan_inputs=1),
        helper.make_node("Reshape", ["batched_scores", "flat_shape"], ["padded_scores"]),
        helper.make_node("Range", ["zero", "crop_count", "one"], ["crop_indices"]),
        helper.make_node("Gather", ["padded_scores", "crop_indices"], [output_name]),
    ]
    graph = helper.make_graph(
        nodes,
        "batch_loop",
        inputs=[helper.make_tensor_value_info(input_name, TensorProto.FLOAT, ["batch", *crop_shape])],
        outputs=[helper.make_tensor_value_info(output_name, TensorProto.FLOAT, ["batch"])],
        initializer=[numpy_helper.from_array(np.array(value, np.int64), name) for name, value in constants.items()],
    )
    return helper.make_model(
        graph,
        ir_version=model.ir_version,
        opset_imports=model.opset_import,
        functions=model.functions,
        producer_name=model.producer_name,
    )


def remove_batch_loop(model: onnx.ModelProto) -> None:
    """Undo `add_batch_loop` in place, if `model` has its loop. Each backend forms the batches itself."""
    for node in model.graph.node:
        if node.name == _LOOP_NODE_NAME:
            body = onnx.GraphProto()
            body.CopyFrom(onnx_edits.get_attributes(node)["body"])
            model.graph.CopyFrom(body)
            return
