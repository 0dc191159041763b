"""A new format needs only a Reader and its entry in the registry."""

import struct

import pyarrow as pa
import pytest

import faceworth
from faceworth import FaceworthError, filesystem
from faceworth.readers import registry
from faceworth.readers.archives import ArchiveFormat, format_member_uri
from faceworth.readers.reader import Reader
from faceworth.schemas.job import Input
from tests.helpers import get_column

TOY_HEADER = struct.Struct("<3s9sI")  # The subject, the id and the length of the image that follows


class ToyReader(Reader):
    kind = "toy"
    archive_format = ArchiveFormat(suffixes=(".toy",))

    @classmethod
    def detect_file(cls, argument):
        if not argument.is_file_with_suffix(".toy"):
            return None
        return argument.create_input(cls.kind, argument.stem)

    def list_rows(self, job, split, path_range, skipped):
        data = filesystem.read_bytes(split.path)
        rows = []
        offset = 0
        while offset < len(data):
            subject, sample_id, length = TOY_HEADER.unpack_from(data, offset)
            offset += TOY_HEADER.size
            uri = format_member_uri(split.path, offset, length)
            rows.append({"sample_id": sample_id.decode(), "subject": subject.decode(), "uri": uri})
            offset += length
        yield pa.Table.from_pylist(rows)


def write_toy_file(dataset):
    path = dataset.directory / "photos.toy"
    with path.open("wb") as file:
        for image_path in sorted(dataset.photos.glob("*/*.png")):
            subject = image_path.parent.name
            sample_id = f"{subject}/{image_path.name}"
            image = image_path.read_bytes()
            file.write(TOY_HEADER.pack(subject.encode(), sample_id.encode(), len(image)) + image)
    return path


def read_sorted_crops(output_directory):
    return sorted(crop.numpy().tobytes() for crop, _ in faceworth.FaceDataset(output_directory))


def test_registered_format_gives_the_labels_and_crops_of_the_directory(dataset, monkeypatch):
    path = write_toy_file(dataset)
    with pytest.raises(FaceworthError, match="photos.toy"):
        dataset.plan(path)

    monkeypatch.setattr(registry, "READER_TYPES", (ToyReader, *registry.READER_TYPES))
    output_directory = dataset.directory / "from toy"
    labels = dataset.label(path, output_directory)
    expected_labels = dataset.label()

    for name in ("dataset", "subject", "role", "status", "label", "split"):
        assert get_column(labels, name) == get_column(expected_labels, name)
    assert read_sorted_crops(output_directory) == read_sorted_crops(dataset.output_directory)
    assert faceworth.read_run(output_directory).inputs[0]["kind"] == "toy"
    assert dataset.plan(path, output_directory).is_up_to_date


def test_unregistered_kind_is_named_in_an_error():
    with pytest.raises(FaceworthError, match="photos.toy has the input format 'toy'"):
        registry.get_reader_type(Input("photos", "photos.toy", "toy"))


def test_stored_kinds_each_have_one_reader():
    stored_kinds = ["embeddings", "folder", "manifest", "pairs", "recordio", "webdataset", "zip"]
    assert sorted(reader_type.kind for reader_type in registry.READER_TYPES) == stored_kinds
