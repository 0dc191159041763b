import bz2
import re
from typing import NamedTuple

import pytest
from PIL import Image

import faceworth
from tests.helpers import get_column, read_rows_by_id


class LayoutEntry(NamedTuple):
    """How a layout names one image."""

    path: str
    subject: str
    excluded_paths: tuple[str, ...] = ()  # Other images of the data set, which must not become samples


def create_feret_entry(subject_index, image_index):
    subject = f"{subject_index:05d}"
    pose = ["hl", "fb", "fa", "qr_a", "pl"][image_index]
    path = f"dvd{1 + subject_index % 2}/data/images/{subject}/{subject}_930831_{pose}.ppm.bz2"
    excluded_paths = (
        f"dvd1/data/smaller/{subject}/{subject}_930831_fa.ppm.bz2",
        f"dvd1/data/thumbnails/{subject}/{subject}_930831_fa.ppm.bz2",
        f"dvd2/gray_feret_cd1/{subject}fa010_930831.tif",
    )
    return LayoutEntry(path, subject, excluded_paths)


def create_frgc_entry(subject_index, image_index):
    subject = f"{subject_index:05d}"
    semester = ["Fall2003", "Spring2004"][image_index % 2]
    suffix = ["jpg", "JPG"][image_index % 2]
    path = f"nd1/{semester}/{subject}d{470 + image_index}.{suffix}"
    return LayoutEntry(path, subject, (f"nd1/Fall2003range/{subject}d{image_index}.ppm",))


def create_meds_entry(subject_index, image_index):
    subject = f"S{subject_index:03d}"
    return LayoutEntry(f"data/a{image_index % 2}/{subject}-0{image_index}-t10_01.jpg", subject)


def create_multipie_entry(subject_index, image_index):
    subject = f"{subject_index:03d}"
    if image_index == 4:
        return LayoutEntry(f"session01/highres/{subject}/{subject}_01.png", subject)
    recording_and_camera = ["02_051", "01_130", "01_051", "01_050"][image_index]
    return LayoutEntry(f"session01/multiview/{subject}/01/05_1/{subject}_01_{recording_and_camera}_07.png", subject)


def create_vggface2_entry(subject_index, image_index):
    subject = f"n{subject_index:06d}"
    split = ["train", "test"][subject_index % 2]
    return LayoutEntry(f"{split}/{subject}/000{image_index}_01.jpg", subject)


ENTRY_FACTORIES = {
    "feret": create_feret_entry,
    "frgc": create_frgc_entry,
    "meds": create_meds_entry,
    "multipie": create_multipie_entry,
    "vggface2": create_vggface2_entry,
}
REFERENCE_PATTERNS = {"feret": "_fa.", "multipie": "01_051_|highres"}  # In the other layouts, any image may be one.


def write_tree(dataset, layout):
    """Copy the photos to a directory in `layout`, and return the subject of each sample id."""
    subjects = {}
    for source_path in dataset.photos.glob("*/*.png"):
        entry = ENTRY_FACTORIES[layout](int(source_path.parent.name), int(source_path.stem))
        subjects[entry.path] = entry.subject
        for relative_path in (entry.path, *entry.excluded_paths):
            path = dataset.directory / layout / relative_path
            data = source_path.read_bytes()
            if path.suffix == ".bz2":
                data = bz2.compress(data)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
    return subjects


@pytest.mark.parametrize("layout", ENTRY_FACTORIES)
def test_layout_is_detected_and_gives_subjects_and_references(dataset, layout):
    expected_subjects = write_tree(dataset, layout)
    labels = dataset.label(dataset.directory / layout, references=[])
    assert faceworth.read_run(dataset.output_directory).inputs[0]["layout"] == layout
    assert get_column(labels, "subject") == expected_subjects
    reference_ids = [sample_id for sample_id, row in labels.items() if row["role"] == "reference"]
    assert len(reference_ids) == 6
    pattern = REFERENCE_PATTERNS.get(layout, "")
    assert all(re.search(pattern, sample_id) for sample_id in reference_ids)


def test_pooled_data_sets_keep_equal_subject_names_apart(dataset):
    write_tree(dataset, "feret")
    write_tree(dataset, "frgc")
    dataset.label([dataset.directory / "feret", dataset.directory / "frgc"], references=[])
    assert faceworth.read_run(dataset.output_directory).counts["subjects"] == 12


def create_group_photo(subject_path, other_path):
    """Return the subject's photo in the top left corner, beside another person's at twice the size."""
    subject_photo = Image.open(subject_path)
    width, height = subject_photo.size
    other_photo = Image.open(other_path).resize((2 * width, 2 * width))
    group_photo = Image.new("RGB", (3 * width, 2 * height))
    group_photo.paste(subject_photo)
    group_photo.paste(other_photo, (width, 0))
    return group_photo


def test_vggface2_landmarks_select_the_smaller_face(data_directory, real_models, london, tmp_path):
    london_rows = read_rows_by_id(london)
    photos = data_directory / "data/london"
    lines = ["NAME_ID,P1X,P1Y,P2X,P2Y,P3X,P3Y,P4X,P4Y,P5X,P5Y"]
    for subject in ("001", "002", "003"):
        directory = tmp_path / f"vgg/train/n000{subject}"
        directory.mkdir(parents=True)
        (directory / "0001_01.jpg").write_bytes((photos / f"neutral_front/{subject}_03.jpg").read_bytes())
        probe_id = f"smiling_front/{subject}_08.jpg"
        group_photo = create_group_photo(photos / probe_id, photos / "neutral_front/004_03.jpg")
        group_photo.save(directory / "0002_01.jpg", quality=95)
        coordinates = ",".join(str(value) for value in london_rows[probe_id]["landmarks"])
        lines.append(f'"n000{subject}/0002_01",{coordinates}')
    (tmp_path / "vgg/bb_landmark").mkdir()
    (tmp_path / "vgg/bb_landmark/loose_landmark_train.csv").write_text("\n".join(lines))

    faceworth.label(tmp_path / "vgg", tmp_path / "out", references="*/0001_01.jpg", report=False, **real_models)
    probe_labels = [row["label"] for row in read_rows_by_id(tmp_path / "out").values() if row["role"] == "probe"]
    assert len(probe_labels) == 3
    assert min(probe_labels) > 65
