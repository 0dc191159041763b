"""Each hand-made optimisation against its absence, in turns on one host, and the cost of each stage."""

import argparse
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.measure import measure_min_seconds
from benchmarks.workload import Models, write_default_size_models, write_images
from faceworth.inference.batches import ImageBatch
from faceworth.inference.hardware import get_cpu_count, list_gpus
from faceworth.inference.loader import ImageLoader
from faceworth.inference.search import CANVAS_SIDE, ImageTask
from faceworth.models import serfiq
from faceworth.models.file_hash import compute_sha256
from faceworth.readers.images import read_images
from faceworth.schemas.job import InferenceConfig, ModelSet, ModelSpec


def create_specs(models: Models) -> list[ModelSpec]:
    kinds = {"detector": ("scrfd", 0.0), "arcface": ("onnx", 0.4), "facenet": ("facenet", 0.6)}
    return [
        ModelSpec(name, kinds[name][0], str(path), compute_sha256(path), kinds[name][1])
        for name, path in vars(models).items()
    ]


def compare_variants(title: str, variants: dict[str, Callable[[], object]], scale: float, unit: str) -> None:
    seconds = np.min([[measure_min_seconds(run, 2) for run in variants.values()] for _ in range(3)], axis=0)
    print(
        f"{title}, {unit}:",
        ", ".join(f"{n} {s * scale:.1f}" for n, s in zip(variants, seconds, strict=True)),
        flush=True,
    )


def measure_cpu(specs: list[ModelSpec], directory: Path) -> None:
    from threadpoolctl import threadpool_limits

    from faceworth.inference.backends.openvino_runtime import has_bfloat16
    from faceworth.inference.cpu_loading import load_cpu_detector, load_cpu_network

    image_count = 16 * get_cpu_count()
    unit = "milliseconds of one core for an image"
    precisions = ["float32", "int8", "bfloat16"] if has_bfloat16() else ["float32", "int8"]
    for spec in specs:
        networks = {}
        if spec is specs[0]:
            networks["OpenVINO"] = load_cpu_network(spec, "float32", CANVAS_SIDE)
            networks["ncnn"] = load_cpu_detector(spec, CANVAS_SIDE)
        for precision in precisions if spec is not specs[0] else ():
            with (
                mock.patch.dict(os.environ, FACEWORTH_CACHE=str(directory / "plain")),
                mock.patch("faceworth.inference.backends.openvino_network.apply_winograd"),
            ):
                networks[f"plain {precision}"] = load_cpu_network(spec, precision)
            networks[f"Winograd {precision}"] = load_cpu_network(spec, precision)
        network = next(iter(networks.values()))
        images = np.random.default_rng(0).integers(0, 256, (image_count, network.side, network.side, 3), np.uint8)
        variants = {name: partial(variant.run, images) for name, variant in networks.items()}
        compare_variants(spec.name, variants, 1000 * get_cpu_count() / image_count, unit)
        layer = network.last_layer
        if layer:
            hidden = np.random.default_rng(0).standard_normal((64, len(layer.weight)), np.float32)
            with mock.patch.object(serfiq, "_MIN_GROUPED_FEATURES", 1 << 30):
                heads = {"plain": serfiq.SerFiqHead(layer, spec.dropout, "sampled", 0)}
            heads["grouped"] = serfiq.SerFiqHead(layer, spec.dropout, "sampled", 0)
            with threadpool_limits(1):
                variants = {name: partial(head, hidden) for name, head in heads.items()}
                compare_variants(f"SER-FIQ of {spec.name}", variants, 1000 / len(hidden), unit)


def measure_gpu(specs: list[ModelSpec], directory: Path) -> None:
    import torch

    from faceworth.inference.gpu.loading import BATCH_SIZE, GpuLoader, GpuMode

    tasks = [ImageTask(str(path)) for path in write_images(directory / "images", BATCH_SIZE).rglob("*.jpg")]
    pixels = torch.empty(BATCH_SIZE << 18, dtype=torch.uint8, pin_memory=True).numpy()
    loaded = ImageLoader(read_images, has_detector=True).load_images(tasks, pixels, 1 << 26)
    batch = ImageBatch(pixels[: loaded.byte_count], loaded.requests, CANVAS_SIDE, frozenset({"arcface", "facenet"}))
    loader = GpuLoader(InferenceConfig("cuda", "float16"), ModelSet(specs[0], specs[1:]))
    modes = {"Triton and graphs": (True, True), "only graphs": (False, True), "only Triton": (True, False)}
    devices = {
        name: loader.load_device("cuda:0", GpuMode("float16", *mode), BATCH_SIZE) for name, mode in modes.items()
    }
    variants = {name: partial(device.embed_batches, [batch]) for name, device in devices.items()}
    compare_variants("A batch with its upload", variants, 1e6 / BATCH_SIZE, "microseconds for an image")
    for name in ("Triton and graphs", "only graphs"):
        stages = {
            stage: lambda replay=replay: (replay(), torch.cuda.synchronize())
            for stage, replay in devices[name].graphs.items()
        }
        compare_variants(f"Stages with {name}", stages, 1e6 / BATCH_SIZE, "microseconds for an image")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        variants["Triton and graphs"]()
    for event in sorted(profile.key_averages(), key=lambda event: -event.device_time_total)[:25]:
        print(f"  {event.device_time_total / BATCH_SIZE:5.1f} us in {event.count:3} calls of {event.key[:110]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if there is a GPU")
    measure = (
        measure_gpu if (parser.parse_args().device or ("cuda" if list_gpus() else "cpu")) == "cuda" else measure_cpu
    )
    with tempfile.TemporaryDirectory() as directory_name:
        measure(create_specs(write_default_size_models(Path(directory_name))), Path(directory_name))
