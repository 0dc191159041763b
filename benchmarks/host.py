"""The costs that need no GPU to measure: the host's share of a GPU run, a small job, and the memory of huge images."""

import shutil
from functools import partial
from pathlib import Path

from benchmarks.images import measure_faceworth
from benchmarks.measure import FACEWORTH, run_cases, run_process
from benchmarks.workload import SMALL_MODELS, write_images, write_resized_image


def measure_host_share(directory: Path, interfaces: tuple[str, ...]) -> None:
    images = write_images(directory / "images", 60_000)
    options = *SMALL_MODELS.format_options(), "--no-report", "--min-separation=-100"
    for interface in interfaces:
        measure_faceworth(f"stubbed GPU through {interface}", images, *options, interface=interface, stub=True)


def measure_small_job(directory: Path) -> None:
    images = write_images(directory / "images", 100)
    command = *FACEWORTH, "label", images, "--out", directory / "out", *SMALL_MODELS.format_options()
    for _ in range(5):
        shutil.rmtree(directory / "out", ignore_errors=True)
        print(f"100 images: {run_process(*command)}", flush=True)
    print(f"Rerun with nothing to do: {run_process(*command)}", flush=True)


def measure_huge_images(directory: Path) -> None:
    images = write_images(directory / "images", 24, partial(write_resized_image, (12_000, 9_000)), ".tif")
    command = *FACEWORTH, "label", images, "--out", directory / "out", *SMALL_MODELS.format_options()
    print(f"24 uncompressed TIFFs of 108 megapixels: {run_process(*command, '--references=*_0001.tif')}")


CASES = {
    "share": lambda directory: measure_host_share(directory, ("cli", "pipeline")),
    "flink": lambda directory: measure_host_share(directory, ("flink",)),
    "small": measure_small_job,
    "huge": measure_huge_images,
}

if __name__ == "__main__":
    run_cases(CASES, __doc__)
