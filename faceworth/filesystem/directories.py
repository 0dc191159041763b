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
from itertools import batched, pairwise, product
from pathlib import Path

from faceworth import filesystem
from faceworth.filesystem.prefetch import prefetch
from faceworth.schemas.errors import AccessDeniedError, FaceworthError
from faceworth.schemas.job import PathRange
from faceworth.schemas.skipped_files import SkipReason

type _Predicate = Callable[[str], object]
type _Inode = tuple[int, int]  # The device and the inode number
type SkipCallback = Callable[[SkipReason, str], None]  # Receives the reason and the relative path

_MIN_RANGE_COUNT = 16  # Enough listing tasks for one machine's threads
_MAX_RANGE_COUNT = 128  # Each task lists the top directory again.
_DIRECTORIES_PER_RANGE = 256  # Enough work to outweigh the start of a task
_MAX_SPLIT_DEPTH = 4  # Each level costs another round of listings before any task starts.
_MAX_DEPTH = 200  # Below Python's recursion limit
_MAX_SCANNED_FILES = 1000  # After as many files, the search for a directory's subdirectories stops.
_MAX_QUOTED_PATH_LENGTH = 200  # In an error message
_SYSTEM_DIRECTORIES = ("__MACOSX", "@eaDir", "lost+found")
_UNBOUNDED = PathRange()

# `os.stat` releases the GIL for a few microseconds if the inode is cached. Threads that call it concurrently switch
# context at every file, which costs more than the call, so they hold a lock for each batch. A batch that outlasts the
# timeout is waiting for a disk or a network, and the other threads then overlap that latency.
_stat_lock = threading.Lock()
_STAT_BATCH_SIZE = 512
_STAT_LOCK_TIMEOUT_SECONDS = 0.03


def _ignore_skip(_reason: SkipReason, _path: str) -> None:
    pass


def _accept_all(_path: str) -> bool:
    return True


def _accept_none(_path: str) -> bool:
    return False


def walk_files(
    directory: str,
    predicate: _Predicate = _accept_all,
    path_range: PathRange = _UNBOUNDED,
    on_skip: SkipCallback = _ignore_skip,
) -> Iterator[tuple[str, str]]:
    """Yield the relative path and change token of each file below `directory`, in a fixed order.

    Args:
        directory: A local directory or a prefix in an object store. If it is missing, nothing is yielded.
        predicate: Selects files by their relative path.
        path_range: The part of the tree to walk.
        on_skip: Is called for each hidden entry and each special file, which are never yielded.
    """
    if filesystem.is_remote(directory):
        files = _walk_remote_files(directory, path_range, on_skip)
    else:
        files = _walk_local_files(directory, "", _Bounds.from_range(path_range), frozenset(), on_skip)
    return ((path, change_token) for path, change_token in files if predicate(path))


def list_files(directory: str) -> list[str]:
    """Return the relative paths that `walk_files` yields."""
    return [name for name, _ in walk_files(directory)]


