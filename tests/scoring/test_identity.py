import itertools

import numpy as np
import pytest

from faceworth.scoring import identity
from faceworth.scoring.embeddings import l2_normalize


@pytest.mark.parametrize("seed", range(3))
def test_similarities_from_centroids_equal_means_over_pairs(seed, monkeypatch):
    monkeypatch.setattr(identity, "_TILE_SUBJECTS", 7)
    random = np.random.default_rng(seed)
    subjects = np.repeat(np.arange(30), counts := random.integers(3, 7, 30))
    embeddings = l2_normalize(random.normal(size=(30, 128))[subjects] + random.normal(0, 0.6, (len(subjects), 128)))
    embeddings[0] = embeddings[-1]  # An image of the last subject, labelled as the first
    centroids = np.array([embeddings[subjects == subject].mean(axis=0) for subject in range(30)])
    sample = embeddings[counts.cumsum() - 1]
    similarity = identity.NormalizedSimilarity.fit(centroids, counts, sample, [128])

    check = identity.SubjectIndex(centroids, counts, similarity).check_identities(embeddings, subjects)

    pairs = (embeddings.astype(np.float64) * similarity.weights) @ embeddings.T - similarity.offset
    for row, subject in enumerate(subjects):
        others = [other for other in np.flatnonzero(subjects == subject) if other != row]
        among_others = np.mean([pairs[pair] for pair in itertools.combinations(others, 2)])
        assert check.subject_similarity[row] == pytest.approx(pairs[row, others].mean(), abs=1e-4)
        assert check.similarity_among_others[row] == pytest.approx(among_others, abs=1e-4)
    assert np.median(check.subject_similarity) == pytest.approx(1, abs=0.1)
    assert pairs[subjects[:, None] != subjects].mean() == pytest.approx(0, abs=0.03)
    assert check.matched_subject.tolist() == [29] + [-1] * (len(subjects) - 1)
    assert np.flatnonzero(check.is_outlier).tolist() == [0]


def test_chain_of_duplicates_is_one_group():
    duplicates, first_subjects = identity.group_duplicates(6, [(4, 5), (1, 4)])
    assert duplicates.tolist() == [-1, 4, -1, -1, 5, 4]
    assert first_subjects.tolist() == [0, 1, 2, 3, 1, 1]
