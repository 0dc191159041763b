"""faceworth against the peer script, as whole processes, on real JPEGs with models of the default size."""

import argparse
import json
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

import faceworth
from benchmarks.measure import ProcessResult, run_process
from benchmarks.traced import INTERFACES
from benchmarks.workload import SMALL_MODELS, write_default_size_models, write_images
from faceworth.inference.hardware import list_gpus


def report_rate(title: str, process: ProcessResult) -> float:
    """Print the process's figures, and return its steady rate: images a second after the first quarter."""
    trace = json.loads(process.output.splitlines()[-1])
    times, counts = np.array(sorted(trace["completions"])).T
    first, image_count = np.searchsorted(counts.cumsum(), counts.sum() / 4), counts.sum()
    rate = counts[first + 1 :].sum() / (times[-1] - times[first])
    start_up, tail = (
        times[-1] - process.start_time - image_count / rate,
        process.start_time + process.seconds - times[-1],
    )
    print(
        f"{title}: steady {rate:,.1f} images/s; whole process {image_count / process.seconds:,.1f} images/s "
        f"({process}); start-up {start_up:.1f} s; after embedding {tail:.1f} s",
        flush=True,
    )
    if samples := trace.get("cpu_samples"):
        seconds, sampled_count, cpu_seconds = np.subtract(samples[-1], samples[0])
        print(f"  {1000 * cpu_seconds / sampled_count:.2f} CPU ms an image, {cpu_seconds / seconds:.2f} cores busy")
    return rate


def measure_faceworth(title: str, images: Path, *options: object, interface: str = "cli", stub: bool = False) -> float:
    output_directory = images.with_name("out")
    command = sys.executable, "-m", "benchmarks.traced", *["--stub-gpu"] * stub, interface
    rate = report_rate(title, run_process(*command, images, "--out", output_directory, *options))
    run = faceworth.read_run(output_directory)
    models = {"detector": run.detector, **run.comparators}
    print("  " + ", ".join(f"{name}: {model['backend']} {model['precision']}" for name, model in models.items()))
    shutil.rmtree(output_directory)
    return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if there is a GPU")
    parser.add_argument("--detector", choices=("default-size", "small"), default="default-size")
    parser.add_argument("--images", type=int, help="default: 1,600 on a CPU and 120,000 on a GPU")
    parser.add_argument("--rounds", type=int, default=3, help="of both sides in turns (default: 3)")
    parser.add_argument("--interfaces", nargs="*", choices=INTERFACES, default=[], help="also measure these, once")
    parser.add_argument("--all", action="store_true", help="also float32, --serfiq expected and 12-megapixel photos")
    arguments = parser.parse_args()
    device = arguments.device or ("cuda" if list_gpus() else "cpu")
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        models = write_default_size_models(directory)
        models = replace(models, detector=SMALL_MODELS.detector) if arguments.detector == "small" else models
        images = write_images(directory / "images", arguments.images or (1600 if device == "cpu" else 120_000))
        options = [*models.format_options(), "--device", device]
        peer = [sys.executable, "-m", "benchmarks.peer", images, *vars(models).values(), device, directory / "peer"]
        ratios = []
        for _ in range(arguments.rounds):  # In turns, because a shared machine's speed drifts
            rate = measure_faceworth("faceworth", images, *options)
            ratios.append(rate / report_rate("peer", run_process(*peer)))
        if ratios:
            print(f"Times the peer: median {np.median(ratios):.2f} of", *(f"{ratio:.2f}" for ratio in ratios))
        if ratios and device == "cuda":
            report_rate("peer with autocast", run_process(*peer, "--autocast"))
        for interface in arguments.interfaces:
            measure_faceworth(f"faceworth through {interface}", images, *options, interface=interface)
        if arguments.all:
            measure_faceworth("--precision float32", images, *options, "--precision", "float32")
            measure_faceworth("--serfiq expected", images, *options, "--serfiq", "expected")
            photos = write_images(directory / "photos", 1000, (4000, 3000))
            measure_faceworth("12-megapixel photos", photos, *options)


if __name__ == "__main__":
    main()
