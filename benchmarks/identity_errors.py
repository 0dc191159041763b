"""How many planted identity errors stay out of training, and how many clean photos are lost, on real faces."""

import argparse
import io
import random
import tempfile
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image, ImageFilter

import faceworth
from benchmarks.workload import DATA_DIRECTORY, SMALL_MODELS
from faceworth.schemas.columns import UNTRAINABLE_FLAGS
from faceworth.storage.run_reader import RunReader

# In relation to the clean photos, at a scale of 1
ABSENT_FRACTION = 0.08
MISFILED_FRACTION = 0.025
SECOND_PERSON_COUNT = 6
DEGRADED_FRACTION = 0.04


@dataclass(frozen=True)
class Photo:
    sample_id: str
    uri: str
    subject: str
    is_error: bool = False


@dataclass(frozen=True)
class Rates:
    caught: float  # Of the errors: neither trained on nor a reference
    lost: float  # Of the clean photos: flagged as unfit for training

    def __str__(self) -> str:
        return f"{self.caught:.1%} caught, {self.lost:.1%} lost"


def compress_image(image: Image.Image) -> Image.Image:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=4)
    return Image.open(file)


DEGRADATIONS = [
    lambda image: image.filter(ImageFilter.GaussianBlur(image.width / 60)),
    lambda image: image.reduce(8).resize(image.size),
    lambda image: image.point(lambda value: value // 10),
    compress_image,
]


def plant_errors(photos: list[Photo], seed: int, scale: float = 1) -> list[Photo]:
    """Remove some people, and file their photos, and some of the others', under subjects with at least three."""
    generator = random.Random(seed)
    by_subject = defaultdict(list)
    for photo in photos:
        by_subject[photo.subject].append(photo)
    groups = generator.sample(list(by_subject.values()), len(by_subject))
    groups.sort(key=lambda group: len(group) < 5)
    second_people = [groups.pop(0) for _ in range(SECOND_PERSON_COUNT)]
    errors = [
        replace(photo, subject=host[0].subject)
        for person, host in zip(second_people, groups, strict=False)
        for photo in generator.sample(person, min(len(host) // 2, len(person)))
    ]
    generator.shuffle(groups)
    strays = []
    while len(strays) < scale * ABSENT_FRACTION * sum(map(len, groups)):
        strays += groups.pop()
    large_groups = [group for group in groups if len(group) > 3]
    for group in generator.sample(large_groups, round(scale * MISFILED_FRACTION * sum(map(len, groups)))):
        strays.append(group.pop(generator.randrange(len(group))))
    hosts = [group[0].subject for group in groups if len(group) >= 3]
    errors = [photo for photo in errors if photo.subject in hosts]
    errors += [replace(photo, subject=generator.choice([h for h in hosts if h != photo.subject])) for photo in strays]
    planted = [photo for group in groups for photo in group] + [replace(photo, is_error=True) for photo in errors]
    return sorted(planted, key=lambda photo: photo.sample_id)


def degrade_photos(photos: list[Photo], directory: Path, seed: int) -> list[Photo]:
    """Replace some of the clean photos with heavily degraded ones, which are written to `directory`."""
    photos = list(photos)
    clean_indices = [index for index, photo in enumerate(photos) if not photo.is_error]
    for index in random.Random(seed).sample(clean_indices, round(DEGRADED_FRACTION * len(clean_indices))):
        path = directory / f"degraded-{index}.png"
        DEGRADATIONS[index % len(DEGRADATIONS)](Image.open(photos[index].uri)).save(path)
        photos[index] = replace(photos[index], uri=str(path))
    return photos


def read_photos(run_directory: Path) -> list[Photo]:
    return [
        Photo(**row)
        for row in faceworth.read_labels(run_directory, columns=["sample_id", "uri", "subject"]).to_pylist()
    ]


def label_photos(photos: list[Photo], dataset: str, output_directory: Path, **options) -> Rates:
    """Label with selected references. A run of `dataset` in `output_directory` saves the inference."""
    manifest = output_directory.parent / "photos.parquet"
    columns = {name: [getattr(photo, name) for photo in photos] for name in ("sample_id", "uri", "subject")}
    pq.write_table(pa.table(columns), manifest)
    faceworth.label(
        {dataset: manifest}, output_directory, report=False, allow_removal=True, show_progress=False, **options
    )
    return compute_rates(photos, output_directory)


def label_stored_embeddings(photos: list[Photo], run_directory: Path) -> Rates:
    """Label the run's unit-length embeddings as given ones, with its references."""
    reader = RunReader.open(run_directory, "the benchmark")
    table = faceworth.read_labels(run_directory, columns=["sample_id", "subject", "role"])
    for name in reader.run.comparators:
        embeddings = reader.read_embeddings(name, np.arange(len(table)))
        table = table.append_column(f"embedding_{name}", [[row if row.any() else None for row in embeddings]])
    pq.write_table(table, run_directory.parent / "given.parquet")
    output_directory = run_directory.parent / "given"
    faceworth.label(run_directory.parent / "given.parquet", output_directory, report=False, show_progress=False)
    return compute_rates(photos, output_directory)


def compute_rates(photos: list[Photo], output_directory: Path) -> Rates:
    rows = faceworth.read_labels(output_directory, columns=["role", "label", "flags"]).to_pylist()
    is_flagged = np.array([bool(set(row["flags"]).intersection(UNTRAINABLE_FLAGS)) for row in rows])
    is_reference = np.array([row["role"] == "reference" for row in rows])
    is_trained_on = np.array([row["label"] is not None for row in rows]) & ~is_flagged
    is_error = np.array([photo.is_error for photo in photos])
    return Rates(caught=np.mean(~(is_reference | is_trained_on)[is_error]), lost=np.mean(is_flagged[~is_error]))


def measure_dataset(name: str, output_directory: Path, options: dict, seed: int) -> None:
    """`output_directory` has a run of the clean data set."""
    clean = read_photos(output_directory)
    photos = plant_errors(clean, seed)
    print(f"{name}, default: {label_photos(photos, name, output_directory, **options)}", flush=True)
    print(f"{name}, given embeddings: {label_stored_embeddings(photos, output_directory)}", flush=True)
    arcface = options | {"comparators": {"arcface": options["comparators"]["arcface"]}}
    print(f"{name}, ArcFace alone: {label_photos(photos, name, output_directory, **arcface)}", flush=True)
    degraded = degrade_photos(photos, output_directory.parent, seed)
    print(f"{name}, degraded photos: {label_photos(degraded, name, output_directory, **options)}", flush=True)
    noisier = plant_errors(clean, seed, scale=2.6)
    print(f"{name}, 30% errors: {label_photos(noisier, name, output_directory, **options)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    seed = parser.parse_args().seed
    comparators = {"arcface": SMALL_MODELS.arcface, "facenet": SMALL_MODELS.facenet}
    options = {"detector": SMALL_MODELS.detector, "comparators": comparators}
    for name, subject in (("london", r"/(\d{3})_"), ("lfw", None)):
        with tempfile.TemporaryDirectory() as directory:
            faceworth.label(
                DATA_DIRECTORY / "data" / name, Path(directory, "out"), subject=subject, report=False, **options
            )
            measure_dataset(name, Path(directory, "out"), options, seed)


if __name__ == "__main__":
    main()
