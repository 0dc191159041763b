from functools import reduce
from operator import add

import numpy as np
import pytest

from faceworth.scoring.embeddings import l2_normalize
from faceworth.scoring.gallery import AnchorMoments, Gallery


@pytest.mark.parametrize("seed", range(10))
def test_gallery_statistics_equal_the_full_product(seed):
    random = np.random.default_rng(seed)
    probes = l2_normalize(random.normal(0.3, 1, (1500, 8)))
    references = l2_normalize(random.normal(0.3, 1, (1100, 8)))
    probe_subjects = random.integers(0, 400, 1500)
    reference_subjects = random.integers(0, 400, 1100)
    scores = probes.astype(np.float64) @ references.astype(np.float64).T
    mated = probe_subjects[:, None] == reference_subjects
    has_reference = mated.any(axis=1)
    is_anchor = random.random(1100) < 0.9
    gallery = Gallery(references, reference_subjects, is_anchor, AnchorMoments.from_embeddings(references, is_anchor))

    actual = gallery.score_probes(probes, probe_subjects, np.ones(1500, bool))
    non_mated_means = gallery.compute_non_mated_means(probes, probe_subjects, np.ones(1500, bool))

    scores = scores[has_reference]
    mated = mated[has_reference]
    non_mated = ~mated & is_anchor
    assert np.isnan(actual.mated_mean[~has_reference]).all()
    np.testing.assert_allclose(actual.mated_mean[has_reference], scores.mean(axis=1, where=mated), atol=1e-12)
    np.testing.assert_allclose(actual.non_mated_mean[has_reference], scores.mean(axis=1, where=non_mated), atol=1e-12)
    np.testing.assert_allclose(non_mated_means, actual.non_mated_mean, atol=1e-6)
    assert actual.statistics.mated.variance == pytest.approx(scores[mated].var())
    assert actual.statistics.non_mated.variance == pytest.approx(scores[non_mated].var())


def test_anchor_moments_have_the_same_bits_in_any_order():
    random = np.random.default_rng(0)
    parts = [
        AnchorMoments.from_embeddings(l2_normalize(random.normal(size=(9, 8))), np.ones(9, bool)) for _ in range(30)
    ]
    totals = []
    for _ in range(10):
        shuffled_parts = [parts[index] for index in random.permutation(30)]
        totals.append(reduce(add, shuffled_parts))
    assert {(total.count, total.scaled_gram.tobytes()) for total in totals} == {(270, totals[0].scaled_gram.tobytes())}
