"""Every command as a whole process, in the order of a user's work, on a small and a large directory of real photos."""

from functools import partial
from pathlib import Path

from benchmarks.measure import FACEWORTH, run_cases, run_process
from benchmarks.workload import SMALL_MODELS, write_images


def measure_commands(directory: Path, image_count: int) -> None:
    photos = write_images(directory / "photos", image_count)
    run = directory / "out"
    scored = directory / "scored"
    model = directory / "quality.onnx"
    models = f"--detector={SMALL_MODELS.detector}", f"--comparator=arcface={SMALL_MODELS.arcface}"
    label = "label", photos, "--out", run, *models
    commands = {
        "label --dry-run": (*label, "--dry-run"),
        "label": label,
        "label, with nothing to do": label,
        "label, with another --fusion": (*label, "--fusion=min"),
        "label, adding --augment 2": (*label, "--augment=2"),
        "references": ("references", photos, "--out", directory / "references.csv", *models),
        "report": ("report", run),
        "evaluate": ("evaluate", run),
        **{
            f"export --format {name}": ("export", run, "--format", name, "--out", directory / name)
            for name in ("csv", "webdataset", "sdd-fiqa")
        },
        "train-on-top": ("train-on-top", run, "--comparator=arcface", "--out", directory / "on-top.npz"),
        "train": ("train", run, "--out", model),
        "evaluate --model": ("evaluate", run, f"--model=mine={model}"),
        "score --model": ("score", photos, "--out", scored, *models, f"--model=mine={model}"),
        "evaluate --quality": ("evaluate", run, f"--quality=scored={scored}"),
    }
    for title, arguments in commands.items():
        print(f"{image_count:,} images, {title}: {run_process(*FACEWORTH, *arguments)}", flush=True)


CASES = {"small": partial(measure_commands, image_count=200), "large": partial(measure_commands, image_count=6000)}

if __name__ == "__main__":
    run_cases(CASES, __doc__)
