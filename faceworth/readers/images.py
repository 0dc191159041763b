"""Reading the bytes of a sample's `uri`: a file, or a member of an archive, such as `archive#offset:length`."""

import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby

from indexed_gzip import IndexedGzipFile
from more_itertools import constrained_batches

from faceworth.readers.pair_set import parse_pickled_string
from faceworth.readers.parquet_images import read_embedded_images
from faceworth.readers.recordio import parse_record
from faceworth.readers.zip_archive import parse_zip_member
from faceworth.schemas.errors import CorruptRecordError
from faceworth.schemas.limits import MAX_IMAGE_BYTES
from faceworth.storage import filesystem
from faceworth.storage.prefetch import prefetch
from faceworth.storage.retry import PERMANENT_ERRORS, call_with_retry

parse_archive_uri = re.compile(r"(?is)(.+\.(?:rec|tar|tar\.gz|tgz|zip|bin|parquet))#(\d+):(\d+)").fullmatch
# Whether a 112 x 112 image at this URI is an aligned crop
is_aligned_by_convention = re.compile(r"(?is).+\.(?:rec|tar|tar\.gz|tgz|bin)#\d+:\d+").fullmatch
_MEMBER_PARSERS: dict[str, Callable[[bytes], bytes]] = {
    ".rec": lambda data: parse_record(data)[1],
    ".zip": parse_zip_member,
    ".bin": parse_pickled_string,
}
_MAX_SPAN_BYTES = 32 << 20  # Members within this distance are read with one request.
_MAX_PREFETCHED_BYTES = 8 << 20  # A larger file is read only when it is needed.
_MAX_CONCURRENT_READS, _ASSUMED_FILE_BYTES = 64, 1 << 20
_TOO_LARGE = f"larger than the limit of {MAX_IMAGE_BYTES >> 20} MiB"


def read_images(
    uris: Sequence[str], max_bytes: int = MAX_IMAGE_BYTES, sizes: Sequence[int] | None = None
) -> Iterator[bytes | str | int]:
    """Yield each image's bytes, an error message, or its size if that exceeds `max_bytes`.

    With the `sizes` from the listing, an object store's small files are read many at a time and its large ones are not
    read at all. A failure of the storage itself raises StorageError.
    """
    items = zip(uris, sizes or [0] * len(uris), strict=True)
    for archive_path, group in groupby(items, lambda item: (match := parse_archive_uri(item[0])) and match[1]):
        if archive_path:
            yield from _read_members(archive_path, [uri for uri, _ in group], max_bytes)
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
    """Return the change token of each image's file or archive."""
    paths = [match[1] if (match := parse_archive_uri(uri)) else uri for uri in uris]
    remote_paths = set(filter(filesystem.is_remote, paths))
    tokens = filesystem.import_remote().list_change_tokens(remote_paths) if remote_paths else {}
    unlisted_paths = [path for path in dict.fromkeys(paths) if path not in tokens]
    thread_count = filesystem.get_io_concurrency(max(paths))
    tokens.update(zip(unlisted_paths, prefetch(filesystem.get_change_token, unlisted_paths, thread_count), strict=True))
    return [tokens[path] for path in paths]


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
    try:
        if not filesystem.is_remote(path) and not (change_token := filesystem.get_change_token(path)):
            return "no such file"
        size = listed_size if filesystem.is_remote(path) else filesystem.parse_file_size(change_token)
        return _TOO_LARGE if size > MAX_IMAGE_BYTES else size if size > max_bytes else filesystem.read_bytes(path)
    except PERMANENT_ERRORS as error:
        return error.strerror or str(error)


def _read_members(archive_path: str, uris: Sequence[str], max_bytes: int) -> Iterator[bytes | str | int]:
    spans, read_count = [tuple(map(int, uri.rpartition("#")[2].split(":"))) for uri in uris], 0
    try:
        is_parquet = archive_path.lower().endswith(".parquet")
        for data in (
            read_embedded_images(archive_path, spans) if is_parquet else _read_spans(archive_path, spans, max_bytes)
        ):
            read_count += 1
            yield data
    except FileNotFoundError:
        yield from ["no such file"] * (len(uris) - read_count)


def _read_spans(archive_path: str, spans: list[tuple[int, ...]], max_bytes: int) -> Iterator[bytes | str | int]:
    start, stop = min(offset for offset, _ in spans), max(map(sum, spans))
    buffer = _read_span(archive_path, start, stop - start) if stop - start <= _MAX_SPAN_BYTES else None
    for offset, length in spans:
        if length > min(max_bytes, MAX_IMAGE_BYTES):
            yield _TOO_LARGE if length > MAX_IMAGE_BYTES else length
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
    if not archive_path.lower().endswith("gz"):
        return filesystem.read_bytes(archive_path, offset, length)
    file, lock = _open_gzip(archive_path, filesystem.get_change_token(archive_path), os.getpid())
    with lock:
        return call_with_retry(lambda: file.pread(length, offset), f"read {archive_path}")


@lru_cache(16)
def _open_gzip(path: str, _change_token: str, _process_id: int) -> tuple[IndexedGzipFile, threading.Lock]:
    """The file keeps its seek points, so that a shard is decompressed once and not once for each block."""
    return IndexedGzipFile(fileobj=filesystem.open_file(path), spacing=1 << 22), threading.Lock()
