"""InsightFace's RecordIO files, read without extraction."""

import io
import math
import struct
from collections.abc import Iterator
from functools import lru_cache
from itertools import batched
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.csv

from faceworth import filesystem
from faceworth.readers.tables import BATCH_ROWS
from faceworth.schemas.errors import CorruptRecordError, FaceworthError
from faceworth.schemas.limits import MAX_IMAGE_BYTES
from faceworth.schemas.skipped_files import SkippedFiles, SkipReason

RECORDS_PER_SPLIT = 1 << 18
_SAMPLED_RECORD_COUNT = 48
_MAGIC = struct.pack("<I", 0xCED7230A)
_HEADER = struct.Struct("<IfQQ")
_COMPLETE, _FIRST, _MIDDLE, _LAST = range(4)  # A frame's continuation flag


def parse_record(data: bytes) -> tuple[str, bytes]:
    """Return the subject and the image of the record at the start of `data`. Index records have no image."""
    frames: list[bytes] = []
    offset = 0
    while True:
        if data[offset : offset + 4] != _MAGIC or len(data) < offset + 8:
            raise CorruptRecordError("corrupt record: the magic number is missing")
        flag, length = divmod(int.from_bytes(data[offset + 4 : offset + 8], "little"), 1 << 29)
        if flag not in ((_MIDDLE, _LAST) if frames else (_COMPLETE, _FIRST)) or offset + 8 + length > len(data):
            raise CorruptRecordError("corrupt record: invalid length or continuation flag")
        frames.append(data[offset + 8 : offset + 8 + length])
        offset += 8 + length + -length % 4
        if flag in (_COMPLETE, _LAST):
            break
    payload = _MAGIC.join(frames)  # A record is split into frames wherever it contains the magic number.
    label_count, label, _, _ = _HEADER.unpack_from(payload.ljust(_HEADER.size, b"\0"))
    if len(payload) < _HEADER.size + 4 * label_count:
        raise CorruptRecordError("corrupt record: truncated header")
    if label_count:
        (label,) = struct.unpack_from("<f", payload, _HEADER.size)
    if not (math.isfinite(label) and label == int(label)):
        raise CorruptRecordError("corrupt record: the label is not an integer")
    return str(int(label)), payload[_HEADER.size + 4 * label_count :]


def read_index(path: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the keys and offsets of the RecordIO file at `path`, sorted by offset."""
    index_path = path[: -len(".rec")] + ".idx"
    change_token = filesystem.get_change_token(index_path)
    if not change_token:
        raise FaceworthError(f"{path} needs its index, {index_path}")
    return _parse_index(index_path, change_token)


def sample_records(path: str) -> list[str]:
    """Return the URIs of records from all over the file. Raises FaceworthError if the index does not locate them."""
    size = filesystem.get_file_size(path)
    bounds = np.append(np.minimum(read_index(path)[1], size), np.uint64(size))
    indices = np.unique(np.linspace(0, len(bounds) - 2, _SAMPLED_RECORD_COUNT, dtype=int))
    spans = [(start, stop) for start, stop in zip(bounds[indices], bounds[indices + 1], strict=True) if start < stop]
    if 2 * sum(filesystem.read_bytes(path, int(start), len(_MAGIC)) == _MAGIC for start, _ in spans) <= len(spans):
        raise FaceworthError(f"{path[: -len('.rec')]}.idx does not match {path}: its offsets are not those of records")
    return [f"{path}#{start}:{stop - start}" for start, stop in spans]


def list_records(path: str, first_record: int, skipped: SkippedFiles) -> Iterator[pa.Table]:
    """List the samples among RECORDS_PER_SPLIT records from `first_record` on, and count the other records."""
    schema = pa.schema(dict.fromkeys(("sample_id", "uri", "subject", "change_token", "error"), pa.string()))
    for batch in batched(_list_rows(path, first_record, skipped), BATCH_ROWS):
        yield pa.Table.from_pylist(batch, schema)


def _list_rows(path: str, first_record: int, skipped: SkippedFiles) -> Iterator[dict[str, str]]:
    keys, offsets = read_index(path)
    stop = first_record + RECORDS_PER_SPLIT
    change_token = filesystem.get_change_token(path)
    file_size = filesystem.get_file_size(path)
    bounds = [*np.minimum(offsets[first_record : stop + 1], file_size).tolist(), file_size]
    with filesystem.open_file(path) as file:
        for key, start, end in zip(keys[first_record:stop].tolist(), bounds, bounds[1:], strict=False):
            columns = _read_subject_or_error(file, start, end)
            if columns:
                yield {
                    "sample_id": str(key),
                    "uri": f"{path}#{start}:{end - start}",
                    "change_token": change_token,
                } | columns
            else:
                skipped.add(SkipReason.INDEX_RECORD, str(key))


@lru_cache(1)
def _parse_index(path: str, _change_token: str) -> tuple[np.ndarray, np.ndarray]:
    try:
        table = pyarrow.csv.read_csv(
            io.BytesIO(filesystem.read_bytes(path)),
            pyarrow.csv.ReadOptions(column_names=["key", "offset"]),
            pyarrow.csv.ParseOptions(delimiter="\t"),
            pyarrow.csv.ConvertOptions(column_types={"key": pa.int64(), "offset": pa.uint64()}, null_values=[]),
        ).sort_by("offset")
    except pa.ArrowInvalid as error:
        raise FaceworthError(f"each line of {path} must be a key, a tab and an offset: {error}") from None
    return table["key"].to_numpy(), table["offset"].to_numpy()


def _read_subject_or_error(file: IO[bytes], start: int, end: int) -> dict[str, str]:
    """Return no columns for an index record."""
    if file.tell() != start:
        file.seek(start)
    try:
        subject, image = parse_record(file.read(min(end - start, MAX_IMAGE_BYTES)))
    except CorruptRecordError as error:
        return {"error": str(error)}
    return {"subject": subject} if image else {}
