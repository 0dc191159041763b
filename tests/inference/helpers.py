"""Shared by the tests of inference."""

from contextlib import ExitStack

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.synthetic import write_network
from faceworth.inference.decode_buffers import DecodeBuffer
from faceworth.inference.embedder import load_embedder
from faceworth.inference.engine import EmbeddingEngine
from faceworth.inference.loader import ImageLoader
from faceworth.models.file_hash import compute_sha256
from faceworth.models.handlers import load_graph
from faceworth.models.onnxruntime_network import load_onnxruntime_network
from faceworth.readers.images import read_images
from faceworth.schemas.job import InferenceConfig, ModelSet, ModelSpec

TORCH_DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)]
FLOAT32 = InferenceConfig("cpu", "float32")


class HostTensorDetector(TorchDispatchMode):
    """A meta tensor has no values, so reading one raises. Any tensor on another device would be an upload."""

    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        tensors = [value for value in torch.utils._pytree.tree_leaves((args, result)) if torch.is_tensor(value)]
        assert all(tensor.is_meta for tensor in tensors) and "lift_fresh" not in str(operator), operator
        self.operators.append(operator)
        return result


def create_spec(path, kind=None, dropout=0.4, name="x"):
    kind = kind or ("facenet" if str(path).endswith(".pt") else "onnx")
    return ModelSpec(name, kind, str(path), compute_sha256(path), dropout)


def write_scaled_network(path, factor):
    """Return the tiny comparator with its activations multiplied by `factor`."""
    model = onnx.load(write_network(path))
    kernel = model.graph.initializer[0]
    kernel.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(kernel) * np.float32(factor), kernel.name))
    onnx.save(model, path)
    return create_spec(path)


def write_root_model(path):
    """Write a model of 16 x 16 crops that returns the mean square root of its input, which is NaN below 0."""
    nodes = [
        helper.make_node("Sqrt", ["crops"], ["roots"]),
        helper.make_node("ReduceMean", ["roots"], ["means"], axes=[1, 2, 3]),
        helper.make_node("Reshape", ["means", "shape"], ["quality"]),
    ]
    graph = helper.make_graph(
        nodes,
        "roots",
        [helper.make_tensor_value_info("crops", TensorProto.FLOAT, ["batch", 3, 16, 16])],
        [helper.make_tensor_value_info("quality", TensorProto.FLOAT, ["batch"])],
        [numpy_helper.from_array(np.int64([-1]), "shape")],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)], ir_version=6), path)
    return path


def load_known_crops(data_directory, side):
    paths = sorted((data_directory / "data/facenet_known_answer").glob("*.png"))
    return np.stack([Image.open(path).convert("RGB").resize((side, side)) for path in paths])


def embed_with_onnxruntime(tasks, detector, comparators, quality_models=()):
    """Return the results of NumPy, OpenCV and onnxruntime in float32."""
    models = ModelSet(detector, comparators, quality_models)
    embedder = load_embedder(FLOAT32, models, lambda spec, side: load_onnxruntime_network(load_graph(spec), side))
    with ExitStack() as resources:
        loader = ImageLoader(read_images, models.has_detector)
        engine = EmbeddingEngine(lambda: [embedder], embedder.embed_batch, loader, [DecodeBuffer()], resources)
        return engine.embed_images(tasks, embedder.model_names)
