"""The checks within a subject, on synthetic embeddings."""

import numpy as np
import pyarrow as pa
import pytest

from faceworth.scoring.embeddings import l2_normalize
from faceworth.scoring.identity import IdentityModel, compare_with_other_images
from faceworth.scoring.image_rows import ImageRows

DIMENSION = 256


def create_images(random, subjects, people, noise):
    """Each image shows one of `people`. As with a real comparator, a noisier one has a lower norm."""
    centres = random.normal(size=(people.max() + 1, DIMENSION))
    embeddings = l2_normalize(centres[people] + noise[:, None] * random.normal(size=(len(people), DIMENSION)))
    unknown = np.full(len(people), np.nan)
    columns = {"subject_key": subjects, "has_subject": subjects >= 0, "yaw": unknown, "sharpness": unknown}
    return ImageRows(pa.table(columns | {"embedding_norm_a": 10 / (1 + noise)}), embeddings)


def check_images(images):
    model = IdentityModel.from_json(IdentityModel.fit(images, {"a": DIMENSION}).to_json())
    return model, model.check_images(images, np.ones(len(images), bool))


@pytest.mark.parametrize(("seed", "error_rate"), [(0, 0), (1, 0.1), (2, 0.3)])
def test_sharp_strangers_are_outliers_and_poor_photos_are_not(seed, error_rate):
    random = np.random.default_rng(seed)
    subjects = random.permutation(np.repeat(np.arange(80), random.integers(10, 20, 80)))
    is_stranger = random.random(len(subjects)) < error_rate
    people = np.where(is_stranger, 80 + np.arange(len(subjects)), subjects)
    noise = random.uniform(0.5, 0.9, len(subjects))
    noise[~is_stranger & (random.random(len(subjects)) < 0.01)] = 6

    _, checks = check_images(create_images(random, subjects, people, noise))

    assert np.median(checks.nearest_similarity[noise == 6]) < 0.4
    assert checks.is_outlier.tolist() == is_stranger.tolist()


@pytest.mark.parametrize("image_count", [5, 30, 3000])
def test_smaller_group_of_two_people_is_outliers_also_if_it_comes_first(image_count):
    subjects = np.concatenate([np.zeros(image_count, int), np.repeat(np.arange(1, 40), 8)])
    people = subjects.copy()
    people[: 2 * image_count // 5] = 40
    images = create_images(np.random.default_rng(0), subjects, people, np.full(len(people), 0.7))
    assert check_images(images)[1].is_outlier.tolist() == (people == 40).tolist()


def test_similarity_from_sums_equals_the_mean_over_pairs():
    random = np.random.default_rng(0)
    subjects = np.repeat(np.arange(30), random.integers(2, 7, 30))
    images = create_images(random, subjects, subjects, np.full(len(subjects), 0.6))
    similarity = check_images(images)[0].similarity
    pairs = (images.embeddings.astype(np.float64) * similarity.weights) @ images.embeddings.T - similarity.offset
    is_mated = (subjects[:, None] == subjects) & ~np.eye(len(subjects), dtype=bool)

    actual = compare_with_other_images(images, np.ones(len(images), bool), similarity)

    np.testing.assert_allclose(actual, pairs.mean(axis=1, where=is_mated), atol=1e-4)
    assert pairs[is_mated].mean() == pytest.approx(1, abs=0.02)
    assert pairs[subjects[:, None] != subjects].mean() == pytest.approx(0, abs=0.02)
