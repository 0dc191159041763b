"""Each container lists the subjects and yields the bytes of the directory that it was made from."""

import io
import json
import pickle
import random
import shutil
import tarfile
import zipfile
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import faceworth
from faceworth import FaceworthError, filesystem
from faceworth.readers.formats.zip_archive import list_zip_images
from faceworth.readers.images import read_images
from faceworth.readers.tar_files import list_tar_members
from faceworth.schemas.job import Input
from faceworth.schemas.skipped_files import SkippedFiles, SkipReason
from tests.helpers import get_column
from tests.readers.helpers import read_photos, read_samples, write_tar

PHOTOS_PER_SHARD = 15
MIXED_MEMBERS = [(name, b"1") for name in ("a/1.png", "a/1.cls", "a/1.txt", "a/.2.png", "__MACOSX/a/3.png")]


class UnseekableFile(io.FileIO):
    """A file into which zipfile writes each member's sizes after its data."""

    def seek(self, *_):
        raise OSError


def write_zip(directory, photos, compression=zipfile.ZIP_DEFLATED, file_type=io.FileIO):
    path = directory / "faces.zip"
    with file_type(path, "w") as file, zipfile.ZipFile(file, "w", compression) as archive:
        archive.writestr("__MACOSX/000/._0.png", b"")
        for photo in photos:
            archive.writestr(f"{photo.subject}/{photo.file_name}", photo.data)
    return path


def write_archive(path, members):
    if path.suffix == ".tar":
        return write_tar(path, members)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members:
            archive.writestr(name, data)
    return path


def split_into_shards(photos):
    return [photos[:PHOTOS_PER_SHARD], photos[PHOTOS_PER_SHARD:]]


def write_shards(directory, photos, json_field=None):
    """Write shards whose keys restart, and whose labels follow all images. Without `json_field` they are .cls."""
    for shard_index, shard_photos in enumerate(split_into_shards(photos)):
        images = []
        labels = []
        for key, photo in enumerate(shard_photos):
            images.append((f"{key}.png", photo.data))
            if json_field:
                labels.append((f"{key}.json", json.dumps({json_field: photo.subject}).encode()))
            else:
                labels.append((f"{key}.cls", photo.subject.encode()))
        write_tar(directory / f"shards/{shard_index}.tar", images + labels)
    return directory / "shards"


def write_shard_with_classes(directory, photos):
    members = []
    for key, photo in enumerate(photos):
        fields = {"person_id": photo.subject, "label": key}
        members.append((f"{key}.png", photo.data))
        members.append((f"{key}.cls", str(key).encode()))
        members.append((f"{key}.json", json.dumps(fields).encode()))
    return write_tar(directory / "faces.tar", members)


def write_gzipped_tar(directory, _photos):
    return shutil.make_archive(directory / "faces", "gztar", directory / "photos")


def write_parquet_shards(directory, photos):
    (directory / "hub/data").mkdir(parents=True)
    for shard_index, shard_photos in enumerate(split_into_shards(photos)):
        rows = []
        for photo in shard_photos:
            rows.append({"image": {"bytes": photo.data, "path": photo.file_name}, "label": photo.subject})
        path = directory / f"hub/data/train-{shard_index}.parquet"
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=4)
    return directory / "hub"


def write_list(directory, photos, line_format, file_name="train.lst", header=""):
    text = header
    for index, photo in enumerate(photos):
        image_path = f"photos/{photo.subject}/{photo.file_name}"
        text += line_format.format(index=index, subject=photo.subject, path=image_path) + "\n"
    path = directory / file_name
    path.write_text(text)
    return path


WRITERS = {
    "zip": write_zip,
    "streamed zip": partial(write_zip, file_type=UnseekableFile),
    "stored zip": partial(write_zip, compression=zipfile.ZIP_STORED),
    "stored and streamed zip": partial(write_zip, compression=zipfile.ZIP_STORED, file_type=UnseekableFile),
    "shards": write_shards,
    "JSON labels": partial(write_shards, json_field="Identity"),
    "JSON subjects and other classes": write_shard_with_classes,
    "Parquet": write_parquet_shards,
    "InsightFace list": partial(write_list, line_format="0\t{path}\t{subject}"),
    "MXNet list": partial(write_list, line_format="{index}\t{subject}\t{path}"),
    "list with spaces": partial(write_list, line_format="{path} {subject}", file_name="train.txt"),
    "column aliases": partial(
        write_list, line_format="{path},{subject},x", file_name="m.csv", header="File Name,identity,label\n"
    ),
}


