"""Matching the names in a user's table with those of the input, also after a spreadsheet has changed their spelling."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

type Names = pa.Array | pa.ChunkedArray

NO_MATCH = -1


@dataclass(frozen=True)
class NameMatches:
    """For each name, the index of the candidate that it means, or NO_MATCH."""

    indices: np.ndarray
    alternative_indices: np.ndarray  # Of another candidate that matches equally well, which makes the name ambiguous


def fold_sample_ids(sample_ids: Names) -> Names:
    """Return a spelling that ignores Unicode composition, the kind of slash and the format of an integer."""
    folded = pc.utf8_normalize(pc.utf8_trim_whitespace(sample_ids), "NFD")
    folded = pc.replace_substring(folded, "\\", "/")
    folded = pc.replace_substring_regex(folded, r"^\./", "")
    return pc.replace_substring_regex(folded, r"^0*(\d+)(?:[.,]0+)?$", r"\1")


def fold_names(names: Names) -> Names:
    """Return a spelling of subjects or data sets that also ignores letter case and, for example, no-break spaces."""
    compatible_names = pc.utf8_normalize(names, "NFKD")
    return pc.utf8_lower(fold_sample_ids(compatible_names))


def match_names(names: Names, datasets: Names, candidates: pa.Table, fold: Callable[[Names], Names]) -> NameMatches:
    """Find the candidate with each name's exact spelling, or else the one with its folded spelling.

    Args:
        names: The names to find. A null matches nothing.
        datasets: The data set of each name. A null matches every data set.
        candidates: Distinct pairs of a `dataset` and a `name`.
        fold: Returns the spelling in which names are compared.
    """
    queries = pa.table({"folded": fold(names), "name_index": np.arange(len(names))})
    targets = pa.table({"folded": fold(candidates["name"]), "candidate_index": np.arange(len(candidates))})
    pairs = queries.join(targets, "folded", join_type="inner", use_threads=False)
    is_same_dataset = pc.equal(datasets.take(pairs["name_index"]), candidates["dataset"].take(pairs["candidate_index"]))
    pairs = pairs.filter(is_same_dataset.fill_null(True))
    name_indices = pairs["name_index"].to_numpy()
    candidate_indices = pairs["candidate_index"].to_numpy()

    is_exact = np.asarray(pc.equal(names.take(name_indices), candidates["name"].take(candidate_indices)), bool)
    is_best = is_exact | ~np.isin(name_indices, name_indices[is_exact])
    name_indices = name_indices[is_best]
    candidate_indices = candidate_indices[is_best]

    indices = np.full(len(names), NO_MATCH)
    np.maximum.at(indices, name_indices, candidate_indices)
    is_alternative = candidate_indices != indices[name_indices]
    alternative_indices = np.full(len(names), NO_MATCH)
    np.maximum.at(alternative_indices, name_indices[is_alternative], candidate_indices[is_alternative])
    return NameMatches(indices, alternative_indices)


def take_matches(values: Names, indices: np.ndarray) -> Names:
    """Return the `values` at `indices`, with a null for NO_MATCH."""
    return values.take(pa.array(indices, mask=indices == NO_MATCH))
