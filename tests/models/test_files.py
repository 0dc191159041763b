"""Exports of one small network in the forms that users have. Each must give torch's embeddings."""

import shutil
from collections import OrderedDict

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from onnx import numpy_helper
from onnxruntime.quantization import quantize_dynamic
from torch import nn

from faceworth import FaceworthError
from faceworth.commands.job import create_job
from faceworth.commands.keywords import parse_options
from faceworth.inference.backends.torch_network import load_torch_network
from faceworth.inference.convention_check import is_clearly_better
from faceworth.inference.cpu_loading import load_cpu_network
from faceworth.models.handlers import load_graph

pytestmark = pytest.mark.filterwarnings("ignore")
CROPS = np.random.default_rng(0).integers(0, 256, (5, 16, 16, 3), np.uint8)


class Export(nn.Module):
    def __init__(self, network, function):
        super().__init__()
        self.network = network
        self.function = function

    def forward(self, images):
        return self.function(self.network, images)


def randomize_batch_norms(network):
    for layer in network.modules():
        if hasattr(layer, "running_var"):
            layer.running_var.uniform_(0.5, 2)
            layer.running_mean.normal_(0, 0.1)
    return network.eval().requires_grad_(False)


@pytest.fixture
def network():
    torch.manual_seed(0)
    return randomize_batch_norms(
        nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.PReLU(4), nn.Flatten(), nn.Linear(256, 32), nn.BatchNorm1d(32))
    )


def return_norm_too(network, images):
    embeddings = network(images)
    norm = embeddings.norm(dim=1, keepdim=True)
    return norm, embeddings / norm


def attend_in_fixed_batch(network, images):
    tokens = network[:2](images).reshape(4, 2, 64)  # Two images, with two heads each
    attention = torch.softmax(tokens @ tokens.transpose(1, 2), -1)
    identity = attention * 0 + torch.eye(2)  # The graph attends, and the embeddings stay those of `network`.
    return network[2:](identity.matmul(tokens).reshape(2, 256))


# The exported function, the shape of its example, and the options of the run
EXPORTS = {
    "plain": (lambda network, x: network(x), (1, 3, 16, 16), {}),
    "normalised input": (lambda network, x: network((x - 127.5) / 127.5), (1, 3, 16, 16), {}),
    "unit range input": (lambda network, x: network(2 * x - 1), (1, 3, 16, 16), {}),
    "channels last": (lambda network, x: network(x.permute(0, 3, 1, 2)), (1, 16, 16, 3), {}),
    "BGR": (lambda network, x: network(x[:, [2, 1, 0]]), (1, 3, 16, 16), {"preprocess": "tiny=bgr"}),
    "normalised output": (lambda network, x: nn.functional.normalize(network(x)), (1, 3, 16, 16), {}),
    "two outputs": (return_norm_too, (1, 3, 16, 16), {}),
    "weight first": (lambda n, x: n[4]((n[3].weight @ n[:3](x).T).T + n[3].bias), (1, 3, 16, 16), {}),
    "fixed reshape": (lambda network, x: network[3:](network[:2](x).reshape(3, 256)), (3, 3, 16, 16), {}),
    "fixed attention": (attend_in_fixed_batch, (2, 3, 16, 16), {}),
}


def export_network(network, path, function=EXPORTS["plain"][0], shape=(1, 3, 16, 16), **options):
    torch.onnx.export(
        Export(network, function).eval(), (torch.zeros(shape),), path, dynamo=False, **{"opset_version": 13, **options}
    )
    return path


def resolve_comparator(dataset, path, **options):
    options = dataset.options | {"comparators": {"tiny": path}} | options
    return create_job(parse_options(dataset.photos, dataset.output_directory, options)).comparators[0]


def assert_same_embeddings(spec, network, crops=CROPS, tolerance=1e-4):
    expected = network(torch.from_numpy(crops).permute(0, 3, 1, 2) / 127.5 - 1).numpy()
    on_cpu = load_cpu_network(spec, "float32")
    on_torch = load_torch_network(load_graph(spec), device="cpu", precision="float32", batch_size=4)
    for loaded, hidden in (
        (on_cpu, on_cpu.run(crops)[0]),
        (on_torch, on_torch.run(torch.from_numpy(crops))[0].numpy()),
    ):
        actual = hidden @ loaded.last_layer.weight + loaded.last_layer.bias
        np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("name", EXPORTS)
