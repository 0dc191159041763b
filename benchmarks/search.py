"""The first pass of the search among subjects against the exhaustive search: its time, and what it finds."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from faceworth.scoring.embeddings import l2_normalize
from faceworth.scoring.identity import IdentityModel
from faceworth.scoring.image_rows import ImageRows
from faceworth.scoring.matching import SubjectSearch, Targets, compute_centroids
from faceworth.scoring.sketches import find_candidates

DIMENSIONS = {"a": 512, "b": 512}
IMAGES_PER_SUBJECT = 4


@dataclass(frozen=True)
class Comparison:
    match_count: int  # Of the exhaustive search
    recall: float
    speedup: float  # In CPU time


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


def compare_searches(target_count: int, query_count: int, subject_count: int) -> dict[str, Comparison]:
    """Search `target_count` of `subject_count` subjects for aliases with four images, and for single images.

    Those are of every quality, down to unrecognisable ones.
    """
    random = np.random.default_rng(0)
    centres = random.standard_normal((target_count, 1024), np.float32)

    def draw_subjects(people: np.ndarray, first_key: int) -> ImageRows:
        indices = np.arange(len(people)).repeat(IMAGES_PER_SUBJECT)
        return draw_images(
            random, centres[people[indices]], first_key + indices, random.uniform(0.5, 1.2, len(indices))
        )

    images = draw_subjects(np.arange(target_count), 0)
    model = IdentityModel.fit(images.take(np.arange(2000)), DIMENSIONS)
    centroids = compute_centroids(images, np.ones(len(images), bool), model)
    people = random.integers(target_count, size=query_count)
    aliases = compute_centroids(
        draw_subjects(people, target_count), np.ones(IMAGES_PER_SUBJECT * query_count, bool), model
    )
    outliers = draw_images(random, centres[people], np.full(query_count, -1), random.uniform(0.5, 3, query_count))
    outliers = ImageRows(outliers.table.append_column("is_wide", pa.repeat(True, query_count)), outliers.embeddings)
    search = SubjectSearch(model, subject_count, find_candidates)
    return {
        "aliases": compare_search(search, SubjectSearch.find_duplicates, aliases, centroids),
        "images": compare_search(search, SubjectSearch.find_resemblances, outliers, centroids),
    }


def compare_search(search: SubjectSearch, find_pairs: Callable, rows: ImageRows, centroids: ImageRows) -> Comparison:
    """The exhaustive search takes its candidates from the full product."""
    similarity = search.model.similarity
    queries = search.create_queries([rows])
    targets = Targets(centroids.table, centroids.embeddings.__getitem__)

    def find_all_candidates(*_: np.ndarray) -> tuple[np.ndarray, ...]:
        return np.nonzero(queries.weighted_embeddings @ centroids.embeddings.T > similarity.offset + 0.49)

    seconds = []
    results = []
    for finder in (find_candidates, find_all_candidates):
        start_time = time.process_time()
        pairs = find_pairs(replace(search, find_candidates=finder), queries, targets)
        seconds.append(time.process_time() - start_time)
        results.append(set(zip(pairs.query_indices, pairs.target_indices, strict=True)))
    found, expected = results
    return Comparison(len(expected), recall=len(found & expected) / len(expected), speedup=seconds[1] / seconds[0])


if __name__ == "__main__":
    for count in (150_000, 2_000_000):
        print(f"8,192 of {count:,} subjects:", compare_searches(8192, 4096, count), flush=True)
