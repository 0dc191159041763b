"""QualityScorer on one core: its start-up with an empty cache, and its time for one photo.

Each time is given as wall time and as CPU time. Only the second is meaningful while other programs use that core.
"""

import argparse
import io
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from PIL import Image

import faceworth

START_COUNT = 5
START_SCRIPT = """
import os, sys, faceworth
faceworth.QualityScorer(sys.argv[1], sys.argv[2]).score_image(open(sys.argv[3], "rb").read())
os._exit(0)
"""
PHOTO_COUNT = 200
LARGE_PHOTO_COUNT = 10
LARGE_SIZE = (4000, 3000)


def get_cpu_seconds() -> float:
    """Return the CPU time of this process and of its finished child processes."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def print_times(name: str, actions: Sequence[Callable[[], object]]) -> None:
    """Run each action once, and print the median and the 90th percentile of their times."""
    wall_seconds = []
    cpu_seconds = []
    for action in actions:
        wall_start = time.perf_counter()
        cpu_start = get_cpu_seconds()
        action()
        cpu_seconds.append(get_cpu_seconds() - cpu_start)
        wall_seconds.append(time.perf_counter() - wall_start)
    print(f"{name}: wall {format_times(wall_seconds)}, CPU {format_times(cpu_seconds)}", flush=True)


def format_times(seconds: Sequence[float]) -> str:
    """Return the median and the 90th percentile in milliseconds."""
    upper_decile = statistics.quantiles(seconds, n=10, method="inclusive")[-1]
    return f"{1000 * statistics.median(seconds):.1f} ms (90%: {1000 * upper_decile:.1f})"


def start_scorer_process(model: Path, detector: Path, photo: Path) -> None:
    """Score one photo in a new Python process with an empty cache."""
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = os.environ | {"FACEWORTH_CACHE": cache_directory}
        subprocess.run([sys.executable, "-c", START_SCRIPT, model, detector, photo], env=environment, check=True)


def encode_jpeg(image: Image.Image) -> bytes:
    """Return `image` as a JPEG file."""
    file = io.BytesIO()
    image.save(file, "JPEG", quality=90)
    return file.getvalue()


def main() -> None:
    """Print the times."""
    data_directory = Path(os.environ.get("FACEWORTH_TEST_DATA", "../shared"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a model from `faceworth train`")
    parser.add_argument("--detector", type=Path, default=data_directory / "models/det_500m.onnx")
    parser.add_argument("--photos", type=Path, default=data_directory / "data/lfw", help="a directory of JPEG files")
    arguments = parser.parse_args()
    paths = sorted(arguments.photos.rglob("*.jpg"))[:PHOTO_COUNT]
    if len(paths) < LARGE_PHOTO_COUNT:
        parser.error(f"{arguments.photos} has fewer than {LARGE_PHOTO_COUNT} .jpg files")
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # Before the libraries create their threads

    start_scorer = partial(start_scorer_process, arguments.model, arguments.detector, paths[0])
    print_times("A new process, up to its first score", [start_scorer] * START_COUNT)

    scorer = faceworth.QualityScorer(arguments.model, arguments.detector)
    images = [Image.open(path).convert("RGB") for path in paths]
    large_files = [encode_jpeg(image.resize(LARGE_SIZE)) for image in images[:LARGE_PHOTO_COUNT]]
    cases = {
        f"JPEG bytes, {images[0].width} x {images[0].height}": [path.read_bytes() for path in paths],
        "The same as PIL images": images,
        "JPEG bytes, 4000 x 3000": large_files,
        "JPEG bytes, 4000 x 3000, no face": [encode_jpeg(Image.new("RGB", LARGE_SIZE, "grey"))] * START_COUNT,
    }
    for name, inputs in cases.items():
        print_times(name, [partial(scorer.score_image, image) for image in inputs])


if __name__ == "__main__":
    main()
