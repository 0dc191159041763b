"""InsightFace's RecordIO files, read without extraction.

A record consists of frames. It is split into several wherever its payload contains the magic number. The payload is a
header, optional labels, and an encoded image. An index record has no image.
"""

import io
import math
import struct
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import batched
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from faceworth import filesystem
from faceworth.readers.archives import ArchiveFormat, format_member_uri
from faceworth.readers.reader import InputArgument, Reader, SplitStart
from faceworth.readers.tables import BATCH_ROWS
from faceworth.schemas.errors import CorruptRecordError, FaceworthError
from faceworth.schemas.job import Input, InputSplit, Job, PathRange
from faceworth.schemas.limits import MAX_IMAGE_BYTES
from faceworth.schemas.skipped_files import SkippedFiles, SkipReason

RECORDS_PER_SPLIT = 1 << 18  # About 2 GB of aligned crops, which one task lists

_SUFFIX = ".rec"
_STANDARD_FILE_NAME = "train.rec"  # In InsightFace's data sets, which are named after their directories
_SAMPLED_RECORD_COUNT = 48  # Enough that some corrupt records do not reject the index, at one request each
_MIN_LOCATED_FRACTION = 0.5  # A matching index locates more than this fraction of the sampled records.
_ROW_SCHEMA = pa.schema(dict.fromkeys(("sample_id", "uri", "subject", "change_token", "error"), pa.string()))

_MAGIC = struct.pack("<I", 0xCED7230A)
_FRAME_HEADER = struct.Struct("<4sI")  # The magic number, and a word with the continuation flag and the length
_FRAME_LENGTH_LIMIT = 1 << 29  # The length is in the lower 29 bits of that word.
_FRAME_ALIGNMENT = 4
_PAYLOAD_HEADER = struct.Struct("<IfQQ")  # The number of labels that follow, the label if that is 0, and two ids
_LABEL = struct.Struct("<f")
# The values of a frame's continuation flag
_ONLY_FRAME = 0
_FIRST_FRAME = 1
_MIDDLE_FRAME = 2
_LAST_FRAME = 3


class RecordIndex(NamedTuple):
    """The contents of an .idx file, sorted by offset."""

    keys: np.ndarray
    offsets: np.ndarray


class RecordIoFormat(ArchiveFormat):
    """Extracts the image from a record."""

    def parse_member(self, data: bytes) -> bytes:
        """Return the image of the record at the start of `data`. Raises CorruptRecordError."""
        _, image = parse_record(data)
        return image


class RecordIoReader(Reader):
    """Reads a .rec file with the .idx file beside it."""

    kind = "recordio"
    archive_format = RecordIoFormat(suffixes=(_SUFFIX,), has_aligned_crops=True)
    stores_crops = True

    @classmethod
    def detect_file(cls, argument: InputArgument) -> Input | None:
        """Return the input for a .rec file. Raises FaceworthError if its index is missing or does not match."""
        if not argument.is_file_with_suffix(_SUFFIX):
            return None
        sample_records(argument.path)
        default_name = argument.parent_name if argument.file_name == _STANDARD_FILE_NAME else argument.stem
        return argument.create_input(cls.kind, default_name)

    @classmethod
    def detect_directory(cls, argument: InputArgument) -> Input | None:
        """Return the input for the directory's train.rec, if it has one."""
        return cls.detect_file(replace(argument, path=f"{argument.path}/{_STANDARD_FILE_NAME}"))

    def list_auxiliary_files(self) -> list[str]:
        """Return the path of the index."""
        return [_get_index_path(self.source.path)]

    def list_split_starts(self) -> list[SplitStart]:
        """Return a start for every RECORDS_PER_SPLIT records."""
        record_count = len(read_index(self.source.path).keys)
        first_records = range(0, record_count, RECORDS_PER_SPLIT)
        return [SplitStart(self.source.path, first_record) for first_record in first_records]

    def list_rows(
        self, job: Job, split: InputSplit, path_range: PathRange, skipped: SkippedFiles
    ) -> Iterator[pa.Table]:
        """Yield a row for each record of `split` that is not an index record. A corrupt one has an `error`."""
        for batch in batched(_list_records(split, skipped), BATCH_ROWS):
            yield pa.Table.from_pylist(batch, _ROW_SCHEMA)

    def sample_crop_uris(self) -> list[str]:
        """Return the URIs of evenly spaced records."""
        return sample_records(self.source.path)


def parse_record(data: bytes) -> tuple[str, bytes]:
    """Return the subject and the image of the record at the start of `data`. Raises CorruptRecordError."""
    payload = _join_frames(data)
    if len(payload) < _PAYLOAD_HEADER.size:
        raise CorruptRecordError("corrupt record: truncated header")
    label_count, label, _, _ = _PAYLOAD_HEADER.unpack_from(payload)
    image_offset = _PAYLOAD_HEADER.size + label_count * _LABEL.size
    if len(payload) < image_offset:
        raise CorruptRecordError("corrupt record: truncated header")
    if label_count > 0:
        (label,) = _LABEL.unpack_from(payload, _PAYLOAD_HEADER.size)
    if not math.isfinite(label) or label != int(label):
        raise CorruptRecordError("corrupt record: the label is not an integer")
    return str(int(label)), payload[image_offset:]


