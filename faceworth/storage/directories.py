"""Listing and deleting directory trees, local or remote."""

import errno
import os
import shutil
import stat
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Literal

from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import PathRange
from faceworth.storage import filesystem
from faceworth.storage.prefetch import prefetch

type _Predicate = Callable[[str], object]

_MIN_RANGE_COUNT, _MAX_RANGE_COUNT, _DIRECTORIES_PER_RANGE = 16, 128, 256
_MAX_SPLIT_DEPTH, _MAX_DEPTH = 4, 200
_MAX_SCANNED_FILES = 1000  # After as many files, the search for a directory's subdirectories stops.
_UNBOUNDED = PathRange()


def walk_files(
    directory: str, predicate: _Predicate = bool, path_range: PathRange = _UNBOUNDED
) -> Iterator[tuple[str, str]]:
    """Yield the relative path and change token of each file below `directory`, in a fixed order.

    Hidden files, and those whose relative path fails `predicate` or lies outside `path_range`, are skipped.
    """
    if not filesystem.is_remote(directory):
        start, stop = (bound.split("/") if bound else [] for bound in (path_range.start, path_range.stop))
        yield from _walk_local_files(directory, "", predicate, start, stop, frozenset())
        return
    start_key, stop_key = (bound and f"{bound}/" for bound in (path_range.start, path_range.stop))
    for name, change_token in filesystem.import_remote().walk_files(f"{directory}/", start_key):
        if stop_key and name >= stop_key:
            return
        *parents, file_name = name.split("/")  # An empty file name is a directory placeholder.
        if name >= start_key and file_name and predicate(name) and not any(map(is_hidden, [*parents, file_name])):
            yield name, change_token


def list_files(directory: str) -> list[str]:
    return [name for name, _ in walk_files(directory)]


def split_directory(directory: str) -> list[PathRange]:
    """Return consecutive ranges that cover `directory` and can be walked in parallel.

    Ranges begin at subdirectories, which are searched breadth-first until there are enough of them.
    """

    def expand_path(path: str) -> list[str]:
        return [f"{path}{name}/" for name in _list_subdirectories(f"{directory}/{path}")] or [path]

    paths = [""]
    for _ in range(_MAX_SPLIT_DEPTH):
        expansions = prefetch(expand_path, paths, filesystem.get_io_concurrency(directory))
        parents, paths = paths, [path for expansion in expansions for path in expansion]
        if len(paths) >= _MIN_RANGE_COUNT or paths == parents:
            break
    range_count = min(max(len(paths) // _DIRECTORIES_PER_RANGE, _MIN_RANGE_COUNT), _MAX_RANGE_COUNT, len(paths))
    bounds = [paths[index * len(paths) // range_count].removesuffix("/") for index in range(1, range_count)]
    return [PathRange(start, stop) for start, stop in pairwise(["", *bounds, ""])]


def delete_directory(directory: str, keep: Callable[[str], bool] = lambda _: False) -> None:
    """Delete `directory`, except for the direct children whose names satisfy `keep`."""
    if filesystem.is_remote(directory):
        names = (name for name in list_files(directory) if not keep(name.partition("/")[0]))
        filesystem.delete_files([f"{directory}/{name}" for name in names])
    elif os.path.isdir(directory):
        for child in Path(directory).iterdir():
            if not keep(child.name):
                shutil.rmtree(child) if child.is_dir() and not child.is_symlink() else child.unlink()
        with suppress(OSError):
            os.rmdir(directory)


def find_spelling(path: str) -> str:
    """Return the existing path that differs from `path` only in its Unicode normalisation, or else `path`."""
    if path.isascii() or filesystem.is_file(path) or os.path.isdir(path):
        return path
    directory, _, name = path.rpartition("/")
    forms: tuple[Literal["NFC", "NFD"], ...] = "NFC", "NFD"
    parents = (
        [unicodedata.normalize(form, directory) for form in forms]
        if filesystem.is_remote(path)
        else [find_spelling(directory)]
    )
    candidates = (f"{parent}/{unicodedata.normalize(form, name)}" for parent in parents for form in forms)
    return next((other for other in candidates if filesystem.is_file(other) or os.path.isdir(other)), path)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "lost+found")


def _list_subdirectories(prefix: str) -> list[str]:
    """Return the names of subdirectories of `prefix` in listing order. Any subset gives valid range bounds."""
    if filesystem.is_remote(prefix):
        return sorted(_take_directories(filesystem.import_remote().list_children(prefix)), key=lambda name: f"{name}/")
    with os.scandir(prefix) as entries:
        return sorted(_take_directories((entry.name, _is_directory(entry)) for entry in entries))


def _is_directory(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # `is_dir` raises for a circular link.


def _take_directories(children: Iterator[tuple[str, bool]]) -> Iterator[str]:
    file_count = 0
    for name, is_directory in children:
        if is_directory and name and not is_hidden(name):
            yield name
        if (file_count := file_count + (not is_directory)) >= _MAX_SCANNED_FILES:
            return


def _walk_local_files(
    directory: str, prefix: str, predicate: _Predicate, start: list[str], stop: list[str], ancestors: frozenset
) -> Iterator[tuple[str, str]]:
    """`start` and `stop` are the components of the range's bounds, relative to `directory`."""
    try:
        status, names = os.stat(directory), os.listdir(directory)
    except (FileNotFoundError, NotADirectoryError):
        return
    if (inode := (status.st_dev, status.st_ino)) in ancestors:  # A symbolic link to a parent
        return
    if len(ancestors) > _MAX_DEPTH:
        raise FaceworthError(f"{directory[:200]}... is nested deeper than the limit of {_MAX_DEPTH} directories")
    if start or stop:
        names = [name for name in names if [name] >= start[:1] and (not stop or [name] < stop)]
    for name in sorted(name for name in names if not is_hidden(name)):
        try:
            status = os.stat(f"{directory}/{name}")
        except OSError as error:  # A broken or circular link becomes an `unreadable` row.
            if error.errno not in (errno.ENOENT, errno.ELOOP):
                raise
            yield from [(prefix + name, "")] if predicate(prefix + name) else []
            continue
        if stat.S_ISDIR(status.st_mode):
            child_start, child_stop = (bound[1:] if bound[:1] == [name] else [] for bound in (start, stop))
            yield from _walk_local_files(
                f"{directory}/{name}", f"{prefix}{name}/", predicate, child_start, child_stop, ancestors | {inode}
            )
        elif stat.S_ISREG(status.st_mode) and predicate(prefix + name):
            yield prefix + name, filesystem.format_change_token(status)
