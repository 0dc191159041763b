"""Recognising the manifests that are parts of one data set: numbered shards, or one file in each split's directory."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from faceworth.readers.layouts import is_split_name
from faceworth.readers.manifest import read_first_rows, resolve_uri
from faceworth.readers.tables import TableBatch
from faceworth.schemas.options import JobOptions

# Hugging Face's train-00000-of-00003[-hash], Spark's part-00000-<uuid>.snappy, or any name with a number
_match_numbered_stem = re.compile(r"(.*?)[-_.]?(\d+)(?:-of-\d+.*|-[0-9a-f]{8}-.*)?").fullmatch
_SHARD_WORDS = ("", "part", "shard", "chunk")


def find_dataset_directories(paths: Iterable[str]) -> dict[str, str]:
    """Return the directory of its data set for each manifest that forms one with others among `paths`.

    A number alone is no evidence, because ms1mv2 and ms1mv3 are two data sets. Shards are counted from 0, padded with
    zeros, or named as parts or splits.
    """
    groups = defaultdict(list)
    for path in paths:
        groups[_get_dataset_directory(path), _parse_name(path)[0]].append(path)
    directories: dict[str, str] = {}
    for (directory, stem), members in groups.items():
        numbers = [_parse_name(path)[1] for path in members]
        has_shard_names = stem in _SHARD_WORDS or any(number.startswith("0") for number in numbers)
        if len(set(members)) > 1 and (has_shard_names or spans_directories(members)):
            directories |= dict.fromkeys(members, directory)
    return directories


def spans_directories(paths: Iterable[str]) -> bool:
    """Return whether `paths` are in more than one directory."""
    return len(set(map(posixpath.dirname, paths))) > 1


def has_repeated_ids(paths: Sequence[str], options: JobOptions) -> bool:
    """Return whether two of these manifests begin with different samples that would get the same id."""
    if len(paths) < 2:
        return False
    first_ids = _read_first_ids(paths[0], options)
    other_directory_paths = [path for path in paths if spans_directories([paths[0], path])]
    for path in {paths[1], *other_directory_paths[:1]}:
        ids = _read_first_ids(path, options)
        if any(first_ids.get(sample_id, location) != location for sample_id, location in ids.items()):
            return True
    return False


def _read_first_ids(path: str, options: JobOptions) -> dict[str, str]:
    """Return the ids of a manifest's first rows, each with what distinguishes its sample from others with that id."""
    batch = TableBatch(path, read_first_rows(path, options), ())
    sample_ids = batch.get_strings("sample_id")
    uris = batch.get_strings("uri")
    if uris is None:  # Rows without ids are numbered from 0.
        return {} if sample_ids else {"0": path}
    locations = [resolve_uri(posixpath.dirname(path), uri) for uri in uris]
    return dict(zip(sample_ids or uris, locations, strict=True))


def _get_dataset_directory(path: str) -> str:
    directory = posixpath.dirname(path)
    return posixpath.dirname(directory) if is_split_name(posixpath.basename(directory)) else directory


def _parse_name(path: str) -> tuple[str, str]:
    """Return a file's stem without its number, and that number. The stem of a split's shard is empty."""
    stem = posixpath.splitext(posixpath.basename(path))[0]
    match = _match_numbered_stem(stem)
    if not match:
        return stem, ""
    return ("" if is_split_name(match[1]) else match[1]), match[2]
