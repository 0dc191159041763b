"""Operations on gs:// and s3:// paths. This module is imported only when there is such a path.

The clients retry. A missing object raises FileNotFoundError, and every other failure StorageError, which ends the run.
"""

import errno
import io
import json
import os
import threading
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import groupby
from typing import IO, Any

from apache_beam.io.filesystems import FileSystems
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.options.value_provider import RuntimeValueProvider

from faceworth.schemas.errors import FaceworthError, StorageError
from faceworth.storage.object_stores import STORE_TYPES, GcsStore, ListingPage, S3Store

_READ_AHEAD_BYTES = 4 << 20
_MIN_PATHS_PER_PAGE = 20  # A page of 1,000 names costs about as much as this many requests for one object.
_creation_lock = threading.Lock()


def get_storage_options() -> PipelineOptions:
    """Return the options that Beam has set for this process's file systems."""
    if FileSystems._pipeline_options is None:
        FileSystems.set_options(PipelineOptions([], **RuntimeValueProvider.runtime_options or {}))
    return FileSystems._pipeline_options


def export_options() -> str:
    """Return this process's storage options as JSON, for `import_options` in a child process."""
    values = get_storage_options().get_all_options(drop_default=True)
    return json.dumps({name: value for name, value in values.items() if isinstance(value, str | bool | int)})


def import_options(options_json: str) -> None:
    """Use `options_json`, unless this process already has options."""
    if FileSystems._pipeline_options is None:
        FileSystems.set_options(PipelineOptions([], **json.loads(options_json)))


def read_bytes(path: str, start: int = 0, length: int = -1) -> bytes:
    """One request, of only those bytes."""
    with _open_store(path, "read") as store:
        span = {"start": start, "end": start + length} if length >= 0 else {"start": start or None}
        try:
            return store.client.cat_file(path, **span)
        except Exception as error:
            # The object ends before `start`.
            if getattr(error, "code", None) == 416 or "InvalidRange" in str(error.__cause__):
                return b""
            raise


def try_read_files(paths: Iterable[str]) -> dict[str, bytes]:
    """Read `paths` concurrently, at two thirds of the CPU time of threads. Those that fail are omitted."""
    results: dict[str, object] = {}
    for group in _group_by_bucket(paths):
        with _open_store(group[0], "read") as store:
            results.update(zip(group, store.client.cat_ranges(group, None, None, on_error="return"), strict=True))
    return {path: data for path, data in results.items() if isinstance(data, bytes)}


def open_file(path: str) -> IO[bytes]:
    return io.BufferedReader(_RangeReader(path, int(get_change_token(path).partition(":")[0])), _READ_AHEAD_BYTES)


def get_change_token(path: str) -> str:
    with _open_store(path, "find") as store:
        bucket, key = _split_path(path)
        if not key:
            raise FileNotFoundError
        return store.get_change_token(bucket, key)


def list_change_tokens(paths: Iterable[str]) -> dict[str, str]:
    """Return the change tokens of those of `paths` that lie close enough together for a listing to save requests."""
    change_tokens: dict[str, str] = {}
    for remaining in _group_by_bucket(paths):
        with suppress(StorageError):  # The credentials may permit only reading.
            while len(remaining) >= _MIN_PATHS_PER_PAGE:
                prefix, start_key = os.path.commonprefix(remaining), _split_path(remaining[0])[1][:-1]
                root = prefix.removesuffix(_split_path(prefix)[1])
                page = {root + key: token for key, token in next(_list_pages(prefix, start_key, "")).files}
                found = {path: page[path] for path in remaining if path in page}
                change_tokens |= found
                if len(found) < _MIN_PATHS_PER_PAGE:
                    break
                remaining = remaining[bisect_right(remaining, max(page)) :]
    return change_tokens


def upload_file(local_path: str, path: str) -> None:
    with _open_store(path, "write", requires_bucket=True) as store:
        store.client.put_file(local_path, path)


def copy_file(source_path: str, target_path: str) -> None:
    with _open_store(source_path, "copy") as store:
        store.client.cp_file(source_path, target_path)


def delete_file(path: str) -> None:
    with suppress(FileNotFoundError), _open_store(path, "delete") as store:
        store.client.rm_file(path)


def walk_files(prefix: str, start_name: str) -> Iterator[tuple[str, str]]:
    """Yield the name and change token of each file below `prefix`. Names before `start_name` may be omitted."""
    key = _split_path(prefix)[1]
    for page in _list_pages(prefix, start_name and key + start_name, ""):
        yield from ((name.removeprefix(key), change_token) for name, change_token in sorted(page.files))


def list_children(prefix: str) -> Iterator[tuple[str, bool]]:
    """Yield each child's name and whether it is a directory."""
    key = _split_path(prefix)[1]
    for page in _list_pages(prefix, "", "/"):
        yield from ((name.removeprefix(key).removesuffix("/"), True) for name in page.prefixes)
        yield from ((name.removeprefix(key), False) for name, _ in page.files)


class _RangeReader(io.RawIOBase):
    def __init__(self, path: str, size: int) -> None:
        self._path, self._size, self._position = path, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError(errno.EINVAL, "negative position")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        length = min(len(buffer), self._size - self._position)
        data = read_bytes(self._path, self._position, length) if length > 0 else b""
        buffer[: len(data)], self._position = data, self._position + len(data)
        return len(data)


def _list_pages(prefix: str, start_key: str, delimiter: str) -> Iterator[ListingPage]:
    with _open_store(prefix, "list", requires_bucket=True) as store:
        yield from store.list_pages(*_split_path(prefix), start_key, delimiter)


def _group_by_bucket(paths: Iterable[str]) -> Iterator[list[str]]:
    """Yield the sorted paths of each bucket."""
    return (list(group) for _, group in groupby(sorted(paths), lambda path: path.split("/")[:3]))


def _split_path(path: str) -> tuple[str, str]:
    bucket, _, key = path.partition("://")[2].partition("/")
    return bucket, key


@contextmanager
def _open_store(path: str, verb: str, requires_bucket: bool = False) -> Iterator[GcsStore | S3Store]:
    """Yield the process's client for `path`, and convert its errors."""
    if (scheme := path.partition("://")[0]) not in STORE_TYPES:
        raise FaceworthError(f"{path}: only gs:// and s3:// are supported; mount other storage as a directory")
    try:
        with _creation_lock:
            store = _create_store(scheme, get_storage_options(), os.getpid())
        yield store
    except ImportError:
        raise FaceworthError(f"{scheme}:// paths require faceworth's {STORE_TYPES[scheme].extra} extra") from None
    except FileNotFoundError:
        if requires_bucket:
            raise StorageError(f"cannot {verb} {path}: there is no bucket {_split_path(path)[0]}") from None
        raise FileNotFoundError(errno.ENOENT, "no such file", path) from None
    except Exception as error:  # Each client has its own exception types.
        is_denied = isinstance(error, PermissionError) or any(s in str(error) for s in ("Forbidden", "credentials"))
        remedy = "Check the credentials" if is_denied else "Rerun to resume when the storage is available"
        raise StorageError(f"cannot {verb} {path}: {' '.join(str(error).split())[:300]}. {remedy}") from error


@lru_cache(4)
def _create_store(scheme: str, options: PipelineOptions, _process_id: int) -> GcsStore | S3Store:
    return STORE_TYPES[scheme](options)
