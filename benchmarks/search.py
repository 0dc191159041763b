"""The first pass of the search among subjects against the exhaustive search: its time, and what it finds."""

import time

import numpy as np
import pyarrow as pa

from faceworth.scoring.embeddings import l2_normalize
from faceworth.scoring.identity import IdentityModel
from faceworth.scoring.image_rows import ImageRows
from faceworth.scoring.matching import SubjectSearch, Targets, compute_centroids
from faceworth.scoring.sketches import find_candidates

DIMENSIONS = {"a": 512, "b": 512}
IMAGES_PER_SUBJECT = 4


def draw_images(
    random: np.random.Generator, centres: np.ndarray, subject_keys: np.ndarray, noise: np.ndarray
) -> ImageRows:
    """Return an image near each of `centres`. As in real embeddings, some directions vary far more than others."""
    values = centres + noise[:, None].astype(np.float32) * random.standard_normal(centres.shape, np.float32)
    spectrum = np.exp(-np.arange(512, dtype=np.float32) / 200)
    embeddings = np.hstack([l2_normalize(part * spectrum) for part in np.split(values, 2, axis=1)])
    unknown = np.full(len(centres), np.nan)
    columns = {
        "subject_key": subject_keys,
        "has_subject": np.ones(len(centres), bool),
        "yaw": unknown,
        "sharpness": unknown,
    }
    return ImageRows(pa.table(columns), embeddings)


def compare_searches(target_count: int, query_count: int, subject_count: int) -> dict[str, float]:
    """Search `target_count` of `subject_count` subjects for images of every quality, down to unrecognisable ones."""
    random = np.random.default_rng(0)
    centres = random.standard_normal((target_count, 1024), np.float32)
    keys = np.arange(target_count).repeat(IMAGES_PER_SUBJECT)
    images = draw_images(random, centres[keys], keys, random.uniform(0.5, 1.2, len(keys)))
    model = IdentityModel.fit(images.take(np.arange(2000)), DIMENSIONS)
    centroids = compute_centroids(images, np.ones(len(images), bool), model)
    people = random.integers(target_count, size=query_count)
    outliers = draw_images(random, centres[people], np.full(query_count, -1), random.uniform(0.5, 3, query_count))
    search = SubjectSearch(model, subject_count, find_candidates)

    start_time = time.process_time()
    found = search.find_resemblances(
        search.create_queries([outliers]), Targets(centroids.table, centroids.embeddings.__getitem__)
    )
    seconds = time.process_time() - start_time

    start_time = time.process_time()
    scores = (outliers.embeddings * model.similarity.weights) @ centroids.embeddings.T
    nearest = scores.argmax(axis=1)
    exhaustive_seconds = time.process_time() - start_time
    chance = (
        model.similarity.compute_chance_similarity(0.02, subject_count) * centroids.get_values("noise_scale")[nearest]
    )
    is_match = scores.max(axis=1) - model.similarity.offset > np.maximum(chance, 0.5)
    expected = set(zip(np.flatnonzero(is_match), nearest[is_match], strict=True))
    recall = len(expected.intersection(zip(found.query_indices, found.target_indices, strict=True))) / len(expected)
    return {"matches": len(expected), "recall": recall, "speedup": exhaustive_seconds / seconds}


if __name__ == "__main__":
    for count in (20_000, 150_000, 2_000_000):
        print(f"20,000 of {count:,} subjects:", compare_searches(20_000, 8192, count), flush=True)
