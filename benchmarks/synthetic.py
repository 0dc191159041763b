"""Synthetic faces and a tiny comparator: each subject is a random pattern, and each image a noisy copy of it."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

SIDE = 16


def write_crops(directory: Path, subject_count: int, images_per_subject: int) -> Path:
    """Write <subject>/<index>.png. Image 0 has the least noise."""
    for subject in range(subject_count):
        random = np.random.default_rng(subject)
        pattern = random.normal(128, 40, (SIDE, SIDE))
        (directory / f"{subject:03d}").mkdir(parents=True, exist_ok=True)
        for index in range(images_per_subject):
            pixels = pattern + random.normal(0, 5 + 10 * (index % 5), pattern.shape)
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(directory / f"{subject:03d}/{index}.png")
    return directory


def write_network(path: Path, seed: int = 0, dimension: int = 64) -> Path:
    """Write a random projection as an ONNX comparator."""
    random = np.random.default_rng(seed)
    weights = {"kernel": random.normal(size=(4, 3, 1, 1)), "weight": random.normal(size=(4 * SIDE**2, dimension))}
    nodes = [
        helper.make_node("Conv", ["image", "kernel"], ["features"], kernel_shape=[1, 1]),
        helper.make_node("Flatten", ["features"], ["hidden"]),
        helper.make_node("MatMul", ["hidden", "weight"], ["embedding"]),
    ]
    graph = helper.make_graph(
        nodes,
        "tiny",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, SIDE, SIDE])],
        [helper.make_tensor_value_info("embedding", TensorProto.FLOAT, [1, dimension])],
        [numpy_helper.from_array(values.astype(np.float32), name) for name, values in weights.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)], ir_version=6), path)
    return path