@pytest.mark.parametrize("container_name", WRITERS)
def test_container_has_the_subjects_and_bytes_of_the_directory(dataset, container_name):
    photos = read_photos(dataset)
    path = WRITERS[container_name](dataset.directory, photos)
    assert read_samples(dataset, path) == [(photo.subject, photo.data) for photo in photos]


def test_sample_without_a_subject_names_the_option_that_gives_it(dataset):
    photos = read_photos(dataset)
    shards = write_shards(dataset.directory, photos, json_field="who")
    with pytest.raises(FaceworthError, match="0.png in .*0.tar has no subject.*--subject-field"):
        dataset.list_samples(shards)
    assert read_samples(dataset, shards, subject_field="who") == [(photo.subject, photo.data) for photo in photos]


def test_corrupt_zip_member_is_one_error(dataset):
    photos = read_photos(dataset)
    path = write_zip(dataset.directory, photos, zipfile.ZIP_STORED)
    image = photos[3].data
    path.write_bytes(path.read_bytes().replace(image, image[::-1]))
    results = [result for _, result in read_samples(dataset, path)]
    assert [index for index, result in enumerate(results) if isinstance(result, str)] == [3]


@pytest.mark.parametrize("file_name", ["faces.zip", "faces.tar"])
@pytest.mark.parametrize(
    ("prefix", "sample_ids"),
    [
        ("photos/", ["a/1.png", "ab/1.png"]),
        ("./home/user/photos/", ["a/1.png", "b/1.png"]),
        ("faces/", ["train/a/1.png", "train/b/1.png"]),
        ("photos/", ["a/1.png", "a/2.png"]),
        ("", ["a/1.png", "a/2.png"]),
        ("", ["test/a/1.png", "train/b/1.png"]),
    ],
)
def test_enclosing_directory_is_no_part_of_ids_and_subjects(dataset, file_name, prefix, sample_ids):
    images = [(prefix + sample_id, b"image") for sample_id in sample_ids]
    path = write_archive(dataset.directory / file_name, [("README.txt", b"text"), *images])
    expected_subjects = {sample_id: sample_id.rpartition("/")[0] for sample_id in sample_ids}
    assert get_column(dataset.list_samples(path), "subject") == expected_subjects


def test_rerun_keeps_stored_ids_that_include_the_enclosing_directory(dataset, monkeypatch, pop_embedded_counts):
    archive = shutil.make_archive(dataset.directory / "faces", "zip", dataset.directory, "photos")
    with monkeypatch.context() as patch:  # As the first releases did
        patch.setattr("faceworth.readers.inputs.can_strip_enclosing_directory", lambda *_: False)
        dataset.label(archive)
    assert pop_embedded_counts() == {"tiny": 30}
    labels = dataset.label(archive, scale="minmax")
    assert labels["photos/000/1.png"]["subject"] == "photos/000"
    assert not pop_embedded_counts()


def test_every_zip_member_is_a_sample_or_counted(tmp_path):
    path = write_archive(tmp_path / "faces.zip", [("a/", b""), *MIXED_MEMBERS])
    skipped = SkippedFiles()
    images = list_zip_images(Input("faces", str(path), "zip"), skipped)
    assert [image.name for image in images] == ["a/1.png"]
    assert skipped.counts == {SkipReason.HIDDEN: 2, SkipReason.NOT_AN_IMAGE: 2}


