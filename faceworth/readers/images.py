"""Reading the bytes of a sample's `uri`: a file, or a member of an archive, such as `archive#offset:length`."""

import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby

from indexed_gzip import IndexedGzipFile
from more_itertools import constrained_batches

from faceworth import filesystem
from faceworth.filesystem.retry import PERMANENT_ERRORS, call_with_retry
from faceworth.readers.pair_set import parse_pickled_string
from faceworth.readers.parquet_images import read_embedded_images
from faceworth.readers.recordio import parse_record
from faceworth.readers.zip_archive import parse_zip_member
from faceworth.schemas.errors import AccessDeniedError, CorruptRecordError
from faceworth.schemas.limits import FILE_TOO_LARGE, MAX_IMAGE_BYTES

parse_archive_uri = re.compile(r"(?is)(.+\.(?:rec|tar|tar\.gz|tgz|zip|bin|parquet))#(\d+):(\d+)").fullmatch
# Whether a 112 x 112 image at this URI is an aligned crop
is_aligned_by_convention = re.compile(r"(?is).+\.(?:rec|tar|tar\.gz|tgz|bin)#\d+:\d+").fullmatch
is_parquet_file = re.compile(r"(?i)\.parquet$").search
is_gzip_archive = re.compile(r"(?i)gz$").search
_MEMBER_PARSERS: dict[str, Callable[[bytes], bytes]] = {
    ".rec": lambda data: parse_record(data)[1],
    ".zip": parse_zip_member,
    ".bin": parse_pickled_string,
}
_MAX_SPAN_BYTES = 32 << 20  # Members within this distance are read with one request.
_MAX_PREFETCHED_BYTES = 8 << 20  # A larger file is read only when it is needed.
_MAX_CONCURRENT_READS = 64
_ASSUMED_FILE_BYTES = 1 << 20
_MISSING_OR_DENIED = "no such file, or access is denied"


def read_images(
    uris: Sequence[str], max_bytes: int = MAX_IMAGE_BYTES, sizes: Sequence[int] | None = None
) -> Iterator[bytes | str | int]:
    """Yield each image's bytes, an error message, or its size if that exceeds `max_bytes`.

    With the `sizes` from the listing, an object store's small files are read many at a time and its large ones are not
    read at all. A failure of the storage itself raises StorageError.
    """
    items = zip(uris, sizes or [0] * len(uris), strict=True)
    for archive_path, group in groupby(items, lambda item: _get_archive_path(item[0])):
        if archive_path:
            yield from _read_members(archive_path, list(group), max_bytes)
        else:
            yield from _read_files(group, max_bytes)


def read_images_with_options(
    options_json: str, uris: Sequence[str], max_bytes: int, sizes: Sequence[int]
) -> Iterator[bytes | str | int]:
    """`read_images` in a child process, which lacks the storage options of its parent."""
    if any(map(filesystem.is_remote, uris)):
        filesystem.import_remote().import_options(options_json)
    return read_images(uris, max_bytes, sizes)


def get_change_tokens(uris: Sequence[str]) -> list[str]:
    """Return the change token of each image's file or archive, which is empty if there is no such file.

    Raises:
        AccessDeniedError: If a bucket denies all of its paths. While it allows others, a denied one counts as missing.
    """
    paths = [_get_archive_path(uri) or uri for uri in uris]
    remote_paths = set(filter(filesystem.is_remote, paths))
    tokens = filesystem.import_remote().get_change_tokens(remote_paths) if remote_paths else {}
    tokens.update((path, filesystem.get_change_token(path)) for path in set(paths) - remote_paths)
    return [tokens[path] for path in paths]


def _get_archive_path(uri: str) -> str | None:
    match = parse_archive_uri(uri)
    return match[1] if match else None


