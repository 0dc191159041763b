"""Which subjects are one person, according to a run's flag `duplicate_subject`."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa

from faceworth.scoring.groups import find_first_members
from faceworth.storage.labels import has_flag
from faceworth.storage.run_reader import hash_subjects

type Link = tuple[int, int]  # The hashes of two subjects that are one person

ALIAS_COLUMNS = ("dataset", "subject", "flags", "resembles_dataset", "resembles_subject")


def list_alias_links(labels: pa.Table, seed: int) -> frozenset[Link]:
    """Return the links that rows with ALIAS_COLUMNS state, as `hash_subjects` with `seed` names their subjects."""
    has_alias = has_flag(labels, "duplicate_subject") & np.asarray(labels["resembles_subject"].is_valid())
    # A wrong_subject row names the subject that its photo shows instead.
    rows = labels.select(ALIAS_COLUMNS).filter(has_alias & ~has_flag(labels, "wrong_subject"))
    aliases = pa.table({"dataset": rows["resembles_dataset"], "subject": rows["resembles_subject"]})
    subject_hashes = hash_subjects(rows, seed).tolist()
    alias_hashes = hash_subjects(aliases, seed).tolist()
    return frozenset(zip(subject_hashes, alias_hashes, strict=True))


def identify_persons(subjects: np.ndarray, links: Collection[Link]) -> np.ndarray:
    """Return for each hash in `subjects` the lowest one that a chain of `links` connects it with."""
    link_array = np.array(list(links), np.uint64).reshape(-1, 2)
    nodes = np.union1d(subjects, link_array)
    edges = np.searchsorted(nodes, link_array)
    lowest_nodes = nodes[find_first_members(len(nodes), edges)]
    return lowest_nodes[np.searchsorted(nodes, subjects)]
