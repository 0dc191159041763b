"""Networks with the shapes of the default models and seeded random weights."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


class _GraphBuilder:
    def __init__(self, seed: int, prefix: str = "") -> None:
        self.random = np.random.default_rng(seed)
        self.prefix = prefix
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[TensorProto] = []

    def add_node(self, op: str, inputs: list[str], *constants: np.ndarray, **attributes: object) -> str:
        name = f"{self.prefix}{op}_{len(self.nodes)}"
        arrays = [array.astype(np.float32) if array.dtype.kind == "f" else array for array in constants]
        tensors = [numpy_helper.from_array(array, f"{name}_{index}") for index, array in enumerate(arrays)]
        self.initializers += tensors
        self.nodes.append(helper.make_node(op, [*inputs, *(t.name for t in tensors)], [name], name, **attributes))
        return name

    def add_conv(self, x: str, inputs: int, outputs: int, size: int = 3, stride: int = 1, gain: float = 1) -> str:
        weight = self.random.standard_normal((outputs, inputs, size, size), np.float32) * gain / size / inputs**0.5
        geometry = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [size // 2] * 4}
        return self.add_node("Conv", [x], weight, self.random.normal(0, 0.01, outputs), **geometry)

    def add_conv_relu(self, x: str, inputs: int, outputs: int, stride: int = 1) -> str:
        return self.add_node("Relu", [self.add_conv(x, inputs, outputs, stride=stride)])

    def add_prelu(self, x: str, channels: int) -> str:
        return self.add_node("PRelu", [x], self.random.uniform(0.1, 0.4, (channels, 1, 1)))

    def add_batch_norm(self, x: str, channels: int) -> str:
        gain, variance = self.random.uniform(0.8, 1.2, (2, channels))
        shift, mean = self.random.normal(0, 0.02, (2, channels))
        return self.add_node("BatchNormalization", [x], gain, shift, mean, variance)


def write_iresnet50(path: Path, seed: int = 0) -> Path:
    """Write an IResNet-50 with the layers and declared shapes of InsightFace's w600k_r50.onnx."""
    builder = _GraphBuilder(seed)
    channels = 64
    x = builder.add_prelu(builder.add_conv("input.1", 3, channels), channels)
    for block_count, outputs in zip((3, 4, 14, 3), (64, 128, 256, 512), strict=True):
        for stride in [2] + [1] * (block_count - 1):
            y = builder.add_prelu(builder.add_conv(builder.add_batch_norm(x, channels), channels, outputs), outputs)
            y = builder.add_conv(y, outputs, outputs, stride=stride, gain=0.5)
            x = builder.add_node("Add", [y, x if stride == 1 else builder.add_conv(x, channels, outputs, 1, stride)])
            channels = outputs
    x = builder.add_node("Flatten", [builder.add_batch_norm(x, channels)])
    weight = builder.random.standard_normal((512, 25088), np.float32) / 25088**0.5
    x = builder.add_batch_norm(builder.add_node("Gemm", [x], weight, np.zeros(512), transB=1), 512)
    image = helper.make_tensor_value_info("input.1", TensorProto.FLOAT, ["None", 3, 112, 112])
    embedding = helper.make_tensor_value_info(x, TensorProto.FLOAT, [1, 512])
    graph = helper.make_graph(builder.nodes, "iresnet50", [image], [embedding], builder.initializers)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)], ir_version=6), path)
    return path


def write_scrfd10g(path: Path, small_detector: Path, seed: int = 0) -> Path:
    """Write `small_detector` with a random SCRFD-10G added to its outputs at a negligible weight.

    The result has the cost of both networks and the detections of `small_detector`.
    """
    model = onnx.load(small_detector)
    builder = _GraphBuilder(seed, "large_")
    features = _add_scrfd_neck(builder, _add_scrfd_backbone(builder, model.graph.input[0].name))
    for level, x in enumerate(features):
        for inputs in (56, 80, 80):
            x = builder.add_conv_relu(x, inputs, 80)
        for output, column_count in zip(model.graph.output[level::3], (1, 4, 10), strict=True):
            y = builder.add_node("Transpose", [builder.add_conv(x, 80, 2 * column_count, gain=1e-6)], perm=[2, 3, 0, 1])
            builder.initializers[-1].CopyFrom(  # A bias of zero keeps the sum negligible.
                numpy_helper.from_array(np.zeros(2 * column_count, np.float32), builder.initializers[-1].name)
            )
            y = builder.add_node("Reshape", [y], np.array([-1, column_count]))
            output.name = builder.add_node("Add", [output.name, y])
    model.graph.node.extend(builder.nodes)
    model.graph.initializer.extend(builder.initializers)
    onnx.save(model, path)
    return path


def _add_scrfd_backbone(builder: _GraphBuilder, x: str) -> list[tuple[str, int]]:
    """Return the name and channel count of the feature maps at strides 8, 16 and 32."""
    for inputs, outputs, stride in ((3, 28, 2), (28, 28, 1), (28, 56, 1)):
        x = builder.add_conv_relu(x, inputs, outputs, stride)
    pooling = {"kernel_shape": [2, 2], "strides": [2, 2]}
    x = builder.add_node("MaxPool", [x], **pooling)
    channels = 56
    features = []
    for block_count, outputs, first_stride in ((3, 56, 1), (4, 88, 2), (2, 88, 2), (3, 224, 2)):
        for stride in [first_stride] + [1] * (block_count - 1):
            y = builder.add_conv(builder.add_conv_relu(x, channels, outputs, stride), outputs, outputs, gain=0.5)
            if stride > 1:
                x = builder.add_conv(builder.add_node("AveragePool", [x], **pooling), channels, outputs, 1)
            x = builder.add_node("Relu", [builder.add_node("Add", [y, x])])
            channels = outputs
        features.append((x, channels))
    return features[1:]


def _add_scrfd_neck(builder: _GraphBuilder, features: list[tuple[str, int]]) -> list[str]:
    """Add a PAFPN of 56 channels."""
    levels = [builder.add_conv(x, channels, 56, 1) for x, channels in features]
    for level in (1, 0):
        upsampled = builder.add_node(
            "Resize",
            [levels[level + 1]],
            np.zeros(0),
            np.array([1.0, 1, 2, 2]),
            coordinate_transformation_mode="asymmetric",
            nearest_mode="floor",
        )
        levels[level] = builder.add_node("Add", [levels[level], upsampled])
    levels = [builder.add_conv(x, 56, 56) for x in levels]
    for level in (1, 2):
        levels[level] = builder.add_node("Add", [levels[level], builder.add_conv(levels[level - 1], 56, 56, stride=2)])
    return [levels[0], *(builder.add_conv(x, 56, 56) for x in levels[1:])]
