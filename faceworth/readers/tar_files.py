"""Listing and reading the members of tar files, which may be gzipped."""

import errno
import gzip
import os
import shutil
import tarfile
import threading
import zlib
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import IO, NamedTuple

from indexed_gzip import IndexedGzipFile

from faceworth import filesystem
from faceworth.filesystem.retry import call_with_retry
from faceworth.readers.archives import ArchiveFormat, ExtractFile, MemberAddress, ReadResult
from faceworth.readers.layouts import is_hidden_path, is_image_name
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.fingerprints import compute_fingerprint
from faceworth.schemas.limits import MAX_IMAGE_BYTES
from faceworth.schemas.skipped_files import SkippedFiles, SkipReason

_LABEL_SUFFIXES = (".cls", ".json")
_MAX_LABEL_BYTES = 1 << 20  # Bounds the memory for a label member. The rest of a longer one is ignored.
_END_OF_ARCHIVE = bytes(tarfile.BLOCKSIZE)
_SEEK_POINT_SPACING = 4 << 20  # A read decompresses at most this many other bytes, and each point takes 32 KiB.
_MAX_OPEN_GZIP_FILES = 16  # The shards that one process's threads read at the same time


class TarMember(NamedTuple):
    """An image, or a .cls or .json member. `offset` and `size` locate its data in the uncompressed archive."""

    name: str
    offset: int
    size: int
    label_data: bytes | None  # None for an image


class TarFormat(ArchiveFormat):
    """Reads members at their offsets in the uncompressed archive."""

    def read_range(self, path: str, offset: int, length: int) -> bytes:
        """Read `length` bytes at `offset` of the uncompressed archive."""
        if not _has_gzip_suffix(path):
            return filesystem.read_bytes(path, offset, length)
        file, lock = _open_gzip(path, filesystem.get_change_token(path), os.getpid())
        with lock:
            return call_with_retry(lambda: file.pread(length, offset), f"read {path}")

    def read_extracted_member(self, path: str, address: MemberAddress, extract_file: ExtractFile) -> ReadResult | None:
        """Read a member of a gzipped archive from its decompressed copy. Return None for an uncompressed archive."""
        if not _has_gzip_suffix(path):
            return None
        try:
            tar_path = extract_file(f"{compute_fingerprint(path)}.tar", partial(_write_decompressed, path))
        except (gzip.BadGzipFile, EOFError) as error:
            return str(error)
        return next(self.read_members(tar_path, [address], MAX_IMAGE_BYTES))


def list_tar_members(path: str, skipped: SkippedFiles) -> Iterator[TarMember]:
    """Yield the images and the labels, and count the other files. Raises FaceworthError if the archive is invalid."""
    try:
        with (
            filesystem.open_file(path) as file,
            tarfile.open(fileobj=file, mode="r:*", errors="backslashreplace") as archive,
        ):
            is_compressed = archive.fileobj is not file
            if is_compressed and not _has_gzip_suffix(path):
                raise FaceworthError(f"{path} is compressed; decompress it, or name it .tar.gz if it is a gzip file")
            yield from _iter_members(archive, skipped)
            _validate_end_of_archive(archive)
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise FaceworthError(f"{path} is not a valid tar file: {error}") from None
    except (OverflowError, ValueError, MemoryError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (errno.EINVAL, errno.EOVERFLOW):
            raise
        raise FaceworthError(f"{path} is not a valid tar file: a member's size exceeds the file's") from None


def _iter_members(archive: tarfile.TarFile, skipped: SkippedFiles) -> Iterator[TarMember]:
    for member in iter(archive.next, None):
        archive.members.clear()  # type: ignore[attr-defined]  # tarfile would retain every header.
        if member.isdir():
            continue
        name = member.name.removeprefix("./")
        if is_hidden_path(name):
            skipped.add(SkipReason.HIDDEN, name)
        elif not member.isfile():
            skipped.add(SkipReason.NOT_A_REGULAR_FILE, name)
        elif is_image_name(name):
            yield TarMember(name, member.offset_data, member.size, None)
        elif name.lower().endswith(_LABEL_SUFFIXES):
            label_file = archive.extractfile(member)
            assert label_file is not None  # It is a regular file.
            yield TarMember(name, member.offset_data, member.size, label_file.read(_MAX_LABEL_BYTES))
        else:
            skipped.add(SkipReason.NOT_AN_IMAGE, name)


def _validate_end_of_archive(archive: tarfile.TarFile) -> None:
    """Raise ReadError unless the last member is followed by the end marker.

    tarfile treats a corrupt header as the end of the archive, which would silently drop all later samples.
    """
    archive.fileobj.seek(archive.offset)
    if archive.fileobj.read(len(_END_OF_ARCHIVE)) != _END_OF_ARCHIVE:
        raise tarfile.ReadError(f"it is truncated or corrupt at byte {archive.offset}")


def _has_gzip_suffix(path: str) -> bool:
    return path.lower().endswith("gz")


@lru_cache(_MAX_OPEN_GZIP_FILES)
def _open_gzip(path: str, _change_token: str, _process_id: int) -> tuple[IndexedGzipFile, threading.Lock]:
    """Return the open file and its lock. It keeps its seek points, so the blocks of a shard decompress it only once."""
    file = IndexedGzipFile(fileobj=filesystem.open_file(path), spacing=_SEEK_POINT_SPACING)
    return file, threading.Lock()


def _write_decompressed(path: str, output_file: IO[bytes]) -> None:
    with filesystem.open_file(path) as compressed_file, gzip.GzipFile(fileobj=compressed_file) as archive:
        shutil.copyfileobj(archive, output_file)
