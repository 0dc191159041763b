"""Operations on gs:// and s3:// paths. This module is imported only when there is such a path.

The clients retry. A missing object raises FileNotFoundError, and any other failed request StorageError.
"""

import errno
import io
import json
import os
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from itertools import groupby
from typing import IO, Any

from apache_beam.io.filesystems import FileSystems
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.options.value_provider import RuntimeValueProvider

from faceworth.filesystem.object_stores import STORE_TYPES, GcsStore, ListingPage, ObjectInfo, S3Store, split_path
from faceworth.filesystem.prefetch import prefetch
from faceworth.schemas.errors import AccessDeniedError, FaceworthError, StorageError
from faceworth.schemas.limits import CONCURRENT_REQUESTS

_READ_AHEAD_BYTES = 4 << 20
_MIN_PATHS_PER_PAGE = 20  # A page of 1,000 names costs about as much as this many requests for one object.
_MAX_CAUSE_LENGTH = 300  # A server's error may be a whole HTML page.
# The clients raise ValueError for a bad request or endpoint.
_COMMON_ERROR_TYPES = (OSError, ValueError)
_DENIAL_REMEDY = "Check the path and the credentials; without the permission to list, a missing object is denied too"
# fsspec passes these variables to its clients.
_REQUESTER_PAYS_SETTINGS = {"gs": "FSSPEC_GS_REQUESTER_PAYS=YOUR_PROJECT", "s3": "FSSPEC_S3_REQUESTER_PAYS=true"}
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
    """Read `length` bytes at `start`, or all from there on if `length` is negative."""
    if length == 0:
        return b""
    with _open_store(path, "read") as store:
        if length > 0:
            return store.read_range(path, start, start + length)
        return store.read_range(path, start, None) if start else store.client.cat_file(path)


def try_read_files(paths: Iterable[str]) -> dict[str, bytes]:
    """Read `paths` concurrently, at two thirds of the CPU time of threads. Those that fail are omitted."""
    results: dict[str, object] = {}
    for group in _group_by_bucket(paths):
        with _open_store(group[0], "read") as store:
            results.update(zip(group, store.client.cat_ranges(group, None, None, on_error="return"), strict=True))
    return {path: data for path, data in results.items() if isinstance(data, bytes)}


def open_file(path: str) -> IO[bytes]:
    """Open an object for reading by ranges. One that is stored gzip-encoded is downloaded instead."""
    info = _get_info(path)
    with _open_store(path, "read") as store:
        if info.is_gzip_encoded and isinstance(store, GcsStore):
            contents = store.download_contents(path, info)
            reader = _RangeReader(lambda start, length: contents[start : start + length].to_pybytes(), len(contents))
        else:
            reader = _RangeReader(partial(read_bytes, path), int(info.change_token.partition(":")[0]))
    return io.BufferedReader(reader, _READ_AHEAD_BYTES)


def get_change_token(path: str) -> str:
    """Return an object's stored size and its version, as `size:version`."""
    return _get_info(path).change_token


def get_change_tokens(paths: Iterable[str]) -> dict[str, str]:
    """Return each path's change token, which is empty for a missing object.

    Without the permission to list, a bucket denies a request for a missing object. So a denied path counts as missing
    while another one in its bucket is allowed. Otherwise AccessDeniedError is raised.
    """
    change_tokens: dict[str, str] = {}
    for group in _group_by_bucket(paths):
        tokens = _list_change_tokens(group)
        unlisted_paths = [path for path in group if path not in tokens]
        results = prefetch(_try_get_change_token, unlisted_paths, CONCURRENT_REQUESTS)
        denials = []
        for path, result in zip(unlisted_paths, results, strict=True):
            if isinstance(result, AccessDeniedError):
                denials.append(result)
            tokens[path] = result if isinstance(result, str) else ""
        if denials:
            allowed_paths = [path for path in group if tokens[path]]
            if not allowed_paths:
                raise denials[0]
            get_change_token(allowed_paths[0])  # Raises if the credentials have expired meanwhile
        change_tokens |= tokens
    return change_tokens


def _try_get_change_token(path: str) -> str | AccessDeniedError:
    try:
        return get_change_token(path)
    except FileNotFoundError:
        return ""
    except AccessDeniedError as error:
        return error


def _list_change_tokens(paths: list[str]) -> dict[str, str]:
    """Return the tokens of those of a bucket's sorted `paths` that are close enough for a listing to save requests."""
    change_tokens: dict[str, str] = {}
    remaining = paths
    with suppress(StorageError):  # The credentials may permit only reading.
        while len(remaining) >= _MIN_PATHS_PER_PAGE:
            prefix = os.path.commonprefix(remaining)
            start_key = split_path(remaining[0])[1][:-1]
            root = prefix.removesuffix(split_path(prefix)[1])
            page = {root + key: token for key, token in next(_list_pages(prefix, start_key, "")).files}
            found = {path: page[path] for path in remaining if path in page}
            change_tokens |= found
            if len(found) < _MIN_PATHS_PER_PAGE:
                break
            remaining = remaining[bisect_right(remaining, max(page)) :]
    return change_tokens


