import shutil
import unicodedata

import pytest

from faceworth import FaceworthError
from tests.helpers import get_column


def move_images(dataset, get_name):
    """Move each photo to the relative path `get_name(subject, index)`."""
    for path in list(dataset.photos.glob("*/*.png")):
        target_path = dataset.photos / get_name(path.parent.name, int(path.stem))
        target_path.parent.mkdir(parents=True, exist_ok=True)
        path.rename(target_path)


def get_name_with_pose_below_subject(subject, index):
    pose = ["frontal", "profile"][index % 2]
    return f"{subject}/{pose}/{index}.png"


def get_name_with_session_above_subject(subject, index):
    session = ["day", "night"][index % 2]
    return f"{session}/{subject}/{index}.png"


def get_name_with_last_image_in_subdirectory(subject, index):
    if index == 4:
        return f"{subject}/old/{index}.png"
    return f"{subject}/{index}.png"


@pytest.mark.parametrize(
    ("get_name", "pattern"),
    [
        (get_name_with_pose_below_subject, "^([^/]+)/"),
        (get_name_with_session_above_subject, "^[^/]+/([^/]+)/"),
        (get_name_with_last_image_in_subdirectory, "^([^/]+)/"),
    ],
)
def test_ambiguous_directories_suggest_the_right_pattern_first(dataset, get_name, pattern):
    move_images(dataset, get_name)
    with pytest.raises(FaceworthError) as error:
        dataset.plan(references=[])
    assert f"Pass --subject '{pattern}' for 6 subjects" in str(error.value)
    assert dataset.plan(references=[], subject=pattern).counts.subject_count == 6


def test_uniquely_named_albums_of_one_person_are_found_by_their_faces(dataset):
    move_images(dataset, lambda subject, index: f"{subject}/album-{subject}-{index % 2}/{index}.png")
    with pytest.raises(FaceworthError, match="show one person.*--subject"):
        dataset.label(references=[])


def test_image_outside_of_all_subjects_gets_no_subject(dataset):
    shutil.copy(dataset.photos / "000/1.png", dataset.photos / "cover.png")
    assert dataset.list_samples(references=[])["cover.png"]["subject"] is None
    assert "1 images are in no subdirectory" in dataset.plan().counts.notes[1]


def test_unicode_forms_match_in_subjects_paths_and_lists(dataset):
    composed = unicodedata.normalize("NFC", "Zoë")
    decomposed = unicodedata.normalize("NFD", "Zoë")
    move_images(dataset, lambda subject, index: f"{decomposed}{subject}/{index}.png")
    manifest_text = "subject,uri\n"
    reference_list_text = ""
    for subject in range(6):
        reference_list_text += f"photos/{decomposed}{subject:03d}/0.png\n"
        for index in range(5):
            form = [composed, decomposed][index % 2]
            name = f"{form}{subject:03d}"
            manifest_text += f"{name},photos/{name}/{index}.png\n"
    manifest = dataset.directory / "m.csv"
    manifest.write_text(manifest_text)
    (dataset.directory / "list.txt").write_text(reference_list_text)
    labels = dataset.label(manifest, references=[], reference_list=dataset.directory / "list.txt")
    assert set(get_column(labels, "status").values()) == {"ok"}
    assert set(get_column(labels, "subject").values()) == {f"{composed}{subject:03d}" for subject in range(6)}


def test_listed_file_that_exists_is_never_skipped(dataset):
    (dataset.directory / "list.txt").write_text("000/0.png\n001/0.png\nother/../photos/002/./0.png\n")
    with pytest.raises(FaceworthError, match="row 3.*002/0.png exists"):
        dataset.plan(references=[], reference_list=dataset.directory / "list.txt")