def read_index(path: str) -> RecordIndex:
    """Return the index of the RecordIO file at `path`. Raises FaceworthError if it is missing or invalid."""
    index_path = _get_index_path(path)
    change_token = filesystem.get_change_token(index_path)
    if not change_token:
        raise FaceworthError(f"{path} needs its index, {index_path}")
    return _parse_index(index_path, change_token)


def sample_records(path: str) -> list[str]:
    """Return the URIs of evenly spaced records. Raises FaceworthError if the index does not locate them."""
    file_size = filesystem.get_file_size(path)
    starts = np.minimum(read_index(path).offsets, file_size)
    stops = np.append(starts[1:], np.uint64(file_size))
    sampled_indices = np.unique(np.linspace(0, len(starts) - 1, _SAMPLED_RECORD_COUNT, dtype=int))
    uris = []
    located_count = 0
    for start, stop in zip(starts[sampled_indices].tolist(), stops[sampled_indices].tolist(), strict=True):
        if start >= stop:
            continue
        uris.append(format_member_uri(path, start, stop - start))
        if filesystem.read_bytes(path, start, len(_MAGIC)) == _MAGIC:
            located_count += 1
    if located_count <= _MIN_LOCATED_FRACTION * len(uris):
        raise FaceworthError(f"{_get_index_path(path)} does not match {path}: its offsets are not those of records")
    return uris


def _get_index_path(path: str) -> str:
    return path[: -len(_SUFFIX)] + ".idx"


def _join_frames(data: bytes) -> bytes:
    """Return the payload of the record at the start of `data`."""
    frames: list[bytes] = []
    offset = 0
    while True:
        start = offset + _FRAME_HEADER.size
        if len(data) < start or not data.startswith(_MAGIC, offset):
            raise CorruptRecordError("corrupt record: the magic number is missing")
        _, flag_and_length = _FRAME_HEADER.unpack_from(data, offset)
        flag, length = divmod(flag_and_length, _FRAME_LENGTH_LIMIT)
        expected_flags = (_MIDDLE_FRAME, _LAST_FRAME) if frames else (_ONLY_FRAME, _FIRST_FRAME)
        stop = start + length
        if flag not in expected_flags or stop > len(data):
            raise CorruptRecordError("corrupt record: invalid length or continuation flag")
        frames.append(data[start:stop])
        if flag in (_ONLY_FRAME, _LAST_FRAME):
            return _MAGIC.join(frames)
        padding_length = -length % _FRAME_ALIGNMENT
        offset = stop + padding_length


def _list_records(split: InputSplit, skipped: SkippedFiles) -> Iterator[dict[str, str]]:
    path = split.path
    index = read_index(path)
    change_token = filesystem.get_change_token(path)
    file_size = filesystem.get_file_size(path)
    stop_record = split.first_record + RECORDS_PER_SPLIT
    keys = index.keys[split.first_record : stop_record].tolist()
    # A record ends where the next one starts, or at the end of the file.
    offsets = np.minimum(index.offsets[split.first_record : stop_record + 1], file_size).tolist()
    offsets.append(file_size)
    with filesystem.open_file(path) as file:
        for key, start, stop in zip(keys, offsets, offsets[1:], strict=False):
            uri = format_member_uri(path, start, stop - start)
            row = {"sample_id": str(key), "uri": uri, "change_token": change_token}
            try:
                subject, image = _read_record(file, start, stop)
            except CorruptRecordError as error:
                row["error"] = str(error)
            else:
                if not image:
                    skipped.add(SkipReason.INDEX_RECORD, str(key))
                    continue
                row["subject"] = subject
            yield row


def _read_record(file: IO[bytes], start: int, stop: int) -> tuple[str, bytes]:
    if file.tell() != start:
        file.seek(start)
    length = min(stop - start, MAX_IMAGE_BYTES)
    return parse_record(file.read(length))


@lru_cache(1)
def _parse_index(path: str, _change_token: str) -> RecordIndex:
    try:
        table = pyarrow.csv.read_csv(
            io.BytesIO(filesystem.read_bytes(path)),
            pyarrow.csv.ReadOptions(column_names=["key", "offset"]),
            pyarrow.csv.ParseOptions(delimiter="\t"),
            pyarrow.csv.ConvertOptions(column_types={"key": pa.int64(), "offset": pa.uint64()}, null_values=[]),
        )
    except pa.ArrowInvalid as error:
        raise FaceworthError(f"each line of {path} must be a key, a tab and an offset: {error}") from None
    table = table.sort_by("offset")
    return RecordIndex(table["key"].to_numpy(), table["offset"].to_numpy())
