"""--dry-run (`dataset.plan`) stops wherever the listing shows that the run must fail or would be wrong."""

import shlex
import shutil

import pytest

from faceworth import FaceworthError
from tests.helpers import make_embedding_rows, write_parquet

IMAGES = [(subject, index) for subject in range(6) for index in range(5)]


def write_list(path, line_format, header=""):
    """Write a line for each photo. `line_format` may use its path, subject, index within the subject, and row."""
    text = header
    for row, (subject, index) in enumerate(IMAGES):
        image_path = f"photos/{subject:03d}/{index}.png"
        text += line_format.format(path=image_path, subject=subject, index=index, row=row) + "\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def test_list_in_another_directory_names_the_missing_file_and_its_directory(dataset):
    shutil.move(dataset.photos, dataset.directory / "Img/aligned/photos")
    path = write_list(dataset.directory / "Anno/identity.txt", "{path} {subject}")
    with pytest.raises(FaceworthError, match=r"30 of 30 .*Anno/photos/000/0.png: no such file.* to /.*/Img/aligned$"):
        dataset.plan(path)
    assert dataset.plan(shutil.copy(path, dataset.directory / "Img/aligned")).counts.subject_count == 6


def test_few_missing_files_are_a_note_and_most_are_an_error(dataset):
    path = write_list(dataset.directory / "list.txt", "{path} {subject}")
    for image in dataset.photos.glob("*/[34].png"):
        image.unlink()
    assert any("12 of 30 images are unreadable" in note for note in dataset.plan(path).counts.notes)
    for image in dataset.photos.glob("*/2.png"):
        image.write_bytes(b"")
    with pytest.raises(FaceworthError, match="18 of 30"):
        dataset.plan(path)


def test_missing_references_are_an_error(dataset):
    path = write_list(dataset.directory / "list.txt", "{path} {subject}")
    for image in dataset.photos.glob("00[1-5]/0.png"):
        image.unlink()
    with pytest.raises(FaceworthError, match="fewer than two subjects have a usable reference"):
        dataset.plan(path)


@pytest.mark.parametrize(
    ("header", "line_format", "message"),
    [
        ("", "{path}", "no subject column"),
        ("", "{path} {subject} 10 90 90", "coordinates"),
        ("", "{path} Person Name{subject}", "end of the subject is ambiguous"),
        ("", "{row}\t{path}", "each of the 30 subjects.*has one image"),
        ("", "{path} 0.{index}5", "look like scores"),
        ("", "{path} photos/000/{index}.png 1", "look like file names"),
        ("path,label\n", "{path},-1", "every label is -1"),
    ],
)
def test_list_without_subjects_is_an_error_until_they_are_taken_from_the_paths(dataset, header, line_format, message):
    path = write_list(dataset.directory / "list.txt", line_format, header)
    with pytest.raises(FaceworthError, match=message):
        dataset.plan(path, references=[])
    assert dataset.plan(path, references=[], subject=r"/(\d+)/").counts.subject_count == 6


def test_subjects_that_look_like_scores_are_accepted_once_their_column_is_named(dataset):
    path = write_list(dataset.directory / "list.csv", "{path},{subject}.5", "path,person\n")
    assert dataset.plan(path, subject_field="person").counts.subject_count == 6


def test_references_without_probes_are_an_error(dataset):
    with pytest.raises(FaceworthError, match="no subject with a reference has another usable image"):
        dataset.plan(references="00[0-2]/*")


@pytest.mark.parametrize(
    ("first_shard_values", "second_shard_values", "message"),
    [
        ({"embedding_b": None}, {"embedding_b": None}, "embedding_b is empty in every row"),
        ({"embedding_b": [1.0] * 8}, {}, "8 dimensions .* 16 in"),
        ({}, {"embedding_a": None, "embedding_b": None}, "64 of 96"),
    ],
)
def test_unusable_embeddings_are_an_error(dataset, first_shard_values, second_shard_values, message):
    rows = make_embedding_rows()
    paths = [
        write_parquet([row | first_shard_values for row in rows[:32]], dataset.directory / "0.parquet"),
        write_parquet([row | second_shard_values for row in rows[32:]], dataset.directory / "1.parquet"),
    ]
    with pytest.raises(FaceworthError, match=message):
        dataset.plan(paths, comparators={}, detector=None, references=[])


def write_splits(dataset, directory_names, table_name=None):
    """Distribute the photos over `directory_names`, in each of which the file names restart."""
    for index, name in enumerate(directory_names):
        directory = dataset.directory / "faces" / name
        directory.mkdir(parents=True)
        rows = ["file_name,label"]
        for number, (subject, image) in enumerate(IMAGES[index :: len(directory_names)]):
            shutil.copy(dataset.photos / f"{subject:03d}/{image}.png", directory / f"{number}.png")
            rows.append(f"{number}.png,{subject}")
        if table_name:
            (directory / table_name).write_text("\n".join(rows))
    return dataset.directory / "faces"


def test_metadata_in_each_split_is_named_as_the_input_and_gives_one_data_set(dataset):
    directory = write_splits(dataset, ["test", "train"], "metadata.csv")
    paths = [str(directory / name / "metadata.csv") for name in ("test", "train")]
    with pytest.raises(FaceworthError, match=f"Pass {shlex.join(paths)} instead"):
        dataset.plan(directory, references=[])
    samples = dataset.list_samples(paths)
    assert len(samples) == 30
    assert samples["train/14.png"]["subject"] == "5"
    assert samples["test/0.png"]["subject"] == "0"
    assert dataset.plan(paths, references=[]).counts.subject_count == 6


@pytest.mark.parametrize(
    ("names", "table_name", "message"),
    [
        (["batch_a", "batch_b"], "labels.csv", "Pass faces=.*batch_a/labels.csv faces=.*batch_b/labels.csv"),
        (["Train", "val", "test"], None, "Train, test, val, are not people"),
        (["train/images", "test/images"], None, "are not people"),
    ],
)
def test_directories_that_are_no_people_need_an_explicit_option(dataset, names, table_name, message):
    directory = write_splits(dataset, names, table_name)
    with pytest.raises(FaceworthError, match=message):
        dataset.plan(directory, references=[])
    assert dataset.plan(directory, references=[], subject="^([^/]+)/").counts.subject_count == len(names)


def test_table_of_attributes_or_subjects_leaves_the_directories_as_subjects(dataset):
    for name, column in (("pose.csv", "{index}"), ("people.csv", "{subject}")):
        path = write_list(dataset.directory / name, f"../{{path}},{column}", "path,label\n")
        shutil.move(path, dataset.photos)
    assert dataset.plan().counts.subject_count == 6
