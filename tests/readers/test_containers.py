"""Each container lists the subjects and yields the bytes of the directory that it was made from."""

import io
import json
import os
import pickle
import random
import shutil
import struct
import tarfile
import zipfile
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import faceworth
from faceworth import FaceworthError, filesystem
from faceworth.readers.formats.pair_set import read_pair_set
from faceworth.readers.formats.zip_archive import list_zip_images
from faceworth.readers.images import read_images
from faceworth.readers.tar_files import list_tar_members
from faceworth.schemas.job import Input
from faceworth.schemas.skipped_files import SkippedFiles, SkipReason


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


def write_shards_with_classes(directory, images):
    members = []
    for key, (subject, _, data) in enumerate(images):
        fields = {"person_id": subject, "label": key}
        members += [(f"{key}.png", data), (f"{key}.cls", b"%d" % key), (f"{key}.json", json.dumps(fields).encode())]
    return write_tar(directory / "faces.tar", members)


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
    "JSON subjects and other classes": write_shards_with_classes,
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


def write_archive(path, members):
    if path.suffix == ".tar":
        return write_tar(path, members)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members:
            archive.writestr(name, data)
    return path


@pytest.mark.parametrize("file_name", ["faces.zip", "faces.tar"])
@pytest.mark.parametrize(
    ("prefix", "names"),
    [
        ("photos/", ["a/1.png", "ab/1.png"]),
        ("./home/user/photos/", ["a/1.png", "b/1.png"]),
        ("faces/", ["train/a/1.png", "train/b/1.png"]),
        ("photos/", ["a/1.png", "a/2.png"]),
        ("", ["a/1.png", "a/2.png"]),
        ("", ["test/a/1.png", "train/b/1.png"]),
    ],
)
def test_enclosing_directory_is_no_part_of_ids_and_subjects(dataset, file_name, prefix, names):
    members = [("README.txt", b"text"), *((prefix + name, b"image") for name in names)]
    rows = dataset.list_samples(write_archive(dataset.directory / file_name, members))
    assert {name: row["subject"] for name, row in rows.items()} == {name: name.rpartition("/")[0] for name in names}


def test_rerun_keeps_stored_ids_that_include_the_enclosing_directory(dataset, monkeypatch, pop_embedded_counts):
    archive = shutil.make_archive(dataset.directory / "faces", "zip", dataset.directory, "photos")
    with monkeypatch.context() as patch:  # As the first releases did
        patch.setattr("faceworth.readers.inputs.can_strip_enclosing_directory", lambda *_: False)
        dataset.label(archive)
    assert pop_embedded_counts() == {"tiny": 30}
    assert dataset.label(archive, scale="minmax")["photos/000/1.png"]["subject"] == "photos/000"
    assert not pop_embedded_counts()


def test_every_member_is_a_sample_a_label_or_counted(tmp_path):
    members = [(name, b"1") for name in ("a/1.png", "a/1.cls", "a/1.txt", "a/.2.png", "__MACOSX/a/3.png")]
    skipped = SkippedFiles()
    source = Input("faces", str(write_archive(tmp_path / "faces.zip", [("a/", b""), *members])), "zip")
    assert [image.name for image in list_zip_images(source, skipped)] == ["a/1.png"]
    assert skipped.counts == {SkipReason.HIDDEN: 2, SkipReason.NOT_AN_IMAGE: 2}

    skipped = SkippedFiles()
    source = Input("faces", str(write_tar(tmp_path / "faces.tar", members)), "webdataset")
    with tarfile.open(source.path, "a") as archive:
        for name, member_type in (("a", tarfile.DIRTYPE), ("a/4.png", tarfile.SYMTYPE), ("a/5.png", tarfile.LNKTYPE)):
            member = tarfile.TarInfo(name)
            member.type = member_type
            archive.addfile(member)
    assert [member.name for member in list_tar_members(source.path, skipped)] == ["a/1.png", "a/1.cls"]
    assert skipped.counts == {SkipReason.HIDDEN: 2, SkipReason.NOT_AN_IMAGE: 1, SkipReason.NOT_A_REGULAR_FILE: 2}


def test_zip_member_over_the_size_limit_has_that_error_without_being_read(dataset, monkeypatch):
    monkeypatch.setattr("faceworth.readers.formats.zip_archive.MAX_IMAGE_BYTES", 1000)
    members = [("a/1.png", bytes(1000)), ("b/1.png", bytes(1001))]
    rows = dataset.list_samples(write_archive(dataset.directory / "faces.zip", members))
    assert [row["error"] for row in rows.values()] == [None, "larger than the limit of 1024 MiB"]
    # The same cause if the archive's directory understates the size
    assert list(read_images([row["uri"] for row in rows.values()])) == [bytes(1000), rows["b/1.png"]["error"]]


def write_gzipped_tar(directory, images):
    return shutil.make_archive(directory / "faces", "gztar", directory / "photos")


@pytest.mark.parametrize(("write_container", "unit_count"), [(write_parquet_shards, 8), (write_gzipped_tar, 1)])
def test_shuffled_dataset_extracts_each_unit_once(dataset, monkeypatch, write_container, unit_count):
    """A unit is a row group or a gzipped file. Each read of one opens its file."""
    dataset.label()
    expected = sorted(crop.numpy().tobytes() for crop, _ in faceworth.FaceDataset(dataset.output_directory))
    container = write_container(dataset.directory, read_directory(dataset))
    dataset.label(container, dataset.directory / "from container")
    opened_paths = []
    open_file = filesystem.open_file
    temporary_directory = dataset.directory / "temporary"
    temporary_directory.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary_directory))
    monkeypatch.setattr(filesystem, "open_file", lambda path: opened_paths.append(path) or open_file(path))

    items = faceworth.FaceDataset(dataset.directory / "from container")
    for epoch_items in (items, pickle.loads(pickle.dumps(items))):  # A DataLoader's worker has such a copy.
        indices = random.Random(0).sample(range(len(items)), len(items))
        assert sorted(epoch_items[index][0].numpy().tobytes() for index in indices) == expected
    assert sum(path.startswith(str(container)) for path in opened_paths) == unit_count
    assert list(temporary_directory.glob("*/*"))
    del items
    assert not list(temporary_directory.iterdir())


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
