"""Expanding a directory or a range such as `faces-{000..099}.tar` to the paths of its shards."""

import os
import re

from braceexpand import braceexpand

from faceworth import filesystem
from faceworth.filesystem.directories import walk_files

_SHARD_RANGE = re.compile(r"\{\d+\.\.\d+\}")


def is_shard_range(path: str) -> bool:
    """Return whether `path` contains a range of numbers, and is not the name of a local file."""
    return _SHARD_RANGE.search(path) is not None and not os.path.isfile(path)


def contains_shards(directory: str, suffix_pattern: re.Pattern[str]) -> bool:
    """Return whether the name of any file below `directory` matches `suffix_pattern`."""
    shards = walk_files(directory, suffix_pattern.search)
    return next(shards, None) is not None


def list_shards(path: str, suffix_pattern: re.Pattern[str]) -> list[str]:
    """Return the paths of a range, or the files of a directory that match `suffix_pattern`, or else only `path`."""
    if is_shard_range(path):
        return list(braceexpand(path))
    if filesystem.is_file(path):
        return [path]
    shard_paths = [f"{path}/{name}" for name, _ in walk_files(path, suffix_pattern.search)]
    return shard_paths or [path]
