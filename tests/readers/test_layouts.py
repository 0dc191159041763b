import bz2
import io
import re

import pytest
from PIL import Image

import faceworth
from tests.helpers import read_rows_by_id

# For subject s and image n: the path, the subject's name, and paths that must not become samples
TREES = {
    "feret": lambda s, n: (
        f"dvd{1 + s % 2}/data/images/{s:05d}/{s:05d}_930831_{['hl', 'fb', 'fa', 'qr_a', 'pl'][n]}.ppm.bz2",
        f"{s:05d}",
        [
            f"dvd1/data/{copy}/{s:05d}/{s:05d}_930831_fa.ppm.bz2"
            if copy
            else f"dvd2/gray_feret_cd1/{s:05d}fa010_930831.tif"
            for copy in ("smaller", "thumbnails", "")
        ],
    ),
    "frgc": lambda s, n: (
        f"nd1/{['Fall2003', 'Spring2004'][n % 2]}/{s:05d}d{470 + n}.{['jpg', 'JPG'][n % 2]}",
        f"{s:05d}",
        [f"nd1/Fall2003range/{s:05d}d{n}.ppm"],
    ),
    "meds": lambda s, n: (f"data/a{n % 2}/S{s:03d}-0{n}-t10_01.jpg", f"S{s:03d}", []),
    "multipie": lambda s, n: (
        f"session01/highres/{s:03d}/{s:03d}_01.png"
        if n == 4
        else f"session01/multiview/{s:03d}/01/05_1/{s:03d}_01_{['02_051', '01_130', '01_051', '01_050'][n]}_07.png",
        f"{s:03d}",
        [],
    ),
    "vggface2": lambda s, n: (f"{['train', 'test'][s % 2]}/n{s:06d}/000{n}_01.jpg", f"n{s:06d}", []),
}


def write_tree(dataset, layout):
    subjects = {}
    for source in dataset.photos.glob("*/*.png"):
        name, subject, non_samples = TREES[layout](int(source.parent.name), int(source.stem))
        subjects[name] = subject
        for path in (dataset.directory / layout / relative for relative in (name, *non_samples)):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(bz2.compress(source.read_bytes()) if path.suffix == ".bz2" else source.read_bytes())
    return subjects


@pytest.mark.parametrize("layout", TREES)
def test_layout_is_detected_and_gives_subjects_and_references(dataset, layout):
    subjects = write_tree(dataset, layout)
    labels = dataset.label(dataset.directory / layout, references=[])
    assert faceworth.read_run(dataset.output_directory).inputs[0]["layout"] == layout
    assert {name: row["subject"] for name, row in labels.items()} == subjects
    references = [name for name, row in labels.items() if row["role"] == "reference"]
    assert len(references) == 6
    assert all(re.search({"feret": "_fa.", "multipie": "01_051_|highres"}.get(layout, ""), name) for name in references)


def test_pooled_data_sets_keep_equal_subject_names_apart(dataset):
    for layout in ("feret", "frgc"):
        write_tree(dataset, layout)
    dataset.label([dataset.directory / "feret", dataset.directory / "frgc"], references=[])
    assert faceworth.read_run(dataset.output_directory).counts["subjects"] == 12


def test_vggface2_landmarks_select_the_smaller_face(data_directory, real_models, london, tmp_path):
    london_rows, photos, lines = (
        read_rows_by_id(london),
        data_directory / "data/london",
        ["NAME_ID,P1X,P1Y,P2X,P2Y,P3X,P3Y,P4X,P4Y,P5X,P5Y"],
    )
    for subject in ("001", "002", "003"):
        (directory := tmp_path / f"vgg/train/n000{subject}").mkdir(parents=True)
        (directory / "0001_01.jpg").write_bytes((photos / f"neutral_front/{subject}_03.jpg").read_bytes())
        subject_photo = Image.open(io.BytesIO((photos / f"smiling_front/{subject}_08.jpg").read_bytes()))
        group_photo = Image.new("RGB", (3 * subject_photo.width, 2 * subject_photo.height))
        group_photo.paste(subject_photo)
        group_photo.paste(
            Image.open(photos / "neutral_front/004_03.jpg").resize((2 * subject_photo.width,) * 2),
            (subject_photo.width, 0),
        )
        group_photo.save(directory / "0002_01.jpg", quality=95)
        points = london_rows[f"smiling_front/{subject}_08.jpg"]["landmarks"]
        lines.append(",".join([f'"n000{subject}/0002_01"', *map(str, points)]))
    (tmp_path / "vgg/bb_landmark").mkdir()
    (tmp_path / "vgg/bb_landmark/loose_landmark_train.csv").write_text("\n".join(lines))
    faceworth.label(tmp_path / "vgg", tmp_path / "out", references="*/0001_01.jpg", report=False, **real_models)
    assert all(row["label"] > 65 for row in read_rows_by_id(tmp_path / "out").values() if row["role"] == "probe")
