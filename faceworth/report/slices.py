"""The distribution of labels by the values of a column."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.schemas.columns import BANDS
from faceworth.scoring.utility import compute_band_indices

_MAX_SLICES = 20  # The rows of a table that a reader still compares
_EMPTY_NAME = "(empty)"
_MAX_DISTINCT_FRACTION = 0.5  # Strings with more distinct values than this are ids, and form no groups.
_QUARTILES = (0, 0.25, 0.5, 0.75, 1)


@dataclass(frozen=True)
class Slice:
    """The labels of the probes that have one value."""

    value: str
    probe_count: int
    mean_label: float
    band_fractions: list[float]


@dataclass(frozen=True)
class _Grouping:
    names: list[str]
    indices: np.ndarray  # Of each probe's name


def compute_slices(probes: pa.Table, column: str) -> list[Slice]:
    """Return one slice for each value of `column`. A list of strings, such as `flags`, is one value.

    With more than _MAX_SLICES values, numbers are grouped by quartile and rare strings together. Ids, binary data and
    other nested values have no slices.
    """
    grouping = _group_values(probes[column])
    if grouping is None:
        return []
    all_labels = probes["label"].to_numpy()
    slices = []
    for index, name in enumerate(grouping.names):
        labels = all_labels[grouping.indices == index]
        if len(labels) > 0:
            band_fractions = np.bincount(compute_band_indices(labels), minlength=len(BANDS)) / len(labels)
            slices.append(Slice(name, len(labels), labels.mean(), band_fractions.tolist()))
    return slices


def _group_values(values: pa.ChunkedArray) -> _Grouping | None:
    """Return the group of each value, or None if the values form no groups."""
    if values.type == pa.list_(pa.string()):
        values = pc.binary_join(values, ", ")
    if pa.types.is_nested(values.type) or pa.types.is_binary(values.type):
        return None
    strings = values.cast(pa.string())
    strings = pc.if_else(pc.equal(strings, ""), None, strings).fill_null(_EMPTY_NAME)
    value_count = pc.count_distinct(strings).as_py()
    if value_count <= _MAX_SLICES:
        return _group_strings(strings)
    try:
        numbers = values.cast(pa.float64(), safe=False)
    except pa.ArrowException:
        are_ids = value_count > len(values) * _MAX_DISTINCT_FRACTION
        return None if are_ids else _group_strings(strings)
    return _group_by_quartile(numbers.to_numpy())


def _group_strings(strings: pa.ChunkedArray) -> _Grouping:
    """Return a group for each of the most frequent strings, and one for all others."""
    counts = sorted(pc.value_counts(strings).to_pylist(), key=lambda entry: -entry["counts"])
    names = sorted(entry["values"] for entry in counts[:_MAX_SLICES])
    indices = pc.index_in(strings, pa.array(names, pa.string())).fill_null(len(names))
    return _Grouping([*names, "(others)"], indices.to_numpy())


def _group_by_quartile(numbers: np.ndarray) -> _Grouping:
    edges = np.unique(np.nanquantile(numbers, _QUARTILES, method="nearest"))
    names = [f"{low:g} to {high:g}" for low, high in pairwise(edges)]
    indices = np.searchsorted(edges[1:-1], numbers, "right")
    indices[np.isnan(numbers)] = len(names)
    return _Grouping([*names, _EMPTY_NAME], indices)
