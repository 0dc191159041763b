"""Recognising the manifests that are parts of one data set: numbered shards, or one file in each split's directory."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from faceworth.readers.layouts import is_split_name
from faceworth.readers.manifests.files import read_first_rows
from faceworth.readers.manifests.rows import resolve_uri
from faceworth.readers.tables import TableBatch
from faceworth.schemas.options import JobOptions

# Hugging Face's train-00000-of-00003[-hash], Spark's part-00000-<uuid>.snappy, or any name with a number
_NUMBERED_STEM = re.compile(r"(.*?)[-_.]?(\d+)(?:-of-\d+.*|-[0-9a-f]{8}-.*)?")
_SHARD_PREFIXES = ("", "part", "shard", "chunk")


class _FileName(NamedTuple):
    prefix: str  # The stem without its number. It is empty if it names a split.
    number: str  # Empty if there is none


def find_dataset_directories(paths: Iterable[str]) -> dict[str, str]:
    """Return the directory of its data set for each manifest that forms one with others among `paths`.

    A number alone is no evidence, because ms1mv2 and ms1mv3 are two data sets. Shards are counted from 0, padded with
    zeros, or named as parts or splits.
    """
    groups = defaultdict(list)
    for path in paths:
        directory = _get_dataset_directory(path)
        prefix = _parse_file_name(path).prefix
        groups[directory, prefix].append(path)
    directories = {}
    for (directory, prefix), group_paths in groups.items():
        if len(set(group_paths)) < 2:
            continue
        has_leading_zero = any(_parse_file_name(path).number.startswith("0") for path in group_paths)
        if prefix in _SHARD_PREFIXES or has_leading_zero or spans_directories(group_paths):
            for path in group_paths:
                directories[path] = directory
    return directories


def spans_directories(paths: Iterable[str]) -> bool:
    """Return whether `paths` are in more than one directory."""
    directories = {posixpath.dirname(path) for path in paths}
    return len(directories) > 1


def has_conflicting_ids(paths: Sequence[str], options: JobOptions) -> bool:
    """Return whether two of these manifests begin with different samples that would get the same id.

    The first manifest is compared with the second, and with the first that is in another directory.
    """
    if len(paths) < 2:
        return False
    compared_paths = {paths[1]}
    for path in paths:
        if spans_directories([paths[0], path]):
            compared_paths.add(path)
            break
    first_locations = _read_first_locations(paths[0], options)
    for path in compared_paths:
        for sample_id, location in _read_first_locations(path, options).items():
            if sample_id in first_locations and first_locations[sample_id] != location:
                return True
    return False


def _read_first_locations(path: str, options: JobOptions) -> dict[str, str]:
    """Return, by id, what distinguishes each of a manifest's first samples from another sample with that id."""
    batch = TableBatch(path, read_first_rows(path, options), row_labels=())
    sample_ids = batch.get_strings("sample_id")
    uris = batch.get_strings("uri")
    if uris is not None:
        locations = [resolve_uri(posixpath.dirname(path), uri) for uri in uris]
        return dict(zip(sample_ids or uris, locations, strict=True))
    if sample_ids:
        return {}
    return {"0": path}  # Rows without an id and a URI are numbered from 0 in each file.


def _get_dataset_directory(path: str) -> str:
    """Return the directory of `path`, or its parent if it has the name of a split."""
    directory = posixpath.dirname(path)
    if is_split_name(posixpath.basename(directory)):
        return posixpath.dirname(directory)
    return directory


def _parse_file_name(path: str) -> _FileName:
    stem = posixpath.splitext(posixpath.basename(path))[0]
    match = _NUMBERED_STEM.fullmatch(stem)
    if match is None:
        return _FileName(stem, "")
    prefix, number = match.groups()
    if is_split_name(prefix):
        return _FileName("", number)
    return _FileName(prefix, number)
