import numpy as np
import pyarrow as pa
import pytest
from scipy.stats import spearmanr

from faceworth.report.ranks import compute_rank_correlation, rank_within_groups


def test_rank_correlation_with_ties_equals_scipy():
    x, y = np.random.default_rng(0).integers(0, 9, (2, 200))
    assert compute_rank_correlation(x, x + y) == pytest.approx(spearmanr(x, x + y).statistic)


def test_rank_restarts_where_any_key_changes():
    table = pa.table({"dataset": list("aaabbb"), "subject": ["x", "x", "y", "y", None, None]})
    assert rank_within_groups(table, ["dataset", "subject"]).tolist() == [0, 1, 0, 0, 0, 1]
    assert rank_within_groups(table[:0], ["dataset"]).tolist() == []