def test_export_gives_torchs_embeddings_and_its_last_layer(dataset, network, name):
    function, shape, options = EXPORTS[name]
    spec = resolve_comparator(dataset, export_network(network, dataset.network, function, shape), **options)
    assert_same_embeddings(spec, network)
    assert bool(load_graph(spec).fixed_batch_size) == (name == "fixed attention")


@pytest.mark.parametrize("form", ["float16", "int8", "external data", "MXNet", "torch's default"])
def test_storage_form_gives_torchs_embeddings(dataset, network, form):
    path = export_network(network, dataset.network, opset_version=8 if form == "MXNet" else 13)
    model = onnx.load(path)
    for tensor in model.graph.initializer:
        values = numpy_helper.to_array(tensor)
        if form == "float16":
            tensor.CopyFrom(numpy_helper.from_array(values.astype(np.float16), tensor.name))
        elif form == "MXNet" and values.shape == (4, 1, 1):
            tensor.CopyFrom(numpy_helper.from_array(values.ravel(), tensor.name))
    if form == "float16":
        for value in (*model.graph.input, *model.graph.output):
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    onnx.save(model, path, save_as_external_data=form == "external data", location="weights.data")
    if form == "int8":
        quantize_dynamic(path, path)
    elif form == "torch's default":
        export_network(network, path, EXPORTS["normalised output"][0], opset_version=20)
    assert_same_embeddings(resolve_comparator(dataset, path), network, tolerance=0.02)


def test_network_without_a_last_linear_layer_has_a_note(dataset, network):
    export_network(network, dataset.network, lambda network, x: network(x).tanh())
    assert "train-on-top" in dataset.plan().counts.notes[-1]
    assert {row["serfiq_tiny"] for row in dataset.label(min_separation=-9).values()} == {None}


def test_invalid_file_is_one_line_that_names_it(dataset, network):
    model = onnx.load(export_network(network, dataset.network))
    onnx.save(model, dataset.directory / "external.onnx", save_as_external_data=True, location="weights.data")
    (dataset.directory / "weights.data").unlink()
    model = onnx.load(dataset.network)
    model.graph.node[1].op_type = "Unknown"
    onnx.save(model, dataset.directory / "operator.onnx")
    torch.save({"a": torch.zeros(1)}, dataset.directory / "other.pth")
    (dataset.directory / "empty.onnx").touch()
    for name in ("external.onnx", "operator.onnx", "other.pth", "empty.onnx"):
        with pytest.raises(FaceworthError, match=f"^[^\n]*{name}[^\n]*$"):
            dataset.plan(comparators={"tiny": dataset.directory / name})


class Unit(nn.Module):
    """A block of InsightFace's IResNet, or with `is_adaface` of AdaFace's."""

    def __init__(self, inputs, outputs, stride, is_adaface):
        super().__init__()
        self.branch = [
            nn.BatchNorm2d(inputs),
            nn.Conv2d(inputs, outputs, 3, 1, 1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.PReLU(outputs),
            nn.Conv2d(outputs, outputs, 3, stride, 1, bias=False),
            nn.BatchNorm2d(outputs),
        ]
        has_projection = inputs != outputs if is_adaface else stride > 1
        if has_projection:
            shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))
        else:
            shortcut = nn.MaxPool2d(1, stride)
        self.shortcut_name = "shortcut_layer" if is_adaface else "downsample"
        self.add_module(self.shortcut_name, shortcut)
        if is_adaface:
            self.add_module("res_layer", nn.Sequential(*self.branch))
        else:
            for name, layer in zip(["bn1", "conv1", "bn2", "prelu", "conv2", "bn3"], self.branch, strict=True):
                self.add_module(name, layer)

    def forward(self, values):
        return nn.Sequential(*self.branch)(values) + self.get_submodule(self.shortcut_name)(values)