def split_directory(directory: str) -> list[PathRange]:
    """Return consecutive ranges that cover `directory` and can be walked in parallel.

    Ranges begin at subdirectories, which are searched breadth-first until there are enough of them.
    """
    paths = _find_split_paths(directory)
    range_count = max(len(paths) // _DIRECTORIES_PER_RANGE, _MIN_RANGE_COUNT)
    range_count = min(range_count, _MAX_RANGE_COUNT, len(paths))
    bounds = []
    for range_index in range(1, range_count):
        first_path = paths[range_index * len(paths) // range_count]
        bounds.append(first_path.removesuffix("/"))
    return [PathRange(start, stop) for start, stop in pairwise(["", *bounds, ""])]


def _find_split_paths(directory: str) -> list[str]:
    """Return the relative paths, each ending in a slash, of the first level that has enough subdirectories."""

    def expand_path(path: str) -> list[str]:
        names = _list_subdirectories(f"{directory}/{path}")
        if not names:
            return [path]
        return [f"{path}{name}/" for name in names]

    paths = [""]
    for _ in range(_MAX_SPLIT_DEPTH):
        parents = paths
        paths = []
        for children in prefetch(expand_path, parents, filesystem.get_io_concurrency(directory)):
            paths += children
        if len(paths) >= _MIN_RANGE_COUNT or paths == parents:
            break
    return paths


def delete_directory(directory: str, keep: Callable[[str], bool] = _accept_none) -> None:
    """Delete `directory`, except for the direct children whose names satisfy `keep`."""
    if filesystem.is_remote(directory):
        _delete_remote_directory(directory, keep)
    elif os.path.isdir(directory):
        _delete_local_directory(directory, keep)


def _delete_remote_directory(directory: str, keep: Callable[[str], bool]) -> None:
    paths = []
    for relative_path in list_files(directory):
        child_name, _, _ = relative_path.partition("/")
        if not keep(child_name):
            paths.append(f"{directory}/{relative_path}")
    filesystem.delete_files(paths)


def _delete_local_directory(directory: str, keep: Callable[[str], bool]) -> None:
    for child in Path(directory).iterdir():
        if keep(child.name):
            continue
        if child.is_dir() and not child.is_symlink():
            shutil.rmtree(child)
        else:
            child.unlink()
    with suppress(OSError):  # It is not empty if a child was kept.
        os.rmdir(directory)


def resolve_unicode_path(path: str) -> str:
    """Return the existing path that differs from `path` only in its Unicode normalisation, or else `path`."""
    if path.isascii() or _is_visible(path):
        return path
    directory, _, name = path.rpartition("/")
    for parent, normalized_name in product(_list_directory_candidates(directory), _list_unicode_forms(name)):
        candidate = f"{parent}/{normalized_name}"
        if _is_visible(candidate):
            return candidate
    return path


def _list_directory_candidates(directory: str) -> list[str]:
    """Return the forms in which `directory` may exist. An object store has no directories to look up."""
    if filesystem.is_remote(directory):
        return _list_unicode_forms(directory)
    return [resolve_unicode_path(directory)]


def _list_unicode_forms(text: str) -> list[str]:
    """Return `text` in Unicode's composed form and in the decomposed one, which macOS writes."""
    return [unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)]


def _is_visible(path: str) -> bool:
    """Return whether `path` is a file or a local directory that this process may know of."""
    try:
        return filesystem.is_file(path) or os.path.isdir(path)
    except AccessDeniedError:  # A bucket's answer for a missing key, without the permission to list
        return False


def is_hidden(name: str) -> bool:
    """Return whether a file or directory of this name is hidden, or belongs to an operating system."""
    return name.startswith(".") or name in _SYSTEM_DIRECTORIES


def _list_subdirectories(prefix: str) -> list[str]:
    """Return the names of subdirectories of `prefix` in listing order. Any subset gives valid range bounds."""
    if filesystem.is_remote(prefix):
        names = _take_directories(filesystem.import_remote().list_children(prefix))
        return sorted(names, key=lambda name: f"{name}/")  # An object store sorts whole keys.
    with os.scandir(prefix) as entries:
        children = ((entry.name, _is_directory(entry)) for entry in entries)
        return sorted(_take_directories(children))


def _is_directory(entry: os.DirEntry[str]) -> bool:
    if entry.is_symlink():
        return os.path.isdir(entry)  # `is_dir` raises for a circular link.
    return entry.is_dir()


def _take_directories(children: Iterator[tuple[str, bool]]) -> Iterator[str]:
    """Yield the names of the visible directories among `children`, until _MAX_SCANNED_FILES files have passed."""
    file_count = 0
    for name, is_directory in children:
        if not is_directory:
            file_count += 1
        elif name and not is_hidden(name):
            yield name
        if file_count >= _MAX_SCANNED_FILES:
            return


def _walk_remote_files(directory: str, path_range: PathRange, on_skip: SkipCallback) -> Iterator[tuple[str, str]]:
    """Walk the keys below `directory` in their lexicographic order."""
    start_key = f"{path_range.start}/" if path_range.start else ""
    stop_key = f"{path_range.stop}/" if path_range.stop else ""
    for name, change_token in filesystem.import_remote().walk_files(f"{directory}/", start_key):
        if stop_key and name >= stop_key:
            return
        components = name.split("/")
        is_directory_placeholder = components[-1] == ""
        if name < start_key or is_directory_placeholder:
            continue
        if any(map(is_hidden, components)):
            on_skip(SkipReason.HIDDEN, name)
        else:
            yield name, change_token


@dataclass(frozen=True)
class _Bounds:
    """The components of a PathRange's bounds, relative to the directory that is being walked. Empty is unbounded."""

    start: list[str]
    stop: list[str]

    @classmethod
    def from_range(cls, path_range: PathRange) -> "_Bounds":
        """Return the bounds in the top directory."""
        start = path_range.start.split("/") if path_range.start else []
        stop = path_range.stop.split("/") if path_range.stop else []
        return cls(start, stop)

    def select_names(self, names: list[str]) -> list[str]:
        """Return the `names` of those entries that are within the bounds, wholly or in part."""
        if self.start:
            names = [name for name in names if name >= self.start[0]]
        if self.stop:
            # Comparing lists keeps the directory that the bound lies inside of, but not the one that it names.
            names = [name for name in names if [name] < self.stop]
        return names

    def enter_directory(self, name: str) -> "_Bounds":
        """Return the bounds within the subdirectory `name`. Only a bound that lies inside of it still applies."""
        start = self.start[1:] if self.start[:1] == [name] else []
        stop = self.stop[1:] if self.stop[:1] == [name] else []
        return _Bounds(start, stop)


def _walk_local_files(
    directory: str, prefix: str, bounds: _Bounds, ancestors: frozenset[_Inode], on_skip: SkipCallback
) -> Iterator[tuple[str, str]]:
    """Walk `directory`, whose relative path is `prefix` and whose parents are `ancestors`."""
    try:
        directory_status = os.stat(directory)
        names = os.listdir(directory)
    except (FileNotFoundError, NotADirectoryError):
        return
    inode = (directory_status.st_dev, directory_status.st_ino)
    if inode in ancestors:  # A symbolic link to a parent
        return
    if len(ancestors) > _MAX_DEPTH:
        path_start = directory[:_MAX_QUOTED_PATH_LENGTH]
        raise FaceworthError(f"{path_start}... is nested deeper than the limit of {_MAX_DEPTH} directories")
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
