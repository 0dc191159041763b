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


def write_table(path: str, table: pa.Table, private: bool = False, **parquet_options: Any) -> None:
    """Write `table` atomically, with its checksum. With `private`, only its owner can read the file."""
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, table.schema, **{"compression": "zstd", **parquet_options}) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"checksum": _MARKER + _ZERO_CHECKSUM})
    data = memoryview(sink.getvalue())
    offset = _find_checksum(data)
    with filesystem.open_atomic(path, private) as file:
        file.writelines([data[:offset], xxhash.xxh3_64_hexdigest(data).encode(), data[offset + len(_ZERO_CHECKSUM) :]])


def read_table(path: str, columns: list[str] | None = None) -> pa.Table:
    """Read `columns`, or all. Raises CorruptFileError if the file differs from the one that was written."""
    data = filesystem.read_bytes(path)
    try:
        if _has_valid_checksum(memoryview(data)):
            return pq.ParquetFile(pa.BufferReader(data)).read(columns, use_threads=False).replace_schema_metadata()
    except (pa.ArrowException, OSError, UnicodeError):
        pass
    raise create_corruption_error(path)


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


def _find_checksum(data: memoryview) -> int:
    """Return the offset of the checksum's digits, or 0 if the footer has none."""
    start = max(len(data) - 8 - int.from_bytes(data[-8:-4], "little"), 0)
    index = bytes(data[start:]).rfind(_MARKER)
    return 0 if index < 0 else start + index + len(_MARKER)


def _has_valid_checksum(data: memoryview) -> bool:
    offset = _find_checksum(data)
    if not offset:
        return True
    stop = offset + len(_ZERO_CHECKSUM)
    checksum = xxhash.xxh3_64(data[:offset])
    checksum.update(_ZERO_CHECKSUM)
    checksum.update(data[stop:])
    return checksum.hexdigest().encode() == bytes(data[offset:stop])