@pytest.mark.parametrize("is_adaface", [False, True])
def test_wrapped_iresnet_checkpoint_gives_torchs_embeddings(dataset, is_adaface):
    stem = [nn.Conv2d(3, 4, 3, 1, 1, bias=False), nn.BatchNorm2d(4), nn.PReLU(4)]
    stages = [[Unit(i, o, 2, is_adaface), Unit(o, o, 1, is_adaface)] for i, o in ((4, 4), (4, 6), (6, 8), (8, 10))]
    head = [
        nn.BatchNorm2d(10),
        nn.Dropout(),
        nn.Flatten(),
        nn.Linear(490, 32),
        nn.BatchNorm1d(32, affine=not is_adaface),
    ]
    names = [
        "conv1",
        "bn1",
        "prelu",
        "layer1",
        "layer2",
        "layer3",
        "layer4",
        "bn2",
        "dropout",
        "flatten",
        "fc",
        "features",
    ]
    layers = dict(zip(names, [*stem, *(nn.Sequential(*units) for units in stages), *head], strict=True))
    if is_adaface:
        layers = {
            "input_layer": nn.Sequential(*stem),
            "body": nn.Sequential(*sum(stages, [])),
            "output_layer": nn.Sequential(*head),
        }
    network = randomize_batch_norms(nn.Sequential(OrderedDict(layers)))
    state = {f"model.module.{name}": tensor for name, tensor in network.state_dict().items()}
    state["head.kernel"] = torch.zeros(2)
    if is_adaface:
        path = dataset.directory / "model.safetensors"
        safetensors.torch.save_file(state, path)
    else:
        path = dataset.directory / "model.ckpt"
        torch.save({"epoch": 3, "state_dict": state}, path)
    assert_same_embeddings(resolve_comparator(dataset, path), network, np.tile(CROPS, (1, 7, 7, 1)))


@pytest.mark.parametrize(("change", "expected"), [("bgr", "bgr,mean=127.5"), ("unit range", "rgb,mean=0,std=255")])
def test_wrong_convention_stops_the_run_and_names_the_option(data_directory, real_models, dataset, change, expected):
    model = onnx.load(real_models["comparators"]["arcface"])
    tensors = [next(t for t in model.graph.initializer if t.name == name) for name in model.graph.node[0].input[1:]]
    weight, bias = map(numpy_helper.to_array, tensors)
    values = (weight[:, ::-1], bias) if change == "bgr" else (2 * weight, bias - weight.sum(axis=(1, 2, 3)))
    for tensor, value in zip(tensors, values, strict=True):
        tensor.CopyFrom(numpy_helper.from_array(np.ascontiguousarray(value), tensor.name))
    onnx.save(model, dataset.network)
    options = {"detector": real_models["detector"], "references": [], "precision": "float32"}
    # Ten subjects in three easy views, where the wrong channel order costs only 2% of the margin
    for view in ("neutral_front", "smiling_front", "neutral_left_3quarter"):
        for path in sorted((data_directory / "data/london" / view).iterdir())[:10]:
            shutil.copy(path, dataset.photos / f"{path.name[:3]}-{view}.jpg")
    manifest = dataset.directory / "set.csv"
    manifest.write_text("uri,subject\n" + "".join(f"{p},{p.name[:3]}\n" for p in dataset.photos.glob("*.jpg")))
    for inputs, image_count in ((manifest, 30), (data_directory / "data/lfw", 1200)):
        with pytest.raises(FaceworthError, match=f"--preprocess tiny={expected}"):
            dataset.plan(inputs, **options)
        assert dataset.plan(inputs, preprocess=f"tiny={expected}", **options).pending_image_count == image_count


@pytest.mark.parametrize(
    ("gains", "expected"),
    [([0.01, 0.03] * 2, False), ([0.01, 0.03] * 10, True), ([0.1, 0.12] * 2, True), ([0.3, -0.25] * 10, False)],
)
def test_fewer_images_need_a_larger_gain_to_reject_a_convention(gains, expected):
    margins = np.full(len(gains), 0.74)
    assert is_clearly_better(margins + gains, margins, 3 * len(gains)) == expected
