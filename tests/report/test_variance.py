import numpy as np
import pyarrow as pa
import pytest

from faceworth.report.variance import decompose_label_variance


def test_fractions_equal_those_of_the_generating_model_with_two_probes_a_subject():
    random = np.random.default_rng(0)
    subjects = np.arange(8000).repeat(2)
    labels = 4 * (subjects % 2) + random.normal(0, 3, 8000)[subjects] + random.normal(0, 4, len(subjects))
    fractions = decompose_label_variance(pa.table({"dataset": subjects % 2, "subject": subjects, "label": labels}))
    assert list(fractions.values()) == pytest.approx(np.array([4, 9, 16]) / 29, abs=0.02)
