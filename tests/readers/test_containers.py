"""Each container lists the subjects and yields the bytes of the directory that it was made from."""

import io
import json
import os
import pickle
import random
import struct
import tarfile
import zipfile
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from faceworth import FaceworthError
from faceworth.readers.images import read_images
from faceworth.readers.pair_set import read_pair_set


class UnseekableFile(io.FileIO):
    """zipfile then writes each member's sizes after its data."""

    def seek(self, *_):
        raise OSError


def write_zip(directory, images, compression=zipfile.ZIP_DEFLATED, open_file=io.FileIO):
    with open_file(directory / "faces.zip", "w") as file, zipfile.ZipFile(file, "w", compression) as archive:
        archive.writestr("__MACOSX/000/._0.png", b"")
        for subject, name, data in images:
            archive.writestr(f"{subject}/{name}", data)
    return directory / "faces.zip"


def write_tar(path, members):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, data in members:
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


def write_shards(directory, images, get_label=lambda subject: ("cls", subject)):
    """The keys restart in each shard, and the labels follow all images."""
    for index, rows in enumerate((images[:15], images[15:])):
        labels = [(f"{key}.{get_label(row[0])[0]}", get_label(row[0])[1].encode()) for key, row in enumerate(rows)]
        write_tar(
            directory / f"shards/{index}.tar", [*((f"{key}.png", row[2]) for key, row in enumerate(rows)), *labels]
        )
    return directory / "shards"


def write_parquet_shards(directory, images):
    (directory / "hub/data").mkdir(parents=True)
    for index, rows in enumerate((images[:15], images[15:])):
        table = pa.Table.from_pylist([{"image": {"bytes": data, "path": name}, "label": s} for s, name, data in rows])
        pq.write_table(table, directory / f"hub/data/train-{index}.parquet", row_group_size=4)
    return directory / "hub"


def write_list(directory, images, line, name="train.lst", header=""):
    lines = (line.format(index=i, subject=s, path=f"photos/{s}/{n}") + "\n" for i, (s, n, _) in enumerate(images))
    (directory / name).write_text(header + "".join(lines))
    return directory / name


WRITERS = {
    "zip": write_zip,
    "streamed zip": lambda *args: write_zip(*args, open_file=UnseekableFile),
    "stored zip": lambda *args: write_zip(*args, zipfile.ZIP_STORED),
    "stored and streamed zip": lambda *args: write_zip(*args, zipfile.ZIP_STORED, UnseekableFile),
    "shards": write_shards,
    "JSON labels": lambda *args: write_shards(*args, lambda subject: ("json", json.dumps({"Identity": subject}))),
    "Parquet": write_parquet_shards,
    "InsightFace list": lambda *args: write_list(*args, "0\t{path}\t{subject}"),
    "MXNet list": lambda *args: write_list(*args, "{index}\t{subject}\t{path}"),
    "list with spaces": lambda *args: write_list(*args, "{path} {subject}", "train.txt"),
    "usual names": lambda *args: write_list(*args, "{path},{subject},x", "m.csv", "File Name,identity,label\n"),
}


def read_directory(dataset):
    return [(path.parent.name, path.name, path.read_bytes()) for path in sorted(dataset.photos.glob("*/*"))]


def read_samples(dataset, path, **options):
    rows = list(dataset.list_samples(path, **options).values())
    return list(zip((row["subject"] for row in rows), read_images([row["uri"] for row in rows]), strict=True))


@pytest.mark.parametrize("name", WRITERS)
def test_container_has_the_subjects_and_bytes_of_the_directory(dataset, name):
    images = read_directory(dataset)
    assert read_samples(dataset, WRITERS[name](dataset.directory, images)) == [(s, data) for s, _, data in images]


