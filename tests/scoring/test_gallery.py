import numpy as np
import pytest

from faceworth.scoring.embeddings import l2_normalize
from faceworth.scoring.gallery import Gallery


@pytest.mark.parametrize("seed", range(10))
def test_gallery_statistics_equal_the_full_product(seed):
    random = np.random.default_rng(seed)
    probes, references = (l2_normalize(random.normal(0.3, 1, (count, 8))) for count in (1500, 1100))
    probe_subjects, reference_subjects = random.integers(0, 400, 1500), random.integers(0, 400, 1100)
    scores = probes.astype(np.float64) @ references.astype(np.float64).T
    mated = probe_subjects[:, None] == reference_subjects
    has_reference = mated.any(axis=1)

    actual = Gallery(references, reference_subjects, np.ones(1100, bool)).score_probes(
        probes, probe_subjects, np.ones(1500, bool)
    )

    scores, mated = scores[has_reference], mated[has_reference]
    assert np.isnan(actual.mated_mean[~has_reference]).all()
    np.testing.assert_allclose(actual.mated_mean[has_reference], scores.mean(axis=1, where=mated), atol=1e-12)
    np.testing.assert_allclose(actual.non_mated_mean[has_reference], scores.mean(axis=1, where=~mated), atol=1e-12)
    assert actual.statistics.mated.variance == pytest.approx(scores[mated].var())
    assert actual.statistics.non_mated.variance == pytest.approx(scores[~mated].var())
