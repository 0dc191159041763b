import csv
import hashlib
import random
import struct

import pytest

import faceworth
from faceworth import FaceworthError
from faceworth.readers.formats import recordio
from faceworth.readers.images import read_images
from faceworth.schemas.errors import CorruptRecordError
from tests.helpers import get_column, read_rows_by_id
from tests.readers.helpers import read_photos

MAGIC = struct.pack("<I", 0xCED7230A)
ONLY_FRAME, FIRST_FRAME, MIDDLE_FRAME, LAST_FRAME = range(4)
HEADER_SIZE = 32  # Of the frame and of its payload


def encode_record(subject, image):
    """Return a record as MXNet writes it: split into frames wherever the magic number occurs."""
    payload = struct.pack("<IfQQ", 0, subject, 0, 0) + image
    frames = payload.split(MAGIC)
    if len(frames) == 1:
        flags = [ONLY_FRAME]
    else:
        middle_flags = [MIDDLE_FRAME] * (len(frames) - 2)
        flags = [FIRST_FRAME, *middle_flags, LAST_FRAME]
    record = b""
    for flag, frame in zip(flags, frames, strict=True):
        padding = bytes(-len(frame) % 4)
        record += MAGIC + struct.pack("<I", flag << 29 | len(frame)) + frame + padding
    return record


def write_index(path, records):
    text = ""
    offset = 0
    for key, record in enumerate(records):
        text += f"{key}\t{offset}\n"
        offset += len(record)
    path.write_text(text)


@pytest.mark.parametrize("file_name", ["plain", "with_header"])
def test_files_written_by_mxnet_give_the_published_records(
    data_directory, real_models, tmp_path, monkeypatch, file_name
):
    monkeypatch.setattr(recordio, "RECORDS_PER_SPLIT", 17)
    directory = data_directory / "data/recordio" / file_name
    run = faceworth.label(
        directory, tmp_path, comparators=real_models["comparators"], references_per_subject=1, report=False
    )
    labels = read_rows_by_id(tmp_path).values()
    images = read_images([row["uri"] for row in labels])
    records = []
    for row, image in zip(labels, images, strict=True):
        records.append([row["sample_id"], row["subject"], hashlib.sha256(image).hexdigest()])
    _header, *expected_records = csv.reader(directory.with_suffix(".csv").read_text().splitlines())
    assert records == expected_records
    assert min(calibration.d_prime for calibration in run.calibration.values()) > 1.5
    assert faceworth.FaceDataset(tmp_path)[0][0].shape == (3, 112, 112)


def overwrite_frame(record):
    return b"x" * len(record)


def overwrite_image(record):
    return record[:HEADER_SIZE].ljust(len(record), b"x")


def truncate_record(record):
    return record[: HEADER_SIZE + 8]


@pytest.mark.parametrize(
    ("corrupt_record", "corrupt_key"), [(overwrite_frame, 7), (overwrite_image, 7), (truncate_record, 29)]
)
def test_corrupt_record_is_one_unreadable_row(dataset, corrupt_record, corrupt_key):
    records = [encode_record(int(photo.subject), photo.data) for photo in read_photos(dataset)]
    write_index(dataset.directory / "faces.idx", records)
    records[corrupt_key] = corrupt_record(records[corrupt_key])
    (dataset.directory / "faces.rec").write_bytes(b"".join(records))
    labels = dataset.label(dataset.directory / "faces.rec", references=[], report=True)
    expected_statuses = {str(key): "ok" for key in range(30)}
    expected_statuses[str(corrupt_key)] = "unreadable"
    assert get_column(labels, "status") == expected_statuses


def test_missing_index_is_an_error(dataset):
    (dataset.directory / "faces.rec").write_bytes(encode_record(0, b"x"))
    with pytest.raises(FaceworthError, match="faces.idx"):
        dataset.label(dataset.directory / "faces.rec")


def test_fuzzed_record_parses_or_raises_corrupt_record_error():
    generator = random.Random(0)
    corrupt_count = 0
    for subject in range(5000):
        frame_count = generator.randint(1, 4)
        image = MAGIC.join(generator.randbytes(4 * generator.randrange(4)) for _ in range(frame_count))
        record = encode_record(subject, image)
        assert recordio.parse_record(record + generator.randbytes(9)) == (str(subject), image)

        mutated_record = bytearray(record)
        for _ in range(generator.randint(1, 3)):
            value = generator.choice([0, 0x7F, 0xFF, generator.randrange(256)])
            mutated_record[generator.randrange(len(record))] = value
        length = generator.randrange(2 * len(record))  # Half of the records are also truncated.
        try:
            _, parsed_image = recordio.parse_record(bytes(mutated_record[:length]))
        except CorruptRecordError:
            corrupt_count += 1
        else:
            assert len(parsed_image) < len(record)
    assert 3850 < corrupt_count < 4100  # 3,966 with this seed
