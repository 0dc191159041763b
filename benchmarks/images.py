"""faceworth against the peer script, as whole processes, on real JPEGs with models of the default size."""

import argparse
import json
import shutil
import sys
import tempfile
from dataclasses import astuple, dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

import faceworth
from benchmarks.measure import FACEWORTH, ProcessResult, describe_processor, run_process
from benchmarks.traced import INTERFACES
from benchmarks.workload import (
    SMALL_MODELS,
    Models,
    write_aligned_crop,
    write_default_size_models,
    write_images,
    write_resized_image,
)
from faceworth.inference.config import MIN_IMAGES_FOR_INT8
from faceworth.inference.hardware import list_gpus

WORKLOADS = ("photos", "photos-small-detector", "crops")


@dataclass(frozen=True)
class Rates:
    """Images a second: after the first quarter of the images, and of the whole process."""

    steady: float
    whole_process: float


def report_rates(title: str, process: ProcessResult) -> Rates:
    """Print the process's figures, and return its rates."""
    trace = json.loads(process.output.splitlines()[-1])
    times, counts = np.array(sorted(trace["completions"])).T
    first = np.searchsorted(counts.cumsum(), counts.sum() / 4)
    image_count = counts.sum()
    rate = counts[first + 1 :].sum() / (times[-1] - times[first])
    start_up = times[-1] - process.start_time - image_count / rate
    tail = process.start_time + process.seconds - times[-1]
    print(
        f"{title}: steady {rate:,.1f} images/s; whole process {image_count / process.seconds:,.1f} images/s "
        f"({process}); start-up {start_up:.1f} s; after embedding {tail:.1f} s",
        flush=True,
    )
    samples = trace.get("cpu_samples")
    if samples:
        seconds, sampled_count, cpu_seconds = np.subtract(samples[-1], samples[0])
        print(f"  {1000 * cpu_seconds / sampled_count:.2f} CPU ms an image, {cpu_seconds / seconds:.2f} cores busy")
    return Rates(rate, image_count / process.seconds)


def measure_faceworth(title: str, images: Path, *options: object, interface: str = "cli", stub: bool = False) -> Rates:
    output_directory = images.with_name("out")
    command = sys.executable, "-m", "benchmarks.traced", *["--stub-gpu"] * stub, interface
    rates = report_rates(title, run_process(*command, images, "--out", output_directory, *options))
    run = faceworth.read_run(output_directory)
    models = {"detector": run.detector, **run.comparators}
    print("  " + ", ".join(f"{name}: {model['backend']} {model['precision']}" for name, model in models.items()))
    shutil.rmtree(output_directory)
    return rates


def compare_with_peer(images: Path, models: Models, device: str, round_count: int) -> None:
    """Run both sides in turns, because a shared machine's speed drifts."""
    options = [*models.format_options(), "--device", device]
    peer = [sys.executable, "-m", "benchmarks.peer", images, *vars(models).values(), device, images.with_name("peer")]
    ratios = []
    for _ in range(round_count):
        rates = measure_faceworth("faceworth", images, *options)
        peer_rates = report_rates("peer", run_process(*peer))
        ratios.append(np.divide(astuple(rates), astuple(peer_rates)))
    for title, values in zip(("steady", "whole process"), np.transpose(ratios), strict=True):
        print(f"Times the peer, {title}: median {np.median(values):.2f} of", *(f"{value:.2f}" for value in values))
    if device == "cuda":
        report_rates("peer with autocast", run_process(*peer, "--autocast"))


def measure_workload(workload: str, models: Models, directory: Path, arguments: argparse.Namespace) -> None:
    device = arguments.device or ("cuda" if list_gpus() else "cpu")
    image_count = arguments.images or (1200 if device == "cpu" else 120_000)
    detectors = {"photos": models.detector, "photos-small-detector": SMALL_MODELS.detector, "crops": "none"}
    models = replace(models, detector=detectors[workload])
    write_image = write_aligned_crop if workload == "crops" else shutil.copyfile
    images = write_images(directory / workload, image_count, write_image)
    options = [*models.format_options(), "--device", device]
    print(f"{image_count:,} {workload}, on {device}", flush=True)
    if device == "cpu":  # Checks and compiles the models, so that the rounds find them in the cache
        sample = write_images(directory / f"{workload}-sample", MIN_IMAGES_FOR_INT8, write_image)
        run_process(*FACEWORTH, "label", sample, "--out", directory / "out", *options, "--dry-run")
    if arguments.rounds:
        compare_with_peer(images, models, device, arguments.rounds)
    for interface in arguments.interfaces:
        measure_faceworth(f"faceworth through {interface}", images, *options, interface=interface)
    if arguments.all:
        measure_faceworth("--precision float32", images, *options, "--precision", "float32")
        measure_faceworth("--serfiq expected", images, *options, "--serfiq", "expected")
    if arguments.all and workload == "photos":
        photos = write_images(directory / "large-photos", 1000, partial(write_resized_image, (4000, 3000)))
        measure_faceworth("12-megapixel photos", photos, *options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", choices=WORKLOADS, help="default: photos and crops")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if there is a GPU")
    parser.add_argument("--images", type=int, help="default: 1,200 on a CPU and 120,000 on a GPU")
    parser.add_argument("--rounds", type=int, default=3, help="of both sides in turns (default: 3)")
    parser.add_argument("--interfaces", nargs="*", choices=INTERFACES, default=[], help="also measure these, once")
    parser.add_argument("--all", action="store_true", help="also float32, --serfiq expected and 12-megapixel photos")
    arguments = parser.parse_args()
    print(describe_processor(), flush=True)
    with tempfile.TemporaryDirectory() as directory_name:
        models = write_default_size_models(Path(directory_name))
        for workload in arguments.workloads or ("photos", "crops"):
            measure_workload(workload, models, Path(directory_name), arguments)


if __name__ == "__main__":
    main()
