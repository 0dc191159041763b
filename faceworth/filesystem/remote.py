"""Operations on gs:// and s3:// paths. This module is imported only when there is such a path.

The clients retry. A missing object raises FileNotFoundError, and any other failed request StorageError.
"""

import errno
import json
import os
import threading
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from itertools import groupby
from typing import IO

import pyarrow as pa
from apache_beam.io.filesystems import FileSystems
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.options.value_provider import RuntimeValueProvider

from faceworth.filesystem import parse_file_size
from faceworth.filesystem.object_stores import STORE_TYPES, GcsStore, ListingPage, ObjectInfo, ObjectStore, split_path
from faceworth.filesystem.prefetch import prefetch
from faceworth.schemas.errors import AccessDeniedError, FaceworthError, StorageError
from faceworth.schemas.limits import CONCURRENT_REQUESTS

_MAX_CACHED_STORES = 4  # Both schemes, with the current options and the previous ones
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
        runtime_options = RuntimeValueProvider.runtime_options or {}
        FileSystems.set_options(PipelineOptions([], **runtime_options))
    return FileSystems._pipeline_options


def export_options() -> str:
    """Return this process's storage options as JSON, for `import_options` in a child process."""
    values = get_storage_options().get_all_options(drop_default=True)
    scalar_values = {name: value for name, value in values.items() if isinstance(value, str | bool | int)}
    return json.dumps(scalar_values)


def import_options(options_json: str) -> None:
    """Use `options_json`, unless this process already has options."""
    if FileSystems._pipeline_options is None:
        values = json.loads(options_json)
        FileSystems.set_options(PipelineOptions([], **values))


def read_bytes(path: str, start: int = 0, length: int = -1) -> bytes:
    """Read `length` bytes at `start`, or all from there on if `length` is negative."""
    if length == 0:
        return b""
    with _open_store(path, "read") as store:
        if length > 0:
            return store.read_range(path, start, start + length)
        if start > 0:
            return store.read_range(path, start, None)
        return store.client.cat_file(path)


def try_read_files(paths: Iterable[str]) -> dict[str, bytes]:
    """Read `paths` concurrently, at two thirds of the CPU time of threads. Those that fail are omitted."""
    results: dict[str, object] = {}
    for group in _group_by_bucket(paths):
        with _open_store(group[0], "read") as store:
            group_results = store.client.cat_ranges(group, None, None, on_error="return")
        results.update(zip(group, group_results, strict=True))
    return {path: data for path, data in results.items() if isinstance(data, bytes)}


def open_file(path: str) -> IO[bytes]:
    """Open an object for reading by ranges. One that is stored gzip-encoded is downloaded instead."""
    info = _get_info(path)
    from faceworth.filesystem.range_file import open_range_file  # Imports fsspec, which only the extras install

    with _open_store(path, "read") as store:
        if info.is_gzip_encoded and isinstance(store, GcsStore):
            contents = store.download_contents(path, info)
            return open_range_file(path, len(contents), partial(_read_buffer, contents))
    return open_range_file(path, parse_file_size(info.change_token), partial(read_bytes, path))


def _read_buffer(buffer: pa.Buffer, start: int, length: int) -> bytes:
    return buffer.slice(start, length).to_pybytes()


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
        change_tokens |= _get_bucket_change_tokens(group)
    return change_tokens


def _get_bucket_change_tokens(paths: list[str]) -> dict[str, str]:
    """Return `get_change_tokens` of one bucket's sorted `paths`."""
    change_tokens = _list_change_tokens(paths)
    unlisted_paths = [path for path in paths if path not in change_tokens]
    results = prefetch(_try_get_change_token, unlisted_paths, CONCURRENT_REQUESTS)
    denials = []
    for path, result in zip(unlisted_paths, results, strict=True):
        if isinstance(result, AccessDeniedError):
            denials.append(result)
            change_tokens[path] = ""
        else:
            change_tokens[path] = result
    if denials:
        allowed_paths = [path for path in paths if change_tokens[path]]
        if not allowed_paths:
            raise denials[0]
        get_change_token(allowed_paths[0])  # Raises if the credentials have expired meanwhile
    return change_tokens


def _try_get_change_token(path: str) -> str | AccessDeniedError:
    """Return the change token, an empty string for a missing object, or the error of a denied request."""
    try:
        return get_change_token(path)
    except FileNotFoundError:
        return ""
    except AccessDeniedError as error:
        return error