def test_sample_without_a_subject_names_the_option_that_gives_it(dataset):
    shards = write_shards(
        dataset.directory, read_directory(dataset), lambda subject: ("json", f'{{"who": "{subject}"}}')
    )
    with pytest.raises(FaceworthError, match="0.png in .*0.tar has no subject.*--subject-field"):
        dataset.list_samples(shards)
    assert read_samples(dataset, shards, subject_field="who")[-1][0] == "005"


def test_corrupt_zip_member_is_one_error(dataset):
    images = read_directory(dataset)
    path = write_zip(dataset.directory, images, zipfile.ZIP_STORED)
    path.write_bytes(path.read_bytes().replace(images[3][2], images[3][2][::-1]))
    assert [index for index, (_, data) in enumerate(read_samples(dataset, path)) if isinstance(data, str)] == [3]


def test_impossible_size_in_a_tar_header_is_an_error(dataset):
    (member := tarfile.TarInfo("a/1.png")).size = 2**62
    (path := dataset.directory / "faces.tar").write_bytes(member.tobuf(tarfile.GNU_FORMAT) + bytes(2048))
    with pytest.raises(FaceworthError, match="not a valid tar"):
        dataset.list_samples(path)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.tar.xz", b"\xfd7zXZ\0", "xz -d"),
        ("a.npy", b"\x93NUMPY\1\0", "NumPy.*Parquet"),
        ("a.xlsx", b"PK\3\4" + bytes(26) + b"[Content_Types].xml", "xlsx.*CSV"),
        ("a.jsonl", b'{"uri": "a.jpg", "subject": "a"}', "JSON"),
    ],
)
def test_unsupported_format_is_named_with_its_conversion(dataset, name, data, message):
    (dataset.directory / name).write_bytes(data)
    with pytest.raises(FaceworthError, match=message):
        dataset.list_samples(dataset.directory / name)


def pickle_like_python_2(images, flags):
    strings = b"".join(b"T" + struct.pack("<i", len(image)) + image for image in images)
    return b"\x80\2](" + strings + b"e](" + b"".join(b"\x88" if flag else b"\x89" for flag in flags) + b"e\x86."


PICKLERS = [
    *(lambda *value, protocol=protocol: pickle.dumps(value, protocol) for protocol in (0, 2, 4, 5)),
    lambda images, flags: pickle.dumps(
        ([np.frombuffer(image, np.uint8)[:, None].copy() for image in images], flags), 4
    ),
    lambda images, flags: pickle.dumps((images, np.array(flags)), 2),
    lambda images, flags: pickle.dumps((images, list(np.array(flags))), 4),
    pickle_like_python_2,
]


@pytest.mark.parametrize("pickle_pairs", PICKLERS)
def test_bin_file_gives_its_images_and_connects_mated_ones(dataset, pickle_pairs):
    files = read_directory(dataset)
    images = [files[index][2] for index in (0, 1, 1, 2, 2, 5, 5, 6)]
    (path := dataset.directory / "lfw.bin").write_bytes(pickle_pairs(images, [True, True, False, True]))
    assert read_samples(dataset, path) == list(zip("00000555", images, strict=True))
    assert read_pair_set(str(path))[1] == [True, True, False, True]


def test_bin_file_runs_nothing_and_any_mutation_is_read_or_rejected(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    generator, path, read_count = random.Random(0), tmp_path / "a.bin", 0
    originals = [pickle.dumps(([Payload()] * 2, [True])), *(dump([b"ab" * 9, b"cd" * 9], [True]) for dump in PICKLERS)]
    for index in range(3000):
        data = bytearray(originals[index % len(originals)])
        for _ in range(min(index // len(originals), generator.randint(1, 3))):
            start = generator.randrange(len(data))
            data[start : start + generator.randint(0, 2)] = generator.randbytes(generator.randint(0, 2))
        path.write_bytes(data)
        with suppress(FaceworthError):
            read_count += len(list(read_images(read_pair_set(str(path))[0]["uri"].to_pylist()))) > 0
    assert 100 < read_count < 2900
    assert not (tmp_path / "executed").exists()