def upload_file(local_path: str, path: str) -> None:
    """Create or replace the object at `path`."""
    with _open_store(path, "write", requires_bucket=True) as store:
        store.client.put_file(local_path, path)


def copy_file(source_path: str, target_path: str) -> None:
    """Copy an object on the server side."""
    with _open_store(source_path, "copy") as store:
        store.client.cp_file(source_path, target_path)


def delete_file(path: str) -> None:
    """Delete an object, if it exists."""
    with suppress(FileNotFoundError), _open_store(path, "delete") as store:
        store.client.rm_file(path)


def walk_files(prefix: str, start_name: str) -> Iterator[tuple[str, str]]:
    """Yield the name and change token of each file below `prefix`. Names before `start_name` may be omitted."""
    key = split_path(prefix)[1]
    for page in _list_pages(prefix, start_name and key + start_name, ""):
        yield from ((name.removeprefix(key), change_token) for name, change_token in sorted(page.files))


def list_children(prefix: str) -> Iterator[tuple[str, bool]]:
    """Yield each child's name and whether it is a directory."""
    key = split_path(prefix)[1]
    for page in _list_pages(prefix, "", "/"):
        yield from ((name.removeprefix(key).removesuffix("/"), True) for name in page.prefixes)
        yield from ((name.removeprefix(key), False) for name, _ in page.files)


class _RangeReader(io.RawIOBase):
    def __init__(self, read_range: Callable[[int, int], bytes], size: int) -> None:
        self._read_range = read_range
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        position = origins[whence] + offset
        if position < 0:
            raise OSError(errno.EINVAL, "negative position")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        length = min(len(buffer), self._size - self._position)
        data = self._read_range(self._position, length) if length > 0 else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def _get_info(path: str) -> ObjectInfo:
    with _open_store(path, "find") as store:
        if not split_path(path)[1]:
            raise FileNotFoundError
        return store.get_info(path)


def _list_pages(prefix: str, start_key: str, delimiter: str) -> Iterator[ListingPage]:
    with _open_store(prefix, "list", requires_bucket=True) as store:
        yield from store.list_pages(*split_path(prefix), start_key, delimiter)


def _group_by_bucket(paths: Iterable[str]) -> Iterator[list[str]]:
    """Yield the sorted paths of each bucket."""
    return (list(group) for _, group in groupby(sorted(paths), lambda path: path.split("/")[:3]))


@contextmanager
def _open_store(path: str, verb: str, requires_bucket: bool = False) -> Iterator[GcsStore | S3Store]:
    """Yield the process's client for `path`, and convert its errors."""
    scheme = path.partition("://")[0]
    if scheme not in STORE_TYPES:
        raise FaceworthError(f"{path}: only gs:// and s3:// are supported; mount other storage as a directory")
    try:
        with _creation_lock:
            store = _create_store(scheme, get_storage_options(), os.getpid())
        yield store
    except ImportError:
        raise FaceworthError(f"{scheme}:// paths require faceworth's {STORE_TYPES[scheme].extra} extra") from None
    except FileNotFoundError:
        if requires_bucket:
            raise StorageError(f"cannot {verb} {path}: there is no bucket {split_path(path)[0]}") from None
        raise FileNotFoundError(errno.ENOENT, "no such file", path) from None
    except _COMMON_ERROR_TYPES + STORE_TYPES[scheme].get_error_types() as error:
        raise _convert_error(error, f"cannot {verb} {path}", scheme) from error


def _convert_error(error: Exception, summary: str, scheme: str) -> StorageError:
    """Return the error of a failed request, with its remedy."""
    cause = " ".join(str(error).split())[:_MAX_CAUSE_LENGTH].rstrip(".")
    payment_remedy = f"set {_REQUESTER_PAYS_SETTINGS[scheme]} in the environment to accept its charges"
    if "requester pays" in cause.lower():
        return StorageError(f"{summary}: it is in a requester-pays bucket; {payment_remedy}")
    if isinstance(error, PermissionError):  # S3 does not say that a bucket is requester-pays.
        return AccessDeniedError(f"{summary}: {cause}. {_DENIAL_REMEDY}. For a requester-pays bucket, {payment_remedy}")
    if cause.startswith("Forbidden"):
        return AccessDeniedError(f"{summary}: {cause}. {_DENIAL_REMEDY}")
    remedy = (
        "Check the credentials" if "credentials" in cause.lower() else "Rerun to resume when the storage is available"
    )
    return StorageError(f"{summary}: {cause}. {remedy}")


@lru_cache(4)
def _create_store(scheme: str, options: PipelineOptions, _process_id: int) -> GcsStore | S3Store:
    return STORE_TYPES[scheme](options)
