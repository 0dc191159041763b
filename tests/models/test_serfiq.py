import itertools
import math

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from facenet_pytorch import InceptionResnetV1

from faceworth.inference.cpu_loading import load_cpu_network
from faceworth.models import serfiq
from faceworth.models.checkpoints import load_state_dict
from faceworth.models.comparators import NeuralComparator
from faceworth.models.network import LinearLayer
from faceworth.schemas.job import InferenceConfig
from faceworth.scoring.embeddings import l2_normalize
from tests.inference.helpers import create_spec, load_known_crops


def compute_equation_1(embeddings):
    units = [x / np.linalg.norm(x) for x in np.array(embeddings, np.float64)]
    distances = sum(np.linalg.norm(a - b) for a, b in itertools.combinations(units, 2))
    return 2 / (1 + math.exp(2 / len(units) ** 2 * distances))


def embed_crops(path, rate, crops):
    spec = create_spec(path, dropout=rate)
    config = InferenceConfig("cpu", "float32", seed=3)
    comparator = NeuralComparator(spec, load_cpu_network(spec, "float32"), config, np.asarray)
    embeddings, qualities = comparator.embed_crops(crops)
    return l2_normalize(embeddings), qualities


def run_algorithm_1(path, image, rate):
    """The whole file, with a dropout mask put before its last linear layer, once for each pass."""
    model = onnx.load(path)
    index, last = [(i, node) for i, node in enumerate(model.graph.node) if node.op_type in ("Gemm", "MatMul")][-1]
    feature_count = max(next(tensor.dims for tensor in model.graph.initializer if tensor.name == last.input[1]))
    hidden = last.input[0]
    last.input[0] = "dropped"
    model.graph.node.insert(index, onnx.helper.make_node("Mul", [hidden, "mask"], ["dropped"]))
    model.graph.input.append(onnx.helper.make_tensor_value_info("mask", onnx.TensorProto.FLOAT, [1, feature_count]))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    pixels = {session.get_inputs()[0].name: (image.transpose(2, 0, 1)[None] / np.float32(127.5) - 1)}
    masks = [np.ones(feature_count), *serfiq.draw_masks(feature_count, rate, 3) / (1 - rate)]
    plain, *passes = (session.run(None, pixels | {"mask": np.float32([mask])})[0][0] for mask in masks)
    return plain / np.linalg.norm(plain), compute_equation_1(passes)


def test_arcface_equals_algorithm_1(data_directory, real_models):
    path = real_models["comparators"]["arcface"]
    images = load_known_crops(data_directory, 112)
    embeddings, qualities = embed_crops(path, 0.4, images)
    for image, embedding, quality in zip(images, embeddings, qualities, strict=True):
        expected = run_algorithm_1(path, image, 0.4)
        np.testing.assert_allclose(embedding, expected[0], atol=1e-4)
        assert quality == pytest.approx(expected[1], abs=1e-5)


def test_iresnet50_equals_algorithm_1(iresnet):
    images = np.random.default_rng(0).integers(0, 256, (3, 112, 112, 3), np.uint8)
    embeddings, qualities = embed_crops(iresnet, 0.4, images)
    expected = run_algorithm_1(iresnet, images[2], 0.4)
    np.testing.assert_allclose(embeddings[2], expected[0], atol=1e-4)
    assert qualities[2] == pytest.approx(expected[1], abs=1e-5)


@torch.no_grad()
def test_facenet_equals_algorithm_1_and_its_published_distances(data_directory, real_models):
    path = real_models["comparators"]["facenet"]
    images = load_known_crops(data_directory, 160)
    embeddings, qualities = embed_crops(path, 0.6, images)
    published = np.loadtxt(data_directory / "data/facenet_known_answer/distances.txt")
    np.testing.assert_allclose(np.linalg.norm(embeddings[:, None] - embeddings, axis=2), published, atol=0.035)

    network = InceptionResnetV1().eval()
    network.load_state_dict(load_state_dict(str(path)))
    masks = torch.from_numpy(serfiq.draw_masks(1792, 0.6, 3))[..., None, None] / 0.4
    network.dropout.register_forward_hook(lambda _module, _inputs, hidden: hidden * masks)
    pixels = (torch.from_numpy(images[1]).permute(2, 0, 1) - 127.5) / 128
    assert qualities[1] == pytest.approx(compute_equation_1(network(pixels.expand(100, -1, -1, -1)).numpy()), abs=1e-5)


def create_layer_and_features(feature_count):
    random = np.random.default_rng(0)
    weight = random.standard_normal((feature_count, 64), np.float32)
    bias = random.standard_normal(64, np.float32)
    # Features that are increasingly aligned with the weights give different qualities.
    aligned = np.linspace(0, 0.2, 21)[:, None] * (random.normal(size=64) @ weight.T)
    return LinearLayer(weight, bias), (random.normal(size=(21, feature_count)) + aligned).astype(np.float32)


@pytest.mark.parametrize("method", ["sampled", "expected"])
@pytest.mark.parametrize("feature_count", [512, 9000])
def test_quality_is_independent_of_batch_and_array_library(feature_count, method):
    layer, hidden = create_layer_and_features(feature_count)
    head = serfiq.SerFiqHead(layer, 0.4, method, 0)
    expected = head(hidden)[1]
    np.testing.assert_allclose(np.concatenate([head(rows)[1] for rows in np.split(hidden, 7)]), expected, atol=1e-6)
    for precision, tolerance in (("float32", 1e-5), ("float16", 1e-3)):
        torch_head = serfiq.SerFiqHead(layer, 0.4, method, 0, torch.from_numpy, precision)
        np.testing.assert_allclose(torch_head(torch.from_numpy(hidden))[1], expected, atol=tolerance)


@pytest.mark.parametrize("rate", [0.2, 0.4, 0.6])
def test_closed_form_equals_the_mean_of_many_passes(rate):
    layer, hidden = create_layer_and_features(512)
    sampled = np.mean([serfiq.SerFiqHead(layer, rate, "sampled", seed)(hidden)[1] for seed in range(30)], axis=0)
    assert np.ptp(sampled) > 0.1
    np.testing.assert_allclose(serfiq.SerFiqHead(layer, rate, "expected", 0)(hidden)[1], sampled, atol=0.004)
