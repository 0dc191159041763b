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
    # A wrong_subject row names the subject that its photo shows instead.
    is_link = has_flag(labels, "duplicate_subject") & ~has_flag(labels, "wrong_subject")
    rows = labels.select(ALIAS_COLUMNS).filter(is_link & np.asarray(labels["resembles_subject"].is_valid()))
    aliases = pa.table({"dataset": rows["resembles_dataset"], "subject": rows["resembles_subject"]})
    return frozenset(zip(hash_subjects(rows, seed).tolist(), hash_subjects(aliases, seed).tolist(), strict=True))


def identify_persons(subjects: np.ndarray, links: Collection[Link]) -> np.ndarray:
    """Return for each hash in `subjects` the lowest one that a chain of `links` connects it with."""
    linked_subjects = np.array(list(links), np.uint64).reshape(-1)
    nodes, indices = np.unique(np.concatenate([subjects, linked_subjects]), return_inverse=True)
    edges = indices[len(subjects) :].reshape(-1, 2)
    first_indices = find_first_members(len(nodes), [(left, right) for left, right in edges.tolist()])
    return nodes[first_indices[indices[: len(subjects)]]]
