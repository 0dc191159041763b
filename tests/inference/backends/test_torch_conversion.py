"""The GPU backend's conversion of ONNX graphs, against torch's own networks and against onnxruntime."""

import numpy as np
import onnx.parser
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional

from faceworth.inference.backends.fusion import fuse_epilogues
from faceworth.inference.backends.torch_conversion import convert_to_torch
from faceworth.inference.backends.torch_network import load_torch_network
from faceworth.models.handlers import load_graph
from tests.inference.backends.kernel_checks import apply_plain_epilogue
from tests.inference.helpers import TORCH_DEVICES, HostTensorDetector, create_spec

pytestmark = pytest.mark.filterwarnings("ignore")
CROPS = np.random.default_rng(0).integers(0, 256, (5, 16, 16, 3), np.uint8)
TRACED_OPSETS = range(7, 21)
DYNAMO_OPSETS = range(18, 24)


class ConvolutionalNetwork(nn.Module):
    """Opsets before 9 cannot express its upsampling."""

    def __init__(self, upsamples):
        super().__init__()
        self.upsample = nn.Sequential(nn.Upsample(scale_factor=2), nn.AvgPool2d(4)) if upsamples else nn.AvgPool2d(2)
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.PReLU(8), nn.MaxPool2d(3, 2, 1))
        self.branch = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, groups=4), nn.ReLU6(), nn.GroupNorm(2, 4))
        self.head = nn.Linear(8 * 4 * 4, 32)

    def forward(self, images):
        left, right = self.stem(functional.pad(images, (1, 1, 1, 1), "reflect")).split(4, 1)
        features = torch.cat([left + self.branch(left), right * right.mean((2, 3), keepdim=True).sigmoid()], 1)
        features = self.upsample(features)
        embeddings = self.head(features.view(features.size(0), -1))
        return embeddings / embeddings.norm(2, 1, keepdim=True)


class Transformer(nn.Module):
    """A vision transformer as timm writes it. Opsets before 14 cannot express torch's fused attention."""

    def __init__(self, has_fused_attention):
        super().__init__()
        self.has_fused_attention = has_fused_attention
        self.patches = nn.Conv2d(3, 16, 4, 4)
        self.class_token = nn.Parameter(torch.randn(1, 1, 16))
        self.positions = nn.Parameter(torch.randn(1, 17, 16))
        self.attention_input = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 48))
        self.perceptron = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
        self.head = nn.Linear(16, 32)

    def forward(self, images):
        tokens = self.patches(images).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.class_token.expand(tokens.shape[0], -1, -1), tokens], 1) + self.positions
        query, key, value = self.attention_input(tokens).reshape(-1, 17, 3, 2, 8).permute(2, 0, 3, 1, 4).unbind(0)
        if self.has_fused_attention:
            attended = functional.scaled_dot_product_attention(query, key, value)
        else:
            attended = (query @ key.transpose(2, 3) / 8**0.5).softmax(3) @ value
        tokens = tokens + attended.transpose(1, 2).reshape(tokens.shape)
        return self.head((tokens + self.perceptron(tokens))[:, 0])


def list_exports():
    for architecture in ("convolutional", "transformer"):
        # Before opset 9, torch cannot export the transformer's operators.
        opsets = TRACED_OPSETS if architecture == "convolutional" else TRACED_OPSETS[2:]
        yield from ((architecture, opset, False) for opset in opsets)
        yield from ((architecture, opset, True) for opset in DYNAMO_OPSETS)


def export_graph(path, architecture, opset, uses_dynamo):
    """Return the graph, and torch's unit embeddings of CROPS."""
    torch.manual_seed(0)
    network = ConvolutionalNetwork(opset >= 9) if architecture == "convolutional" else Transformer(opset >= 14)
    network.eval().requires_grad_(False)
    pixels = torch.from_numpy(CROPS).permute(0, 3, 1, 2).contiguous() / 127.5 - 1
    options = {"external_data": False, "verbose": False} if uses_dynamo else {"dynamic_axes": {"x": [0]}}
    torch.onnx.export(
        network, (pixels[:2],), path, input_names=["x"], opset_version=opset, dynamo=uses_dynamo, **options
    )
    assert onnx.load(path).opset_import[0].version == opset
    return load_graph(create_spec(path)), functional.normalize(network(pixels)).numpy()


@pytest.mark.parametrize("device", TORCH_DEVICES)
@pytest.mark.parametrize(("architecture", "opset", "uses_dynamo"), list(list_exports()))
def test_export_of_every_opset_gives_torchs_embeddings(tmp_path, device, architecture, opset, uses_dynamo):
    graph, expected = export_graph(tmp_path / "x.onnx", architecture, opset, uses_dynamo)
    for precision, epilogue, tolerance in (("float32", None, 1e-5), ("float16", apply_plain_epilogue, 5e-3)):
        network = load_torch_network(graph, device=device, precision=precision, batch_size=4, epilogue=epilogue)
        (hidden,) = network.run(torch.from_numpy(CROPS).to(device))
        embeddings = hidden.cpu().numpy() @ graph.last_layer.weight + graph.last_layer.bias
        actual = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)
        np.testing.assert_allclose(actual, expected, atol=tolerance)


@pytest.mark.parametrize("architecture", ["convolutional", "transformer"])
def test_program_never_touches_host_memory(tmp_path, architecture):
    graph, _ = export_graph(tmp_path / "x.onnx", architecture, 17, False)
    program = convert_to_torch(graph.model, torch.zeros(3, 3, 16, 16))
    tensors = {name: tensor.to("meta") for name, tensor in program.constants.items()}
    tensors[program.input_name] = torch.zeros(3, 3, 16, 16, device="meta")
    with HostTensorDetector() as detector:
        for step in program.steps:
            step.run(tensors)
    assert len(detector.operators) > 15


