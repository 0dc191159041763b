import csv
import hashlib
import random
import struct

import pytest

import faceworth
from faceworth import FaceworthError
from faceworth.readers.formats import recordio
from faceworth.readers.images import read_images
from tests.helpers import get_column, read_rows_by_id

MAGIC = struct.pack("<I", 0xCED7230A)


def encode_record(subject, image):
    """As MXNet writes it: split into frames wherever the magic number occurs."""
    frames = (struct.pack("<IfQQ", 0, subject, 0, 0) + image).split(MAGIC)
    flags = [0] if len(frames) == 1 else [1, *[2] * (len(frames) - 2), 3]
    return b"".join(
        MAGIC + struct.pack("<I", flag << 29 | len(frame)) + frame + bytes(-len(frame) % 4)
        for flag, frame in zip(flags, frames, strict=True)
    )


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
    actual = [
        [r["sample_id"], r["subject"], hashlib.sha256(i).hexdigest()] for r, i in zip(labels, images, strict=True)
    ]
    assert actual == list(csv.reader(directory.with_suffix(".csv").read_text().splitlines()))[1:]
    assert min(calibration.d_prime for calibration in run.calibration.values()) > 1.5
    assert faceworth.FaceDataset(tmp_path)[0][0].shape == (3, 112, 112)


@pytest.mark.parametrize("corruption", ["frame", "image", "end"])
def test_corrupt_record_is_one_unreadable_row(dataset, corruption):
    records = [
        encode_record(int(path.parent.name), path.read_bytes()) for path in sorted(dataset.photos.glob("*/*.png"))
    ]
    (dataset.directory / "faces.idx").write_text("".join(f"{n}\t{sum(map(len, records[:n]))}\n" for n in range(30)))
    index, start = {"frame": (7, 0), "image": (7, 32), "end": (29, 0)}[corruption]
    records[index] = (
        records[index][:40] if corruption == "end" else records[index][:start].ljust(len(records[index]), b"x")
    )
    (dataset.directory / "faces.rec").write_bytes(b"".join(records))
    statuses = get_column(dataset.label(dataset.directory / "faces.rec", references=[], report=True), "status")
    assert statuses == {str(n): "unreadable" if n == index else "ok" for n in range(30)}


def test_missing_index_is_an_error(dataset):
    (dataset.directory / "faces.rec").write_bytes(encode_record(0, b"x"))
    with pytest.raises(FaceworthError, match="faces.idx"):
        dataset.label(dataset.directory / "faces.rec")


def test_fuzzed_record_parses_or_raises_corrupt_record_error():
    generator, corrupt_count = random.Random(0), 0
    for subject in range(5000):
        image = MAGIC.join(generator.randbytes(4 * generator.randrange(4)) for _ in range(generator.randint(1, 4)))
        data = bytearray(encode_record(subject, image))
        assert recordio.parse_record(bytes(data) + generator.randbytes(9)) == (str(subject), image)
        for _ in range(generator.randint(1, 3)):
            data[generator.randrange(len(data))] = generator.choice([0, 0x7F, 0xFF, generator.randrange(256)])
        try:
            assert len(recordio.parse_record(bytes(data[: generator.randrange(2 * len(data))]))[1]) < len(data)
        except recordio.CorruptRecordError:
            corrupt_count += 1
    assert 1000 < corrupt_count < 5000
