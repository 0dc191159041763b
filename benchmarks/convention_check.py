"""The error rates of the convention check, on seeded random samples of real faces.

Each crop is embedded once for each input that a trial needs, and the trials resample those embeddings. The photos'
conditions are applied to the aligned crops. A network with another convention is the MobileFaceNet behind the
conversion from that convention to its own.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.workload import DATA_DIRECTORY, SMALL_MODELS
from faceworth.inference import convention_check
from faceworth.models.file_hash import compute_sha256
from faceworth.models.network import Network
from faceworth.planning.convention_checks import MAX_IMAGES, MAX_SUBJECTS, crop_mated_faces
from faceworth.schemas.job import ModelSpec
from faceworth.schemas.preprocessing import IMAGENET, UNIT_RANGE, Preprocessing

SEED = 0
POOL_SUBJECTS = 40
POOL_IMAGES_PER_SUBJECT = 4
SUBJECT_COUNTS = (4, 10, MAX_SUBJECTS)
IMAGES_PER_SUBJECT = MAX_IMAGES // MAX_SUBJECTS
LUMA_WEIGHTS = (0.299, 0.587, 0.114)
CONDITIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "original": lambda crops: crops,
    "dark": lambda crops: 0.25 * crops,
    "underexposed": lambda crops: 255 * (crops / 255) ** 2.5,
    "flat": lambda crops: 128 + 0.4 * (crops - 128),
    "grey": lambda crops: np.repeat((crops @ LUMA_WEIGHTS)[..., None], 3, axis=-1),
}
ASSUMED = Preprocessing()
NETWORK_CONVENTIONS = {"right": ASSUMED, "bgr": Preprocessing("bgr"), "0 to 1": UNIT_RANGE, "ImageNet": IMAGENET}


@dataclass(frozen=True)
class Pool:
    """The crops of one data set in one condition, from which the trials draw."""

    subjects: np.ndarray
    embed: Callable[[Preprocessing, Preprocessing], np.ndarray]  # Of the network's and the tried convention


def list_subject_files() -> dict[str, list[list[Path]]]:
    """Return the files of each subject of each data set."""
    lfw = DATA_DIRECTORY / "data/lfw"
    london = DATA_DIRECTORY / "data/london"
    london_ids = sorted(path.name[:3] for path in london.glob("neutral_front/*.jpg"))
    return {
        "LFW": [sorted(directory.iterdir()) for directory in sorted(lfw.glob("*/"))],
        "London": [sorted(london.glob(f"*/{subject_id}_*.jpg")) for subject_id in london_ids],
    }


def crop_pool(subject_files: list[list[Path]], random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the aligned crops and the subjects of randomly drawn files."""
    eligible_files = [paths for paths in subject_files if len(paths) >= POOL_IMAGES_PER_SUBJECT]
    rows = [
        {"uri": str(path), "subject_key": subject, "box": None, "landmarks": None, "may_be_aligned": False}
        for subject in random.choice(len(eligible_files), POOL_SUBJECTS, replace=False)
        for path in random.choice(eligible_files[subject], POOL_IMAGES_PER_SUBJECT, replace=False)
    ]
    detector = ModelSpec("detector", "scrfd", str(SMALL_MODELS.detector), compute_sha256(SMALL_MODELS.detector))
    return crop_mated_faces(detector, rows)


def create_pool(network: Network, crops: np.ndarray, subjects: np.ndarray) -> Pool:
    normalized_crops = convention_check.normalize_exposure(crops)
    embeddings_by_input: dict[bytes, np.ndarray] = {}

    @cache
    def embed(network_convention: Preprocessing, tried_convention: Preprocessing) -> np.ndarray:
        inputs = convention_check.preprocess_crops(normalized_crops, tried_convention)
        pixels = inputs * network_convention.std + network_convention.mean
        if network_convention.channels == "bgr":
            pixels = pixels[..., ::-1]
        key = pixels[0].astype(np.float16).tobytes()  # Several pairs of conventions give the same pixels.
        if key not in embeddings_by_input:
            (embeddings_by_input[key],) = network.run(convention_check.preprocess_crops(pixels, ASSUMED))
        return embeddings_by_input[key]

    return Pool(subjects, embed)


def run_trial(pool: Pool, network_convention: Preprocessing, subject_count: int, random: np.random.Generator) -> bool:
    """Return whether the check stops a run on a random sample of `pool`."""
    chosen_subjects = random.choice(np.unique(pool.subjects), subject_count, replace=False)
    groups = [random.permutation(np.flatnonzero(pool.subjects == subject)) for subject in chosen_subjects]
    groups = [group[:IMAGES_PER_SUBJECT] for group in groups]
    pool_indices = np.concatenate(groups)
    subjects = np.repeat(np.arange(subject_count), list(map(len, groups)))

    def load_sample(indices: np.ndarray) -> convention_check.EmbeddedSample:
        def embed(convention: Preprocessing) -> np.ndarray:
            return pool.embed(network_convention, convention)[pool_indices[indices]]

        return convention_check.EmbeddedSample(subjects[indices], embed)

    return convention_check.find_better_convention(ASSUMED, subjects, load_sample) is not None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=500, help="for each cell of the table")
    trial_count = parser.parse_args().trials
    network = convention_check.load_unscaled_network(ModelSpec("arcface", "onnx", str(SMALL_MODELS.arcface)))
    random = np.random.default_rng(SEED)
    print(f"Percent of runs stopped, with {' / '.join(map(str, SUBJECT_COUNTS))} subjects, by the network's convention")
    print(f"| Photos | {' | '.join(NETWORK_CONVENTIONS)} |")
    for dataset, subject_files in list_subject_files().items():
        crops, subjects = crop_pool(subject_files, random)
        for condition, change_crops in CONDITIONS.items():
            changed_crops = change_crops(crops.astype(np.float32)).round().astype(np.uint8)
            pool = create_pool(network, changed_crops, subjects)
            cells = []
            # The wrong conventions take three times as many embeddings, so only the originals have them.
            for convention in NETWORK_CONVENTIONS.values() if condition == "original" else [ASSUMED]:
                rates = [
                    np.mean([run_trial(pool, convention, subject_count, random) for _ in range(trial_count)])
                    for subject_count in SUBJECT_COUNTS
                ]
                cells.append(" / ".join(f"{100 * rate:.1f}" for rate in rates))
            print(f"| {dataset}, {condition} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
