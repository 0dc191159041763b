"""Ranks of rows and of values."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.scoring import groups


def rank_within_groups(table: pa.Table, key_columns: Sequence[str]) -> np.ndarray:
    """Return each row's index among the rows with the same `key_columns`, by which `table` must be sorted."""
    starts_group = np.zeros(len(table), bool)
    for name in key_columns:
        keys = table[name].combine_chunks().dictionary_encode(null_encoding="encode").indices.to_numpy()
        starts_group[1:] |= keys[1:] != keys[:-1]
    return groups.rank_within_groups(starts_group.cumsum())


def compute_rank_correlation(x: np.ndarray, y: np.ndarray) -> float:
    """Return Spearman's ρ. Arrow ranks the values, because importing scipy.stats takes as long as drawing all plots."""
    return np.corrcoef(pc.rank_quantile(x), pc.rank_quantile(y))[0, 1]