def _list_change_tokens(paths: list[str]) -> dict[str, str]:
    """Return the tokens of those of a bucket's sorted `paths` that are close enough for a listing to save requests."""
    change_tokens: dict[str, str] = {}
    remaining_paths = paths
    with suppress(StorageError):  # The credentials may permit only reading.
        while len(remaining_paths) >= _MIN_PATHS_PER_PAGE:
            page_tokens = _list_first_page(remaining_paths)
            found_tokens = {path: page_tokens[path] for path in remaining_paths if path in page_tokens}
            change_tokens |= found_tokens
            if len(found_tokens) < _MIN_PATHS_PER_PAGE:
                break
            next_index = bisect_right(remaining_paths, max(page_tokens))
            remaining_paths = remaining_paths[next_index:]
    return change_tokens


def _list_first_page(paths: list[str]) -> dict[str, str]:
    """Return each change token by path, on the page that begins at the first of the sorted `paths`."""
    _, first_key = split_path(paths[0])
    start_key = first_key[:-1]  # S3 lists only the keys after it.
    page = next(_list_pages(os.path.commonprefix(paths), start_key, delimiter=""))
    bucket_uri = _get_bucket_uri(paths[0])
    return {f"{bucket_uri}/{key}": change_token for key, change_token in page.files}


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
    _, key_prefix = split_path(prefix)
    start_key = key_prefix + start_name if start_name else ""
    for page in _list_pages(prefix, start_key, delimiter=""):
        for key, change_token in sorted(page.files):
            yield key.removeprefix(key_prefix), change_token


def list_children(prefix: str) -> Iterator[tuple[str, bool]]:
    """Yield each child's name and whether it is a directory."""
    _, key_prefix = split_path(prefix)
    for page in _list_pages(prefix, start_key="", delimiter="/"):
        for directory_key in page.prefixes:
            yield directory_key.removeprefix(key_prefix).removesuffix("/"), True
        for key, _ in page.files:
            yield key.removeprefix(key_prefix), False


def _get_info(path: str) -> ObjectInfo:
    with _open_store(path, "find") as store:
        _, key = split_path(path)
        if not key:  # A bucket is no file.
            raise FileNotFoundError
        return store.get_info(path)


def _list_pages(prefix: str, start_key: str, delimiter: str) -> Iterator[ListingPage]:
    bucket, key_prefix = split_path(prefix)
    with _open_store(prefix, "list", requires_bucket=True) as store:
        yield from store.list_pages(bucket, key_prefix, start_key, delimiter)


def _group_by_bucket(paths: Iterable[str]) -> Iterator[list[str]]:
    """Yield the sorted paths of each bucket."""
    for _, group in groupby(sorted(paths), _get_bucket_uri):
        yield list(group)


def _get_bucket_uri(path: str) -> str:
    """Return the scheme and the bucket of `path`, as in `gs://bucket`."""
    scheme, _, _ = path.partition("://")
    bucket, _ = split_path(path)
    return f"{scheme}://{bucket}"


@contextmanager
def _open_store(path: str, verb: str, requires_bucket: bool = False) -> Iterator[ObjectStore]:
    """Yield the process's client for `path`, and convert its errors."""
    scheme, _, _ = path.partition("://")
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
            bucket, _ = split_path(path)
            raise StorageError(f"cannot {verb} {path}: there is no bucket {bucket}") from None
        raise FileNotFoundError(errno.ENOENT, "no such file", path) from None
    except _COMMON_ERROR_TYPES + STORE_TYPES[scheme].get_error_types() as error:
        raise _convert_error(error, f"cannot {verb} {path}", scheme) from error


def _convert_error(error: Exception, summary: str, scheme: str) -> StorageError:
    """Return the error of a failed request, with its remedy."""
    one_line_message = " ".join(str(error).split())
    cause = one_line_message[:_MAX_CAUSE_LENGTH].rstrip(".")
    payment_remedy = f"set {_REQUESTER_PAYS_SETTINGS[scheme]} in the environment to accept its charges"
    if "requester pays" in cause.lower():
        return StorageError(f"{summary}: it is in a requester-pays bucket; {payment_remedy}")
    if isinstance(error, PermissionError):  # S3 does not say that a bucket is requester-pays.
        return AccessDeniedError(f"{summary}: {cause}. {_DENIAL_REMEDY}. For a requester-pays bucket, {payment_remedy}")
    if cause.startswith("Forbidden"):
        return AccessDeniedError(f"{summary}: {cause}. {_DENIAL_REMEDY}")
    if "credentials" in cause.lower():
        return StorageError(f"{summary}: {cause}. Check the credentials")
    return StorageError(f"{summary}: {cause}. Rerun to resume when the storage is available")


@lru_cache(_MAX_CACHED_STORES)
def _create_store(scheme: str, options: PipelineOptions, _process_id: int) -> ObjectStore:
    """Create a store once in each process: a forked child cannot use its parent's connections."""
    return STORE_TYPES[scheme](options)
