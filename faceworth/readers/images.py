"""Reading the bytes of a sample's `uri`: a file, or a member of an archive, such as `archive#offset:length`."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from more_itertools import constrained_batches

from faceworth import filesystem
from faceworth.filesystem.retry import PERMANENT_ERRORS
from faceworth.readers.archives import ArchiveFormat, MemberAddress, ReadResult
from faceworth.readers.registry import find_archive_format
from faceworth.schemas.errors import AccessDeniedError
from faceworth.schemas.limits import FILE_TOO_LARGE, MAX_IMAGE_BYTES

MISSING_FILE = "no such file"  # The `error` of such an image's row

_MISSING_OR_DENIED = "no such file, or access is denied"
_MEMBER_URI = re.compile(r"(.+)#(\d+):(\d+)", re.DOTALL)
_MAX_PREFETCHED_BYTES = 8 << 20  # Of one batch of files. A larger file is read only when it is needed.
_MAX_CONCURRENT_READS = 64  # The images of one chunk of the embedding engine
_ASSUMED_FILE_BYTES = 1 << 20  # A typical photo, for a file whose size was not listed


class ArchiveMember(NamedTuple):
    """The parsed URI of an image that is inside an archive."""

    archive_format: ArchiveFormat
    path: str
    address: MemberAddress


class _Request(NamedTuple):
    uri: str
    listed_size: int  # Of the file or the archive, or 0 if it is unknown
    member: ArchiveMember | None


def read_images(
    uris: Sequence[str], max_bytes: int = MAX_IMAGE_BYTES, sizes: Sequence[int] | None = None
) -> Iterator[ReadResult]:
    """Yield each image's bytes, an error message, or its size if that exceeds `max_bytes`.

    With the `sizes` from the listing, an object store's small files are read many at a time and its large ones are not
    read at all. A failure of the storage itself raises StorageError.
    """
    listed_sizes = sizes or [0] * len(uris)
    requests = (_Request(uri, size, parse_member_uri(uri)) for uri, size in zip(uris, listed_sizes, strict=True))
    for archive_path, group in groupby(requests, _get_archive_path):
        if archive_path is None:
            yield from _read_files(group, max_bytes)
        else:
            yield from _read_members(list(group), max_bytes)


def read_images_with_options(
    options_json: str, uris: Sequence[str], max_bytes: int, sizes: Sequence[int]
) -> Iterator[ReadResult]:
    """Call `read_images` in a child process, which lacks the storage options of its parent."""
    if any(filesystem.is_remote(uri) for uri in uris):
        filesystem.import_remote().import_options(options_json)
    return read_images(uris, max_bytes, sizes)


def get_change_tokens(uris: Sequence[str]) -> list[str]:
    """Return the change token of each image's file or archive, which is empty if there is no such file.

    Raises:
        AccessDeniedError: If a bucket denies all of its paths. While it allows others, a denied one counts as missing.
    """
    paths = [_get_file_path(uri) for uri in uris]
    remote_paths = {path for path in paths if filesystem.is_remote(path)}
    change_tokens = {}
    if remote_paths:
        change_tokens = filesystem.import_remote().get_change_tokens(remote_paths)
    for path in set(paths) - remote_paths:
        change_tokens[path] = filesystem.get_change_token(path)
    return [change_tokens[path] for path in paths]


def parse_member_uri(uri: str) -> ArchiveMember | None:
    """Return the archive and the address in `uri`, or None if it is the path of an ordinary file."""
    match = _MEMBER_URI.fullmatch(uri)
    if match is None:
        return None
    path = match[1]
    archive_format = find_archive_format(path)
    if archive_format is None:
        return None
    address = (int(match[2]), int(match[3]))
    return ArchiveMember(archive_format, path, address)


def is_aligned_by_convention(uri: str) -> bool:
    """Return whether the image at `uri` is an aligned crop, provided that it has 112 x 112 pixels."""
    member = parse_member_uri(uri)
    return member is not None and member.archive_format.has_aligned_crops


def _get_archive_path(request: _Request) -> str | None:
    return request.member.path if request.member else None


def _get_file_path(uri: str) -> str:
    member = parse_member_uri(uri)
    return member.path if member else uri


def _read_files(requests: Iterable[_Request], max_bytes: int) -> Iterator[ReadResult]:
    for batch in constrained_batches(requests, _MAX_PREFETCHED_BYTES, _MAX_CONCURRENT_READS, _estimate_batch_bytes):
        prefetched_files = _prefetch_remote_files(batch, max_bytes)
        for request in batch:
            yield prefetched_files.get(request.uri) or _read_file(request.uri, request.listed_size, max_bytes)


def _estimate_batch_bytes(request: _Request) -> int:
    """Return a file's share of a batch. It is at most half, so that at least two files are read at a time."""
    size = request.listed_size or _ASSUMED_FILE_BYTES
    return min(size, _MAX_PREFETCHED_BYTES // 2)


def _prefetch_remote_files(requests: Iterable[_Request], max_bytes: int) -> dict[str, bytes]:
    """Read the small remote files concurrently. Those that fail are omitted."""
    max_size = min(max_bytes, _MAX_PREFETCHED_BYTES)
    paths = set()
    for request in requests:
        if filesystem.is_remote(request.uri) and request.listed_size <= max_size:
            paths.add(request.uri)
    if not paths:
        return {}
    return filesystem.import_remote().try_read_files(paths)


def _read_file(path: str, listed_size: int, max_bytes: int) -> ReadResult:
    size = listed_size
    if not filesystem.is_remote(path):
        change_token = filesystem.get_change_token(path)
        if not change_token:
            return MISSING_FILE
        size = filesystem.parse_file_size(change_token)
    if size > MAX_IMAGE_BYTES:
        return FILE_TOO_LARGE
    if size > max_bytes:
        return size
    try:
        return filesystem.read_bytes(path)
    except PERMANENT_ERRORS as error:
        return error.strerror or str(error)
    except AccessDeniedError as error:
        return _describe_denial(error, listed_size)


def _read_members(requests: Sequence[_Request], max_bytes: int) -> Iterator[ReadResult]:
    """Yield a result for each of `requests`, which are members of one archive."""
    members = [request.member for request in requests if request.member]
    addresses = [member.address for member in members]
    archive_format, path, _ = members[0]
    unread_count = len(members)
    try:
        for result in archive_format.read_members(path, addresses, max_bytes):
            unread_count -= 1
            yield result
    except FileNotFoundError:
        yield from [MISSING_FILE] * unread_count
    except AccessDeniedError as error:
        message = _describe_denial(error, requests[0].listed_size)
        yield from [message] * unread_count


def _describe_denial(error: AccessDeniedError, listed_size: int) -> str:
    """Return the error message of a denied object.

    If the listing has found the object, the credentials have changed or expired since, and `error` is raised instead.
    """
    if listed_size:
        raise error
    return _MISSING_OR_DENIED
