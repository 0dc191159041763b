"""Every command as a whole process, in the order of a user's work, on a small and a large directory of real photos."""

import random
from functools import partial
from pathlib import Path

import pyarrow.csv

import faceworth
from benchmarks.measure import FACEWORTH, run_cases, run_process
from benchmarks.workload import SMALL_MODELS, write_images
from faceworth.storage.labels import has_flag

MISFILED_FRACTION = 0.02


def misfile_photos(directory: Path) -> None:
    """Move some photos to the directories of random subjects."""
    generator = random.Random(0)
    subject_directories = sorted(directory.iterdir())
    paths = sorted(directory.glob("*/*"))
    for index, path in enumerate(generator.sample(paths, round(MISFILED_FRACTION * len(paths)))):
        path.rename(generator.choice(subject_directories) / f"misfiled-{index}.jpg")


def write_corrections(run_directory: Path, path: Path) -> None:
    """Write a table that drops every photo with the flag wrong_subject."""
    labels = faceworth.read_labels(run_directory)
    suspects = labels.filter(has_flag(labels, "wrong_subject")).select(["sample_id"])
    pyarrow.csv.write_csv(suspects.append_column("action", [["drop"] * len(suspects)]), path)


def measure_commands(directory: Path, image_count: int) -> None:
    photos = write_images(directory / "photos", image_count)
    misfile_photos(photos)
    run = directory / "out"
    corrections = directory / "corrections.csv"
    scored = directory / "scored"
    model = directory / "quality.onnx"
    models = f"--detector={SMALL_MODELS.detector}", f"--comparator=arcface={SMALL_MODELS.arcface}"
    label = "label", photos, "--out", run, *models
    commands = {
        "label --dry-run": (*label, "--dry-run"),
        "label": label,
        "label, with nothing to do": label,
        "label, with another --fusion": (*label, "--fusion=min"),
        "review": ("review", run, "--out", directory / "review.html"),
        "label --corrections": (*label, "--corrections", corrections),
        "label, adding --augment 2": (*label, "--augment=2"),
        "references": ("references", photos, "--out", directory / "references.csv", *models),
        "report": ("report", run),
        "evaluate": ("evaluate", run),
        **{
            f"export --format {name}": ("export", run, "--format", name, "--out", directory / name)
            for name in ("csv", "webdataset", "sdd-fiqa", "imagefolder")
        },
        "train-on-top": ("train-on-top", run, "--comparator=arcface", "--out", directory / "on-top.npz"),
        "train": ("train", run, "--out", model),
        "evaluate --model": ("evaluate", run, f"--model=mine={model}"),
        "score --model": ("score", photos, "--out", scored, *models, f"--model=mine={model}"),
        "evaluate --quality": ("evaluate", run, f"--quality=scored={scored}"),
    }
    for title, arguments in commands.items():
        if corrections in arguments:
            write_corrections(run, corrections)
        print(f"{image_count:,} images, {title}: {run_process(*FACEWORTH, *arguments)}", flush=True)


CASES = {"small": partial(measure_commands, image_count=200), "large": partial(measure_commands, image_count=6000)}

if __name__ == "__main__":
    run_cases(CASES, __doc__)
