"""Joining linked items into groups, and giving all aliases of a person one split."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.schemas.fingerprints import hash_keys
from faceworth.scoring.utility import compute_split_indices

# One row for each subject, sorted by key
PEOPLE_SCHEMA = pa.schema(
    {
        "subject_key": pa.uint64(),
        "dataset": pa.string(),
        "subject": pa.string(),
        "person_key": pa.uint64(),  # The key of the first of its aliases
        "alias_key": pa.uint64(),  # That of another alias, or its own. These links connect all aliases of a person.
        "split_index": pa.int8(),
    }
)


def find_first_members(item_count: int, pairs: np.ndarray | list[tuple[int, int]]) -> np.ndarray:
    """Return for each item the lowest index that a chain of `pairs` links it to."""
    if len(pairs) == 0:
        return np.arange(item_count)
    from scipy.sparse import coo_array, csgraph  # Importing csgraph takes 0.2 s.

    edges = np.array(pairs, np.int64)
    graph = coo_array((np.ones(len(edges)), (edges[:, 0], edges[:, 1])), shape=(item_count, item_count))
    _, components = csgraph.connected_components(graph, directed=False)
    _, first_members = np.unique(components, return_index=True)
    return first_members[components]


def reduce_pairs(key_pairs: np.ndarray) -> np.ndarray:
    """Return pairs that link the same groups of keys, with one pair for each key but a group's lowest."""
    keys, indices = np.unique(key_pairs, return_inverse=True)
    first_keys = keys[find_first_members(len(keys), indices.reshape(-1, 2))]
    return np.column_stack([first_keys, keys])[first_keys != keys]


def group_people(subjects: pa.Table, earlier: pa.Table, duplicate_keys: np.ndarray) -> pa.Table:
    """Return all subjects in PEOPLE_SCHEMA. An `earlier` one keeps its split, and its new aliases join it.

    Args:
        subjects: The subject_key, dataset and subject of this run's subjects, sorted by key.
        earlier: The subjects of `--calibration`, in PEOPLE_SCHEMA.
        duplicate_keys: Pairs of subject keys that are one person.
    """
    name_columns = ["subject_key", "dataset", "subject"]
    added = subjects.filter(~np.isin(subjects["subject_key"], earlier["subject_key"]))
    people = pa.concat_tables([earlier.select(name_columns), added.select(name_columns)])
    keys = people["subject_key"].to_numpy()
    order = np.argsort(keys)
    earlier_pairs = np.column_stack([earlier["subject_key"], earlier["person_key"]])
    earlier_pairs = earlier_pairs[earlier_pairs[:, 0] != earlier_pairs[:, 1]]
    key_pairs = np.concatenate([earlier_pairs, duplicate_keys])
    index_pairs = order[np.searchsorted(keys, key_pairs, sorter=order)]
    first_indices = find_first_members(len(keys), index_pairs)

    earlier_count = len(earlier)
    split_indices = compute_split_indices(keys)
    split_indices[:earlier_count] = earlier["split_index"]
    split_indices[earlier_count:] = split_indices[first_indices[earlier_count:]]
    columns = [*people.columns, keys[first_indices], keys[_select_aliases(first_indices)], split_indices]
    return pa.table(columns, schema=PEOPLE_SCHEMA).take(order)


def _select_aliases(first_indices: np.ndarray) -> np.ndarray:
    """Return another member of each item's group: the first one, or for that one the second. An only one is its own."""
    alias_indices = first_indices.copy()
    later_members = np.flatnonzero(first_indices != np.arange(len(first_indices)))
    first_members, positions = np.unique(first_indices[later_members], return_index=True)
    alias_indices[first_members] = later_members[positions]
    return alias_indices


def find_people(people: pa.Table, subject_keys: np.ndarray) -> pa.Table:
    """Return the row of `people` for each of `subject_keys`."""
    return people.take(np.searchsorted(people["subject_key"].to_numpy(), subject_keys))


def compute_keys(datasets: pa.ChunkedArray, names: pa.ChunkedArray) -> np.ndarray:
    """Return the key of each pair of a data set and a subject or sample id, or 0 where the data set is null."""
    keys = np.zeros(len(names), np.uint64)
    for dataset in datasets.drop_null().unique().to_pylist():
        mask = pc.equal(datasets, dataset).fill_null(False)
        keys[np.asarray(mask)] = hash_keys(dataset, names.filter(mask).to_pylist())
    return keys


def rank_within_groups(sorted_groups: np.ndarray) -> np.ndarray:
    """Return for each element of the ascending `sorted_groups` how many equal elements precede it."""
    return np.arange(len(sorted_groups)) - np.searchsorted(sorted_groups, sorted_groups)
