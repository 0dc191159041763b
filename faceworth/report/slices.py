"""The distribution of labels by data set, and by the values of a manifest's columns."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.scoring.utility import compute_band_indices

_MAX_SLICES = 20


@dataclass(frozen=True)
class Slice:
    value: str
    probe_count: int
    mean_label: float
    band_fractions: list[float]


def compute_slices(probes: pa.Table, column: str) -> list[Slice]:
    """Return one slice for each value of `column`.

    With more than _MAX_SLICES values, numbers are grouped by quartile and rare strings together. Ids have no slices.
    """
    if pa.types.is_nested(probes[column].type) or pa.types.is_binary(probes[column].type):
        return []
    values = probes[column].cast(pa.string()).fill_null("(empty)")
    counts = pc.value_counts(values).to_pylist()
    names = sorted(entry["values"] for entry in sorted(counts, key=lambda entry: -entry["counts"])[:_MAX_SLICES])
    slice_indices = pc.index_in(values, pa.array(names)).fill_null(len(names)).to_numpy()
    if len(counts) > _MAX_SLICES:
        try:
            numbers = probes[column].cast(pa.float64(), safe=False).to_numpy()
        except pa.ArrowException:
            if len(counts) > len(probes) / 2:
                return []
        else:
            edges = np.unique(np.nanquantile(numbers, np.linspace(0, 1, 5), method="nearest"))
            names = [f"{low:g} to {high:g}" for low, high in pairwise(edges)]
            slice_indices = np.where(np.isnan(numbers), len(names), np.searchsorted(edges[1:-1], numbers, "right"))
    slices = []
    for index, name in enumerate([*names, "(others)"]):
        if len(labels := probes["label"].to_numpy()[slice_indices == index]):
            band_fractions = np.bincount(compute_band_indices(labels), minlength=4) / len(labels)
            slices.append(Slice(name, len(labels), labels.mean(), band_fractions.tolist()))
    return slices
