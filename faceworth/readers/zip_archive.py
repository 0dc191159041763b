"""Zip archives, read without extraction."""

import bz2
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from faceworth import filesystem
from faceworth.filesystem.directories import is_hidden
from faceworth.readers.enclosing_directory import find_enclosing_directory
from faceworth.readers.layouts import is_image_name
from faceworth.schemas.errors import CorruptRecordError, FaceworthError
from faceworth.schemas.job import Input
from faceworth.schemas.limits import FILE_TOO_LARGE, MAX_IMAGE_BYTES
from faceworth.schemas.skipped_files import SkippedFiles, SkipReason

_LOCAL_HEADER = struct.Struct("<4s2xHH4xII4xHH")
_HEADER_SIGNATURE = b"PK\3\4"
_DESCRIPTOR_SIGNATURE = b"PK\7\10"
# Flags of a member
_ENCRYPTED = 1
_SIZES_FOLLOW_DATA = 1 << 3
_UTF8_NAME = 1 << 11
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2)


class ZipImage(NamedTuple):
    """An image in a zip archive. One with an `error` is not to be read."""

    name: str
    uri: str
    error: str | None


def list_zip_images(source: Input, skipped: SkippedFiles) -> Iterator[ZipImage]:
    """Yield the images in the order of the archive, and count its other files. Raises FaceworthError."""
    images = []
    for member, uri in _list_members(source.path):
        name = _decode_name(member).replace("\\", "/").removeprefix("./")
        if name.endswith("/") or not name:
            continue
        if any(map(is_hidden, name.split("/"))):
            skipped.add(SkipReason.HIDDEN, name)
        elif not is_image_name(name):
            skipped.add(SkipReason.NOT_AN_IMAGE, name)
        else:
            _validate_method(source.path, member)
            images.append(ZipImage(name, uri, FILE_TOO_LARGE if member.file_size > MAX_IMAGE_BYTES else None))
    prefix = find_enclosing_directory(source, [image.name for image in images])
    for image in images:
        yield image._replace(name=image.name.removeprefix(prefix))


def parse_zip_member(data: bytes) -> bytes:
    """Return the contents of the member whose header starts `data`. Raises CorruptRecordError."""
    try:
        signature, flags, method, checksum, size, name_length, extra_length = _LOCAL_HEADER.unpack_from(data)
        body = data[_LOCAL_HEADER.size + name_length + extra_length :]
        if method == zipfile.ZIP_STORED:
            contents, descriptor = _split_stored_body(body, flags, size)
        else:
            contents, descriptor = _decompress_body(body, method)
        if flags & _SIZES_FOLLOW_DATA:
            (checksum,) = struct.unpack_from("<I", descriptor.removeprefix(_DESCRIPTOR_SIGNATURE))
    except (struct.error, zlib.error, OSError) as error:
        raise CorruptRecordError(f"corrupt zip member: {error}") from None
    if signature != _HEADER_SIGNATURE or zlib.crc32(contents) != checksum:
        raise CorruptRecordError("corrupt zip member: it fails its checksum")
    return contents


def _split_stored_body(body: bytes, flags: int, size: int) -> tuple[bytes, bytes]:
    """Return a member's contents and the bytes that follow them."""
    if flags & _SIZES_FOLLOW_DATA:
        size = body.rfind(_DESCRIPTOR_SIGNATURE)
    return body[:size], body[size:]


def _decompress_body(body: bytes, method: int) -> tuple[bytes, bytes]:
    """Return a member's contents and the bytes that follow them."""
    decompressor = zlib.decompressobj(-zlib.MAX_WBITS) if method == zipfile.ZIP_DEFLATED else bz2.BZ2Decompressor()
    contents = decompressor.decompress(body, MAX_IMAGE_BYTES + 1)
    if len(contents) > MAX_IMAGE_BYTES:  # The archive's directory has understated the size.
        raise CorruptRecordError(FILE_TOO_LARGE)
    return contents, decompressor.unused_data


def _list_members(path: str) -> Iterator[tuple[zipfile.ZipInfo, str]]:
    """Yield each member with its URI, which spans the bytes from its header to the next one."""
    try:
        with filesystem.open_file(path) as file, zipfile.ZipFile(file) as archive:
            members = sorted(archive.infolist(), key=lambda member: member.header_offset)
            offsets = [*(member.header_offset for member in members), archive.start_dir]
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError) as error:
        raise FaceworthError(f"{path} is not a valid zip file: {error}") from None
    for member, stop in zip(members, offsets[1:], strict=True):
        yield member, f"{path}#{member.header_offset}:{stop - member.header_offset}"


def _validate_method(path: str, member: zipfile.ZipInfo) -> None:
    if member.flag_bits & _ENCRYPTED or member.compress_type not in _METHODS:
        cause = "is encrypted" if member.flag_bits & _ENCRYPTED else "is not compressed with deflate or bzip2"
        raise FaceworthError(f"{member.filename} in {path} {cause}; extract the archive, and pass the directory")


def _decode_name(member: zipfile.ZipInfo) -> str:
    """macOS and Linux write UTF-8 names without the flag that says so."""
    try:
        return member.filename if member.flag_bits & _UTF8_NAME else member.filename.encode("cp437").decode()
    except UnicodeError:
        return member.filename
