import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from faceworth.inference.backends import openvino_network
from faceworth.inference.backends.openvino_runtime import core, has_bfloat16, openvino
from faceworth.inference.backends.winograd import apply_winograd
from tests.inference.helpers import create_spec, load_known_crops

CHANNELS = 128


def build_random_network(random, height, width):
    """Return a network with two outputs: an eligible convolution, and then layers of every kind in random order."""
    nodes = []
    weights = []
    tensors = ["x"]

    def add_layer(operator, *operands, **attributes):
        names = [operand if isinstance(operand, str) else add_constant(operand) for operand in operands]
        nodes.append(helper.make_node(operator, [tensors[-1], *names], [f"t{len(nodes)}"], **attributes))
        tensors.append(nodes[-1].output[0])

    def add_constant(array):
        weights.append(numpy_helper.from_array(np.float32(array), f"w{len(weights)}"))
        return weights[-1].name

    def add_convolution(size=3, dilation=1, group=1):
        kernel = random.normal(size=(CHANNELS, CHANNELS // group, size, size))
        shape = {"pads": [size // 2 * dilation] * 4, "dilations": [dilation] * 2, "group": group}
        add_layer("Conv", kernel / np.sqrt(kernel[0].size), random.normal(size=CHANNELS), **shape)

    kinds = [
        lambda: add_convolution(size=1),
        lambda: add_convolution(dilation=2),
        lambda: add_convolution(group=2),
        lambda: add_layer("Relu"),
        lambda: add_layer("Sigmoid"),
        lambda: add_layer("PRelu", random.uniform(size=(CHANNELS, 1, 1))),
        lambda: add_layer("BatchNormalization", *random.uniform(0.5, 1, (4, CHANNELS)), epsilon=0.1),
        lambda: add_layer("Add", str(random.choice(tensors))),
        lambda: add_layer("Add", random.normal(size=width)),
        lambda: add_layer("Add", random.normal(size=(height, 1))),
        lambda: add_layer("Add", random.normal(size=(CHANNELS, height, width))),
    ]
    for index in random.permutation(len(kinds)):
        if len(tensors) == 1 or random.random() < 0.5:
            add_convolution()
        kinds[index]()
    values = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [2, CHANNELS, height, width]) for name in tensors]
    graph = helper.make_graph(nodes, "random", values[:1], [values[1], values[-1]], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7).SerializeToString()


def count_products(model):
    convolutions = [node for node in model.get_ops() if node.get_type_name() == "Convolution"]
    product_count = 0
    for node in convolutions:
        kernel_shape = list(node.input_value(1).shape)
        product_count += np.prod(list(node.shape)) * np.prod(kernel_shape[1:])
    return product_count


@pytest.mark.parametrize(("height", "width"), [(2, 1), (2, 5), (4, 4), (6, 3), (7, 4), (8, 9), (14, 14)])
def test_rewritten_networks_equal_onnxruntime(height, width):
    random = np.random.default_rng([height, width])
    network = build_random_network(random, height, width)
    x = random.standard_normal((2, CHANNELS, height, width), np.float32)
    model = core.read_model(network)
    openvino.passes.ConstantFolding().run_on_model(model)
    original_count = count_products(model)
    apply_winograd(model)
    assert (count_products(model) < original_count) == (height % 2 == 0)
    outputs = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(x).to_tuple()
    for actual, expected in zip(outputs, onnxruntime.InferenceSession(network).run(None, {"x": x}), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_iresnet50_needs_a_fifth_fewer_products(iresnet):
    model = core.read_model(onnx.load(iresnet).SerializeToString())
    model.reshape([1, 3, 112, 112])
    openvino.passes.ConstantFolding().run_on_model(model)
    original_count = count_products(model)
    apply_winograd(model)
    assert count_products(model) < 0.8 * original_count


def test_bfloat16_error_grows_little_with_the_rewrite(data_directory, iresnet, monkeypatch, tmp_path):
    if not has_bfloat16():
        pytest.skip("this processor has no bfloat16")
    spec = create_spec(iresnet)
    crops = load_known_crops(data_directory, 112)[:2]

    def run_network(precision):
        return openvino_network.load_openvino_network(spec, precision).run(crops)[0]

    monkeypatch.setattr(openvino_network, "_has_amx", lambda: False)
    rewritten = run_network("bfloat16")
    expected = run_network("float32")
    monkeypatch.setattr(openvino_network, "apply_winograd", lambda _: None)
    monkeypatch.setenv("FACEWORTH_CACHE", str(tmp_path))
    plain = run_network("bfloat16")
    assert not np.array_equal(rewritten, plain)
    assert np.linalg.norm(rewritten - expected) <= 1.5 * np.linalg.norm(plain - expected)
