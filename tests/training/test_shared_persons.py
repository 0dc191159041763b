import pytest
from PIL import Image

from benchmarks.synthetic import write_network
from faceworth.storage.run_reader import RunReader, hash_subjects
from faceworth.training.shared_persons import SUBJECT_HASH_SEED, find_leaking_subjects
from tests.helpers import SyntheticDataset, read_rows_by_id


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A run, and beside it other people with the same numbers as names."""
    dataset = SyntheticDataset(tmp_path_factory.mktemp("shared-persons"), subject_count=20, images_per_subject=4)
    dataset.label()
    for path in dataset.photos.rglob("*.png"):
        directory = dataset.directory / "others" / path.parent.name
        directory.mkdir(parents=True, exist_ok=True)
        Image.open(path).rotate(180).save(directory / path.name)
    return dataset


def list_leaking_subjects(*directories):
    readers = [RunReader.open(directory, "a test") for directory in directories]
    subjects = []
    for reader, keys in zip(readers, find_leaking_subjects(readers), strict=True):
        (labels,) = reader.iter_tables()
        names = dict(zip(hash_subjects(labels, SUBJECT_HASH_SEED), labels["subject"].to_pylist(), strict=True))
        subjects.append({names[key] for key in keys})
    return subjects


def read_test_subjects(directory):
    return {row["subject"] for row in read_rows_by_id(directory).values() if row["split"] == "test"}


def test_shared_comparator_distinguishes_other_people_with_the_same_names(first, tmp_path):
    first.label(first.directory / "others", tmp_path / "out")
    assert read_test_subjects(first.output_directory) != read_test_subjects(tmp_path / "out")
    assert list_leaking_subjects(first.output_directory, tmp_path / "out") == [set(), set()]


def test_equal_names_are_one_person_without_a_shared_comparator(first, tmp_path):
    network = write_network(tmp_path / "other.onnx", seed=1)
    first.label(first.directory / "others", tmp_path / "out", comparators={"tiny": network})
    left = read_test_subjects(first.output_directory)
    right = read_test_subjects(tmp_path / "out")
    expected = [right - left, left - right]
    assert any(expected)
    assert list_leaking_subjects(first.output_directory, tmp_path / "out") == expected