def _read_files(files: Iterable[tuple[str, int]], max_bytes: int) -> Iterator[bytes | str | int]:
    """`files` are paths with their listed sizes, or with 0."""

    def estimate_bytes(file: tuple[str, int]) -> int:
        return min(file[1] or _ASSUMED_FILE_BYTES, _MAX_PREFETCHED_BYTES // 2)  # At least two are read at a time.

    max_size = min(max_bytes, _MAX_PREFETCHED_BYTES)
    for batch in constrained_batches(files, _MAX_PREFETCHED_BYTES, _MAX_CONCURRENT_READS, estimate_bytes):
        remote_paths = {path for path, size in batch if filesystem.is_remote(path) and size <= max_size}
        prefetched = filesystem.import_remote().try_read_files(remote_paths) if remote_paths else {}
        for path, size in batch:
            yield prefetched.get(path) or _read_file(path, size, max_bytes)


def _read_file(path: str, listed_size: int, max_bytes: int) -> bytes | str | int:
    size = listed_size
    if not filesystem.is_remote(path):
        change_token = filesystem.get_change_token(path)
        if not change_token:
            return "no such file"
        size = filesystem.parse_file_size(change_token)
    if size > MAX_IMAGE_BYTES:
        return FILE_TOO_LARGE
    try:
        return size if size > max_bytes else filesystem.read_bytes(path)
    except PERMANENT_ERRORS as error:
        return error.strerror or str(error)
    except AccessDeniedError as error:
        return _describe_denial(error, listed_size)


def _describe_denial(error: AccessDeniedError, listed_size: int) -> str:
    """Raise `error` for an object that the listing found, because then the credentials have changed or expired."""
    if listed_size:
        raise error
    return _MISSING_OR_DENIED


def _read_members(archive_path: str, members: Sequence[tuple[str, int]], max_bytes: int) -> Iterator[bytes | str | int]:
    """`members` are URIs with the listed size of the archive, or with 0."""
    spans = [tuple(map(int, uri.rpartition("#")[2].split(":"))) for uri, _ in members]
    images: Iterator[bytes | str | int]
    if is_parquet_file(archive_path):
        images = read_embedded_images(archive_path, spans)
    else:
        images = _read_spans(archive_path, spans, max_bytes)
    unread_count = len(members)
    try:
        for data in images:
            unread_count -= 1
            yield data
    except FileNotFoundError:
        yield from ["no such file"] * unread_count
    except AccessDeniedError as error:
        yield from [_describe_denial(error, members[0][1])] * unread_count


def _read_spans(archive_path: str, spans: list[tuple[int, ...]], max_bytes: int) -> Iterator[bytes | str | int]:
    start = min(offset for offset, _ in spans)
    stop = max(map(sum, spans))
    buffer = _read_span(archive_path, start, stop - start) if stop - start <= _MAX_SPAN_BYTES else None
    for offset, length in spans:
        if length > min(max_bytes, MAX_IMAGE_BYTES):
            yield FILE_TOO_LARGE if length > MAX_IMAGE_BYTES else length
            continue
        if buffer is None:
            data = _read_span(archive_path, offset, length)
        else:
            data = buffer[offset - start : offset - start + length]
        try:
            yield _MEMBER_PARSERS.get(archive_path[-4:].lower(), bytes)(data)
        except CorruptRecordError as error:
            yield str(error)


def _read_span(archive_path: str, offset: int, length: int) -> bytes:
    if not is_gzip_archive(archive_path):
        return filesystem.read_bytes(archive_path, offset, length)
    file, lock = _open_gzip(archive_path, filesystem.get_change_token(archive_path), os.getpid())
    with lock:
        return call_with_retry(lambda: file.pread(length, offset), f"read {archive_path}")


@lru_cache(16)
def _open_gzip(path: str, _change_token: str, _process_id: int) -> tuple[IndexedGzipFile, threading.Lock]:
    """The file keeps its seek points, so that a shard is decompressed once and not once for each block."""
    return IndexedGzipFile(fileobj=filesystem.open_file(path), spacing=1 << 22), threading.Lock()