def test_every_tar_member_is_a_sample_a_label_or_counted(dataset):
    path = write_tar(dataset.directory / "faces.tar", MIXED_MEMBERS)
    with tarfile.open(path, "a") as archive:
        for name, member_type in (("a", tarfile.DIRTYPE), ("a/4.png", tarfile.SYMTYPE), ("a/5.png", tarfile.LNKTYPE)):
            member = tarfile.TarInfo(name)
            member.type = member_type
            archive.addfile(member)
    assert list(dataset.list_samples(path)) == ["a/1.png"]
    skipped = SkippedFiles()
    assert [member.name for member in list_tar_members(str(path), skipped)] == ["a/1.png", "a/1.cls"]
    assert skipped.counts == {SkipReason.HIDDEN: 2, SkipReason.NOT_AN_IMAGE: 1, SkipReason.NOT_A_REGULAR_FILE: 2}


def test_zip_member_over_the_size_limit_has_that_error_without_being_read(dataset, monkeypatch):
    monkeypatch.setattr("faceworth.readers.formats.zip_archive.MAX_IMAGE_BYTES", 1000)
    members = [("a/1.png", bytes(1000)), ("b/1.png", bytes(1001))]
    rows = dataset.list_samples(write_archive(dataset.directory / "faces.zip", members)).values()
    expected_error = "larger than the limit of 1024 MiB"
    assert [row["error"] for row in rows] == [None, expected_error]
    # Reading gives the same cause, in case the archive's directory understates the size.
    assert list(read_images([row["uri"] for row in rows])) == [bytes(1000), expected_error]


def read_shuffled_crops(face_dataset):
    """Read every crop in random order, and return their sorted bytes."""
    indices = random.Random(0).sample(range(len(face_dataset)), len(face_dataset))
    crops = []
    for index in indices:
        crop, _ = face_dataset[index]
        crops.append(crop.numpy().tobytes())
    return sorted(crops)


@pytest.mark.parametrize(("write_container", "unit_count"), [(write_parquet_shards, 8), (write_gzipped_tar, 1)])
def test_shuffled_dataset_extracts_each_unit_once(dataset, monkeypatch, write_container, unit_count):
    """A unit is a row group or a gzipped file. Each read of one opens its file."""
    dataset.label()
    expected_crops = sorted(crop.numpy().tobytes() for crop, _ in faceworth.FaceDataset(dataset.output_directory))
    container = write_container(dataset.directory, read_photos(dataset))
    output_directory = dataset.directory / "from container"
    dataset.label(container, output_directory)

    opened_paths = []
    open_file = filesystem.open_file

    def record_and_open_file(path):
        opened_paths.append(path)
        return open_file(path)

    temporary_directory = dataset.directory / "temporary"
    temporary_directory.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary_directory))
    monkeypatch.setattr(filesystem, "open_file", record_and_open_file)

    face_dataset = faceworth.FaceDataset(output_directory)
    worker_copy = pickle.loads(pickle.dumps(face_dataset))  # As in a DataLoader
    assert read_shuffled_crops(face_dataset) == expected_crops
    assert read_shuffled_crops(worker_copy) == expected_crops
    container_paths = [path for path in opened_paths if path.startswith(str(container))]
    assert len(container_paths) == unit_count
    assert list(temporary_directory.glob("*/*"))
    del face_dataset
    assert not list(temporary_directory.iterdir())


def test_impossible_size_in_a_tar_header_is_an_error(dataset):
    member = tarfile.TarInfo("a/1.png")
    member.size = 2**62
    path = dataset.directory / "faces.tar"
    path.write_bytes(member.tobuf(tarfile.GNU_FORMAT) + bytes(2048))
    with pytest.raises(FaceworthError, match="not a valid tar"):
        dataset.list_samples(path)


@pytest.mark.parametrize(
    ("file_name", "data", "message"),
    [
        ("a.tar.xz", b"\xfd7zXZ\0", "xz -d"),
        ("a.npy", b"\x93NUMPY\1\0", "NumPy.*Parquet"),
        ("a.xlsx", b"PK\3\4" + bytes(26) + b"[Content_Types].xml", "xlsx.*CSV"),
        ("a.jsonl", b'{"uri": "a.jpg", "subject": "a"}', "JSON"),
    ],
)
def test_unsupported_format_is_named_with_its_conversion(dataset, file_name, data, message):
    path = dataset.directory / file_name
    path.write_bytes(data)
    with pytest.raises(FaceworthError, match=message):
        dataset.list_samples(path)