CONSTANTS = """<
    float[2,4,1,2] kernel = {1,2,3,4,5,6,7,8,-1,-2,3,4,5,-6,7,8}, float[4] gains = {1,-2,3,0.5}, float step = {0.02},
    uint8 zero = {100}, int64[2] sizes = {1,3}, int64[2] axes = {-1,2}, int64[4] widths = {1,0,2,3}, int64[1] one = {1},
    int64[1] last = {-1}, int64[1] before = {-99}, int64[1] back = {-2}, int64[2,2] indices = {0,-1,2,1},
    float[4] scales = {1,1,2,1.5}, int64[4] shape = {2,4,5,12}, int64[3] tokens = {0,0,-1}, bool true = {1}
>"""
# The opset, and the nodes that compute y from x
GRAPHS = [
    (11, 'y = Conv<auto_pad = "SAME_UPPER", strides = [2, 1]>(x, kernel)'),
    (11, "y = Conv<pads = [0, 2, 1, 0], dilations = [1, 2]>(x, kernel)"),
    (11, 'y = MaxPool<auto_pad = "SAME_LOWER", kernel_shape = [2, 2]>(x)'),
    (11, "y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(x)"),
    (11, "y = AveragePool<kernel_shape = [3, 3], pads = [0, 1, 1, 1]>(x)"),
    (19, "y = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = 1>(x)"),
    (11, "a = GlobalMaxPool(x) b = GlobalAveragePool(x) y = Max(a, b, x)"),
    (10, "y = Pad<pads = [0, 1, 0, 0, 0, 0, 2, 1], value = 3.0>(x)"),
    (19, 'y = Pad<mode = "edge">(x, widths, "", axes)'),
    (18, 'y = Resize<mode = "linear">(x, "", scales)'),
    (19, 'y = Resize<mode = "cubic", coordinate_transformation_mode = "align_corners">(x, "", "", shape)'),
    (11, "y = Softmax<axis = 2>(x)"),
    (13, "y = Softmax<axis = 2>(x)"),
    (13, "y = Slice(x, last, before, one, back)"),
    (13, "a, y = Split<axis = 1>(x, sizes)"),
    (18, "a, b, y = Split<axis = 2, num_outputs = 3>(x)"),
    (13, "y = Gather<axis = -2>(x, indices)"),
    (13, "a = Unsqueeze(x, axes) y = Squeeze(a, last)"),
    (13, "a = Shape(x) b = Mul(a, a) c = Div(b, a) d = ReduceMax<axes = [1]>(x) y = Expand(d, c)"),
    (18, "a = ReduceL2(x, axes) b = ReduceSumSquare(x, one) c = ReduceMin(x) y = Sum(a, b, c)"),
    (13, 'a = Clip(x, "", step) b = Greater(x, step) y = Where(b, a, x)'),
    (13, "a = QuantizeLinear(x, step, zero) y = DequantizeLinear(a, step, zero)"),
    (13, "a = Flatten(x) y = Gemm<transB = 1, alpha = 0.5>(a, a)"),
    (13, "a = LRN<size = 3, alpha = 0.5>(x) y = LpNormalization<axis = 1>(a)"),
    (21, "a = GroupNormalization<num_groups = 2>(x, gains, gains) y = InstanceNormalization(a, gains, gains)"),
    (23, "a = Transpose<perm = [0, 2, 3, 1]>(x) b = PRelu(a, gains) y = RMSNormalization(b, gains)"),
    (23, "a = Reshape(x, tokens) y = Attention<q_num_heads = 2, kv_num_heads = 2>(a, a, a)"),
    (20, 'a = Gelu<approximate = "tanh">(x) b = Mish(a) c = HardSwish(b) d = HardSigmoid(x) y = Sub(c, d)'),
    (20, "a = Elu<alpha = 0.5>(x) b = LeakyRelu(a) y = Softplus(b)"),
    (
        16,
        "y = If(true) <then_branch=t()=>(float[] a) {a = Neg(x)}, else_branch=e()=>(float[] b) {b = Abs(x)}>",
    ),
]


@pytest.mark.parametrize(("opset", "nodes"), GRAPHS)
def test_operators_equal_onnxruntime(opset, nodes):
    header = f'<ir_version: 10, opset_import: ["" : {opset}]>'
    model = onnx.parser.parse_model(f"{header} g (float[2,4,7,6] x) => (float[] y) {CONSTANTS} {{ {nodes} }}")
    values = np.random.default_rng(0).standard_normal((2, 4, 7, 6), np.float32)
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": values})
    (actual,) = convert_to_torch(model, torch.zeros(values.shape))(torch.from_numpy(values))
    np.testing.assert_allclose(actual, expected, atol=2e-4, strict=True)


@pytest.mark.parametrize(
    "file", ["det_500m.onnx", "scrfd_2.5g_kps.onnx", "arcface_mobilefacenet.onnx", "facenet_casia_webface.pt", None]
)
def test_fused_network_returns_the_plain_outputs(data_directory, iresnet, file):
    kind = "scrfd" if file in ("det_500m.onnx", "scrfd_2.5g_kps.onnx") else None
    graph = load_graph(create_spec(data_directory / "models" / file if file else iresnet, kind))
    side = graph.side or 128
    pixels = torch.rand(2, 3, side, side, generator=torch.Generator().manual_seed(0)) * 2 - 1
    plain = convert_to_torch(graph.model, pixels)
    fused = fuse_epilogues(plain, apply_plain_epilogue)
    torch.testing.assert_close(fused(pixels), plain(pixels), atol=1e-3, rtol=1e-4)
    assert not {step.operator for step in fused.steps} & {"Relu", "PRelu", "BatchNormalization"}
