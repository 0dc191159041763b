"""Listing and deleting directory trees, local or remote."""

import errno
import os
import shutil
import stat
import threading
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import batched, pairwise
from pathlib import Path
from typing import Literal

from faceworth import filesystem
from faceworth.filesystem.prefetch import prefetch
from faceworth.schemas.errors import AccessDeniedError, FaceworthError
from faceworth.schemas.job import PathRange
from faceworth.schemas.skipped_files import SkipReason

type _Predicate = Callable[[str], object]
type SkipCallback = Callable[[SkipReason, str], None]  # Receives the reason and the relative path

_MIN_RANGE_COUNT = 16  # Enough listing tasks for one machine's threads
_MAX_RANGE_COUNT = 128  # Each task lists the top directory again.
_DIRECTORIES_PER_RANGE = 256
_MAX_SPLIT_DEPTH = 4
_MAX_DEPTH = 200  # Below Python's recursion limit
_MAX_SCANNED_FILES = 1000  # After as many files, the search for a directory's subdirectories stops.
_UNBOUNDED = PathRange()

# `os.stat` releases the GIL for a few microseconds if the inode is cached. Threads that call it concurrently switch
# context at every file, which costs more than the call, so they take turns by batch. A batch that outlasts the timeout
# is waiting for a disk or a network, and the other threads then overlap that latency.
_stat_lock = threading.Lock()
_STAT_BATCH_SIZE = 512
_STAT_LOCK_TIMEOUT_SECONDS = 0.03


def _ignore_skip(_reason: SkipReason, _path: str) -> None:
    pass


def walk_files(
    directory: str,
    predicate: _Predicate = bool,
    path_range: PathRange = _UNBOUNDED,
    on_skip: SkipCallback = _ignore_skip,
) -> Iterator[tuple[str, str]]:
    """Yield the relative path and change token of each file below `directory`, in a fixed order.

    Args:
        predicate: Selects files by their relative path.
        path_range: The part of the tree to walk.
        on_skip: Is called for each hidden entry and each special file, which are never yielded.
    """
    if filesystem.is_remote(directory):
        files = _walk_remote_files(directory, path_range, on_skip)
    else:
        files = _walk_local_files(directory, "", _Bounds.from_range(path_range), frozenset(), on_skip)
    return (file for file in files if predicate(file[0]))


def list_files(directory: str) -> list[str]:
    """Return the relative paths that `walk_files` yields."""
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
        parents = paths
        paths = [path for expansion in expansions for path in expansion]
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
    if path.isascii() or _is_visible(path):
        return path
    directory, _, name = path.rpartition("/")
    forms: tuple[Literal["NFC", "NFD"], ...] = "NFC", "NFD"
    parents = (
        [unicodedata.normalize(form, directory) for form in forms]
        if filesystem.is_remote(path)
        else [find_spelling(directory)]
    )
    candidates = (f"{parent}/{unicodedata.normalize(form, name)}" for parent in parents for form in forms)
    return next((other for other in candidates if _is_visible(other)), path)


def _is_visible(path: str) -> bool:
    try:
        return filesystem.is_file(path) or os.path.isdir(path)
    except AccessDeniedError:  # A bucket's answer for a missing key, without the permission to list
        return False


def is_hidden(name: str) -> bool:
    """Return whether a file or directory of this name is hidden, or belongs to an operating system."""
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
        if not is_directory:
            file_count += 1
        if file_count >= _MAX_SCANNED_FILES:
            return


def _walk_remote_files(directory: str, path_range: PathRange, on_skip: SkipCallback) -> Iterator[tuple[str, str]]:
    start_key = path_range.start and f"{path_range.start}/"
    stop_key = path_range.stop and f"{path_range.stop}/"
    for name, change_token in filesystem.import_remote().walk_files(f"{directory}/", start_key):
        if stop_key and name >= stop_key:
            return
        components = name.split("/")
        if name < start_key or not components[-1]:  # An empty file name is a directory placeholder.
            continue
        if any(map(is_hidden, components)):
            on_skip(SkipReason.HIDDEN, name)
        else:
            yield name, change_token


@dataclass(frozen=True)
class _Bounds:
    """The components of a PathRange's bounds, relative to the directory that is being walked."""

    start: list[str]
    stop: list[str]

    @classmethod
    def from_range(cls, path_range: PathRange) -> "_Bounds":
        return cls(*(bound.split("/") if bound else [] for bound in (path_range.start, path_range.stop)))

    def select_names(self, names: list[str]) -> list[str]:
        if not (self.start or self.stop):
            return names
        return [name for name in names if [name] >= self.start[:1] and (not self.stop or [name] < self.stop)]

    def enter_directory(self, name: str) -> "_Bounds":
        return _Bounds(*(bound[1:] if bound[:1] == [name] else [] for bound in (self.start, self.stop)))


def _walk_local_files(
    directory: str, prefix: str, bounds: _Bounds, ancestors: frozenset[tuple[int, int]], on_skip: SkipCallback
) -> Iterator[tuple[str, str]]:
    try:
        directory_status = os.stat(directory)
        names = os.listdir(directory)
    except (FileNotFoundError, NotADirectoryError):
        return
    inode = (directory_status.st_dev, directory_status.st_ino)
    if inode in ancestors:  # A symbolic link to a parent
        return
    if len(ancestors) > _MAX_DEPTH:
        raise FaceworthError(f"{directory[:200]}... is nested deeper than the limit of {_MAX_DEPTH} directories")
    visible_names = []
    for name in bounds.select_names(names):
        if is_hidden(name):
            on_skip(SkipReason.HIDDEN, prefix + name)
        else:
            visible_names.append(name)
    for batch in batched(sorted(visible_names), _STAT_BATCH_SIZE):
        for name, status in zip(batch, _stat_entries(directory, batch), strict=True):
            if status is None:  # A broken or circular link becomes an `unreadable` row.
                yield prefix + name, ""
            elif stat.S_ISREG(status.st_mode):
                yield prefix + name, filesystem.format_change_token(status)
            elif stat.S_ISDIR(status.st_mode):
                child_bounds = bounds.enter_directory(name)
                yield from _walk_local_files(
                    f"{directory}/{name}", f"{prefix}{name}/", child_bounds, ancestors | {inode}, on_skip
                )
            else:
                on_skip(SkipReason.NOT_A_REGULAR_FILE, prefix + name)


def _stat_entries(directory: str, names: Iterable[str]) -> list[os.stat_result | None]:
    """Return the status of each entry, or None if it is a link without a target."""
    statuses: list[os.stat_result | None] = []
    has_lock = _stat_lock.acquire(timeout=_STAT_LOCK_TIMEOUT_SECONDS)
    try:
        for name in names:
            try:
                statuses.append(os.stat(f"{directory}/{name}"))
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ELOOP):
                    raise
                statuses.append(None)
    finally:
        if has_lock:
            _stat_lock.release()
    return statuses
