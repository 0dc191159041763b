"""Zip archives, read without extraction."""

import bz2
import struct
import zipfile
import zlib
from collections.abc import Iterator
from itertools import batched
from typing import NamedTuple

import pyarrow as pa

from faceworth import filesystem
from faceworth.readers.archives import ArchiveFormat, format_member_uri
from faceworth.readers.enclosing_directory import create_archive_input, find_enclosing_directory
from faceworth.readers.image_trees import BATCH_FILE_COUNT, ImageTreeReader
from faceworth.readers.layouts import is_hidden_path, is_image_name
from faceworth.readers.reader import InputArgument
from faceworth.schemas.errors import CorruptRecordError, FaceworthError
from faceworth.schemas.job import Input, PathRange
from faceworth.schemas.limits import FILE_TOO_LARGE, MAX_IMAGE_BYTES
from faceworth.schemas.skipped_files import SkippedFiles, SkipReason

# The signature, flags, method, CRC-32, compressed size, length of the name and length of the extra field
_LOCAL_HEADER = struct.Struct("<4s2xHH4xII4xHH")
_HEADER_SIGNATURE = b"PK\3\4"
_DESCRIPTOR_SIGNATURE = b"PK\7\10"
_ENCRYPTED_FLAG = 1
_DESCRIPTOR_FLAG = 1 << 3  # The checksum and the sizes are in a descriptor after the data.
_UTF8_NAME_FLAG = 1 << 11
_SUPPORTED_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2)


class ZipImage(NamedTuple):
    """An image in a zip archive. One with an `error` is not to be read."""

    name: str
    uri: str
    error: str | None


class ZipFormat(ArchiveFormat):
    """Decompresses a member from its own bytes. `zipfile` would first read the archive's whole directory."""

    def parse_member(self, data: bytes) -> bytes:
        """Return the contents of the member whose local header starts `data`. Raises CorruptRecordError."""
        try:
            signature, flags, method, checksum, size, name_length, extra_length = _LOCAL_HEADER.unpack_from(data)
            body = data[_LOCAL_HEADER.size + name_length + extra_length :]
            if method == zipfile.ZIP_STORED:
                contents, descriptor = _split_stored_body(body, flags, size)
            else:
                contents, descriptor = _decompress_body(body, method)
            if flags & _DESCRIPTOR_FLAG:
                (checksum,) = struct.unpack_from("<I", descriptor.removeprefix(_DESCRIPTOR_SIGNATURE))
        except (struct.error, zlib.error, OSError) as error:
            raise CorruptRecordError(f"corrupt zip member: {error}") from None
        if signature != _HEADER_SIGNATURE or zlib.crc32(contents) != checksum:
            raise CorruptRecordError("corrupt zip member: it fails its checksum")
        return contents


class ZipReader(ImageTreeReader):
    """Reads a zip archive like the directory that it was made from."""

    kind = "zip"
    archive_format = ZipFormat(suffixes=(".zip",))

    @classmethod
    def detect_file(cls, argument: InputArgument) -> Input | None:
        """Return the input for a .zip file. Raises FaceworthError if it contains no images."""
        if not argument.is_file_with_suffix(".zip"):
            return None
        archive = create_archive_input(argument, cls.kind, argument.stem)
        source = cls(archive, argument.options).resolve_layout()
        if source is None:
            raise FaceworthError(
                f"{argument.path} contains no images; if it has other archives or a manifest, extract it"
            )
        return source

    def list_image_files(self, path_range: PathRange, skipped: SkippedFiles) -> Iterator[pa.Table]:
        """Yield all images, in the order of the archive."""
        change_token = filesystem.get_change_token(self.source.path)
        for batch in batched(list_zip_images(self.source, skipped), BATCH_FILE_COUNT):
            columns = {
                "sample_id": [image.name for image in batch],
                "uri": [image.uri for image in batch],
                "change_token": [change_token] * len(batch),
                "error": pa.array([image.error for image in batch], pa.string()),
            }
            yield pa.table(columns)


def list_zip_images(source: Input, skipped: SkippedFiles) -> Iterator[ZipImage]:
    """Yield the images in the order of the archive, and count its other files. Raises FaceworthError."""
    images = []
    for member, uri in _list_members(source.path):
        name = _decode_name(member).replace("\\", "/").removeprefix("./")
        if not name or name.endswith("/"):
            continue
        if is_hidden_path(name):
            skipped.add(SkipReason.HIDDEN, name)
        elif not is_image_name(name):
            skipped.add(SkipReason.NOT_AN_IMAGE, name)
        else:
            _validate_method(source.path, member)
            error = FILE_TOO_LARGE if member.file_size > MAX_IMAGE_BYTES else None
            images.append(ZipImage(name, uri, error))
    prefix = find_enclosing_directory(source, [image.name for image in images])
    for image in images:
        yield ZipImage(image.name.removeprefix(prefix), image.uri, image.error)


def _split_stored_body(body: bytes, flags: int, size: int) -> tuple[bytes, bytes]:
    """Return an uncompressed member's contents and the bytes that follow them."""
    if flags & _DESCRIPTOR_FLAG:
        size = body.rfind(_DESCRIPTOR_SIGNATURE)
    return body[:size], body[size:]


def _decompress_body(body: bytes, method: int) -> tuple[bytes, bytes]:
    """Return a compressed member's contents and the bytes that follow them."""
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
            offsets = [member.header_offset for member in members]
            offsets.append(archive.start_dir)
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError) as error:
        raise FaceworthError(f"{path} is not a valid zip file: {error}") from None
    for member, next_offset in zip(members, offsets[1:], strict=True):
        yield member, format_member_uri(path, member.header_offset, next_offset - member.header_offset)


def _validate_method(path: str, member: zipfile.ZipInfo) -> None:
    """Raise FaceworthError if `ZipFormat` cannot decompress `member`."""
    if member.flag_bits & _ENCRYPTED_FLAG:
        cause = "is encrypted"
    elif member.compress_type not in _SUPPORTED_METHODS:
        cause = "is not compressed with deflate or bzip2"
    else:
        return
    raise FaceworthError(f"{member.filename} in {path} {cause}; extract the archive, and pass the directory")


def _decode_name(member: zipfile.ZipInfo) -> str:
    """Return the member's name, as UTF-8 if that is valid. macOS and Linux write UTF-8 without setting its flag."""
    if member.flag_bits & _UTF8_NAME_FLAG:
        return member.filename
    try:
        return member.filename.encode("cp437").decode()
    except UnicodeError:
        return member.filename
