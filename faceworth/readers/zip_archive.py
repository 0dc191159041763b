"""Zip archives, read without extraction."""

import bz2
import struct
import zipfile
import zlib
from collections.abc import Iterator

from faceworth.schemas.errors import CorruptRecordError, FaceworthError
from faceworth.schemas.limits import MAX_IMAGE_BYTES
from faceworth.storage import filesystem
from faceworth.storage.directories import is_hidden

_LOCAL_HEADER = struct.Struct("<4s2xHH4xII4xHH")
_ENCRYPTED, _SIZES_FOLLOW_DATA, _UTF8_NAME = 1, 1 << 3, 1 << 11  # Flags of a member
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2)


def list_zip_members(path: str) -> Iterator[tuple[str, str]]:
    """Yield the name and URI of each file that is not hidden, in the order of the archive. Raises FaceworthError."""
    try:
        with filesystem.open_file(path) as file, zipfile.ZipFile(file) as archive:
            members, end = sorted(archive.infolist(), key=lambda member: member.header_offset), archive.start_dir
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError) as error:
        raise FaceworthError(f"{path} is not a valid zip file: {error}") from None
    for member, stop in zip(members, [*(member.header_offset for member in members[1:]), end], strict=False):
        if member.flag_bits & _ENCRYPTED or member.compress_type not in _METHODS:
            cause = "is encrypted" if member.flag_bits & _ENCRYPTED else "is not compressed with deflate or bzip2"
            raise FaceworthError(f"{member.filename} in {path} {cause}; extract the archive, and pass the directory")
        name = _decode_name(member).replace("\\", "/").removeprefix("./")
        if not member.is_dir() and not any(map(is_hidden, name.split("/"))):
            yield name, f"{path}#{member.header_offset}:{stop - member.header_offset}"


def parse_zip_member(data: bytes) -> bytes:
    """Return the contents of the member whose header starts `data`. Raises CorruptRecordError."""
    try:
        magic, flags, method, checksum, size, name_length, extra_length = _LOCAL_HEADER.unpack_from(data)
        contents = data[_LOCAL_HEADER.size + name_length + extra_length :]
        if method != zipfile.ZIP_STORED:
            decompressor = zlib.decompressobj(-15) if method == zipfile.ZIP_DEFLATED else bz2.BZ2Decompressor()
            contents = decompressor.decompress(contents, MAX_IMAGE_BYTES)
            descriptor = decompressor.unused_data
        else:
            size = contents.rfind(b"PK\7\10") if flags & _SIZES_FOLLOW_DATA else size
            contents, descriptor = contents[:size], contents[size:]
        if flags & _SIZES_FOLLOW_DATA:
            (checksum,) = struct.unpack_from("<I", descriptor.removeprefix(b"PK\7\10"))
    except (struct.error, zlib.error, OSError) as error:
        raise CorruptRecordError(f"corrupt zip member: {error}") from None
    if magic != b"PK\3\4" or zlib.crc32(contents) != checksum:
        raise CorruptRecordError("corrupt zip member: it fails its checksum")
    return contents


def _decode_name(member: zipfile.ZipInfo) -> str:
    """macOS and Linux write UTF-8 names without the flag that says so."""
    try:
        return member.filename if member.flag_bits & _UTF8_NAME else member.filename.encode("cp437").decode()
    except UnicodeError:
        return member.filename
