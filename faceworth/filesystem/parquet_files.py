"""Parquet files with a checksum of all their bytes.

Parquet's own checksums omit the page headers and the footer. This one is a value in the footer's metadata, computed
while that value is zero, so every other reader can ignore it. Files of format 1 have none.
"""

from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from faceworth import filesystem
from faceworth.schemas.errors import CorruptFileError

_MARKER = b"faceworth-xxh3:"
_ZERO_CHECKSUM = b"0" * 16
# A Parquet file ends in its footer, the footer's length and a magic number.
_FOOTER_LENGTH_BYTES = 4
_MAGIC_BYTES = 4


def write_table(path: str, table: pa.Table, private: bool = False, **parquet_options: Any) -> None:
    """Write `table` atomically, with its checksum. With `private`, only its owner can read the file."""
    parquet_options.setdefault("compression", "zstd")
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, table.schema, **parquet_options) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"checksum": _MARKER + _ZERO_CHECKSUM})
    data = memoryview(sink.getvalue())
    checksum = xxhash.xxh3_64_hexdigest(data).encode()
    span = _find_checksum(data)
    assert span is not None
    with filesystem.open_atomic(path, private) as file:
        file.write(data[: span.start])
        file.write(checksum)
        file.write(data[span.stop :])


def read_table(path: str, columns: list[str] | None = None) -> pa.Table:
    """Read `columns`, or all. Raises CorruptFileError if the file differs from the one that was written."""
    data = filesystem.read_bytes(path)
    if not _has_valid_checksum(memoryview(data)):
        raise create_corruption_error(path)
    try:
        parquet_file = pq.ParquetFile(pa.BufferReader(data))
        table = parquet_file.read(columns, use_threads=False)
        return table.replace_schema_metadata()
    except (pa.ArrowException, OSError, UnicodeError):
        raise create_corruption_error(path) from None


def create_corruption_error(path: str) -> CorruptFileError:
    """Return the error for a corrupt file of a run, with its remedy."""
    return CorruptFileError(f"{path} is corrupt; delete it and rerun `faceworth label` to recompute it")


def is_intact(path: str) -> bool:
    """Return whether the file exists and passes its checksum."""
    try:
        read_table(path, [])
    except (FileNotFoundError, CorruptFileError):
        return False
    return True


def _find_checksum(data: memoryview) -> slice | None:
    """Return the range of the checksum's digits, or None if the footer has none."""
    trailer_size = _FOOTER_LENGTH_BYTES + _MAGIC_BYTES
    footer_size = int.from_bytes(data[-trailer_size:-_MAGIC_BYTES], "little")
    footer_start = max(len(data) - trailer_size - footer_size, 0)
    marker_index = bytes(data[footer_start:]).rfind(_MARKER)
    if marker_index < 0:
        return None
    start = footer_start + marker_index + len(_MARKER)
    return slice(start, start + len(_ZERO_CHECKSUM))


def _has_valid_checksum(data: memoryview) -> bool:
    """Return whether a file has the checksum of its bytes, or none at all."""
    span = _find_checksum(data)
    if span is None:
        return True
    hasher = xxhash.xxh3_64(data[: span.start])
    hasher.update(_ZERO_CHECKSUM)
    hasher.update(data[span.stop :])
    return hasher.hexdigest().encode() == bytes(data[span])
