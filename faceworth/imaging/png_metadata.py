"""Removing the metadata for which Pillow would reject a PNG with intact pixels."""

import io
import struct
import zlib
from collections.abc import Iterator

from PIL.PngImagePlugin import PngStream

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_HEADER = struct.Struct(">I4s")  # A chunk's length and type
_CHECKSUM_BYTES = 4
_ANCILLARY_BIT = 0x20  # Of the first letter of the type
_CONTEXTUAL_TYPES = (b"tRNS", b"acTL", b"fcTL", b"fdAT")  # Pillow can parse these only after the chunks before them.


def remove_invalid_png_metadata(data: bytes) -> bytes:
    """Return a PNG without the metadata chunks that are corrupt or exceed Pillow's limits, and other data as it is.

    Those limits, such as 1 MiB for an ICC profile, are process-wide and belong to the host program.
    """
    if not data.startswith(_SIGNATURE):
        return data
    parser = PngStream(io.BytesIO())
    view = memoryview(data)
    kept_parts = []
    kept_start = 0
    for chunk_type, start, stop in _list_chunks(data):
        is_metadata = chunk_type[0] & _ANCILLARY_BIT and chunk_type not in _CONTEXTUAL_TYPES
        if is_metadata and not _is_valid_chunk(parser, data[start:stop]):
            kept_parts.append(view[kept_start:start])
            kept_start = stop
    if not kept_parts:
        return data
    kept_parts.append(view[kept_start:])
    return b"".join(kept_parts)


def _list_chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Yield each chunk's type, start and stop."""
    start = len(_SIGNATURE)
    while start + _HEADER.size <= len(data):
        length, chunk_type = _HEADER.unpack_from(data, start)
        stop = start + _HEADER.size + length + _CHECKSUM_BYTES
        yield chunk_type, start, stop
        if chunk_type == b"IEND" or not chunk_type.isalpha():
            return
        start = stop


def _is_valid_chunk(parser: PngStream, chunk: bytes) -> bool:
    length, chunk_type = _HEADER.unpack_from(chunk)
    payload = chunk[_HEADER.size : -_CHECKSUM_BYTES]
    stored_checksum = int.from_bytes(chunk[-_CHECKSUM_BYTES:])
    if zlib.crc32(chunk_type + payload) != stored_checksum:
        return False
    parser.fp = io.BytesIO(payload)
    try:
        parser.call(chunk_type, 0, length)
    except Exception:  # Pillow raises many types, also for a chunk that it does not know and would ignore.
        return False
    return True
