import shutil

import pytest
from PIL import Image

import faceworth
from faceworth import FaceworthError
from faceworth.readers.reference_list import ReferenceList
from tests.helpers import SyntheticDataset, get_column, read_rows_by_id

DIALECTS = {
    "semicolons": lambda text: text.replace(",", ";").encode(),
    "tabs in UTF-16": lambda text: text.replace(",", "\t").encode("utf-16"),
    "BOM and Windows": lambda text: text.replace("\n", "\r\n").replace("/", "\\").encode("utf-8-sig"),
    "code page": lambda text: text.encode("cp1252"),
    "case and spaces": lambda text: text.replace("subject", " Subject ").replace(",", ", ").encode(),
    "title and empty rows": lambda text: ("Our faces, 2026\n\n" + text.replace("\n", "\n,,\n\n")).encode(),
    "quoted": lambda text: "\n".join('"' + line.replace(",", '","') + '"' for line in text.splitlines()).encode(),
}


@pytest.fixture(scope="module")
def labelled_dataset(tmp_path_factory):
    dataset = SyntheticDataset(tmp_path_factory.mktemp("labelled_dataset"))
    return dataset, dataset.label()


def format_manifest():
    lines = (f"{s:03d},photos/{s:03d}/{n}.png,{'probe' if n else 'Reference'},Zoë" for s in range(6) for n in range(5))
    return "\n".join(["subject,uri,role,camera", *lines, ""])


@pytest.mark.parametrize("dialect", DIALECTS)
def test_manifest_in_any_dialect_gives_the_same_labels(labelled_dataset, tmp_path, dialect):
    dataset, expected = labelled_dataset
    (manifest := dataset.directory / f"{tmp_path.name}.csv").write_bytes(DIALECTS[dialect](format_manifest()))
    labels = dataset.label(manifest, tmp_path, references=[])
    assert [(r["uri"], r["subject"], r["label"], r["camera"]) for r in labels.values()] == [
        (r["uri"], r["subject"], r["label"], "Zoë") for r in expected.values()
    ]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_reference_list_in_any_dialect_gives_the_same_labels(labelled_dataset, tmp_path, dialect):
    dataset, expected = labelled_dataset
    text = "subject,sample_id,note\n" + "".join(f"{s:03d},{s:03d}/0.png,é\n" for s in range(9))
    (tmp_path / "list.csv").write_bytes(DIALECTS[dialect](text))
    assert dataset.label(out=tmp_path / "out", references=[], reference_list=tmp_path / "list.csv") == expected
    assert faceworth.read_run(tmp_path / "out").counts["listed_references_of_absent_subjects"] == 3


def test_listed_image_missing_from_its_subject_fails_before_inference(dataset, pop_embedded_counts):
    (dataset.directory / "list.txt").write_text("000/0.png\n001/0.png\n\n002/9.png\n")
    with pytest.raises(FaceworthError, match=r"list.txt, row 4: 002/9.png"):
        dataset.label(references=[], reference_list=dataset.directory / "list.txt")
    assert pop_embedded_counts() == {}
    (dataset.directory / "list.txt").write_text("000/0.png\n001/0.png\n")
    dataset.label(references=[], reference_list=dataset.directory / "list.txt")
    assert pop_embedded_counts() == {"tiny": 30}


def test_faceqnet_reference_list_is_read_unchanged(data_directory, dataset):
    list_path = data_directory / "data/vggface2_references.txt"
    entries = ReferenceList(str(list_path)).entries
    for index, entry in enumerate(entries[:3]):
        directory = shutil.copytree(dataset.photos / f"{index:03d}", dataset.directory / "vgg/train" / entry.subject)
        for image in list(directory.iterdir()):
            image.rename(directory / (entry.image if image.stem == "0" else f"099{image.stem}_01.jpg"))
    labels = dataset.label(dataset.directory / "vgg", references=[], reference_list=list_path)
    assert [name for name, role in get_column(labels, "role").items() if role == "reference"] == [
        "train/n000001/0004_01.jpg",
        "train/n000002/0009_01.jpg",
        "train/n000003/0002_01.jpg",
    ]
    assert (
        faceworth.read_run(dataset.output_directory).counts["listed_references_of_absent_subjects"] == len(entries) - 3
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("subject,", "who,", "m.csv.*header.*subject"),
        ("camera", "URI", "m.csv.*uri"),
        ("001,photos/001/2.png", ",photos/001/2.png", "m.csv, row 9: .*subject"),
        ("001/2.png", "001/2,5.png", "m.csv, row 9: 5 cells"),
        ("001/2.png", "001/3.png", "duplicate sample_id"),
        ("001,photos/001/2.png", '001,"photos/001/2.png', "quotation mark"),
        ("1.png,probe,Zoë", '1.png,probe,"Zoë', "m.csv, row 3: .*quotation mark"),
        ("subject,uri,role,camera", "label,uri,role,class", "label and class.*--subject-field"),
        ("001,photos/001/2.png", "1,photos/001/2.png", "'001' and '1'"),
        ("camera", "box", "row 2: box"),
    ],
)
def test_invalid_manifest_names_the_file_the_row_and_the_cause(dataset, old, new, message):
    (dataset.directory / "m.csv").write_text(format_manifest().replace(old, new))
    with pytest.raises(FaceworthError, match=message):
        dataset.plan(dataset.directory / "m.csv", references=[])


def test_missing_image_is_one_unreadable_row(dataset):
    (dataset.directory / "m.csv").write_text(format_manifest())
    (dataset.photos / "001/2.png").unlink()
    row = dataset.label(dataset.directory / "m.csv", references=[])["photos/001/2.png"]
    assert (row["status"], row["error"]) == ("unreadable", "no such file")


def test_box_selects_the_face_and_landmarks_are_used_as_given(data_directory, real_models, london, tmp_path):
    photos, london_rows = data_directory / "data/london", read_rows_by_id(london)
    left, right = (Image.open(photos / f"smiling_front/{subject}_08.jpg") for subject in ("001", "002"))
    pair = Image.new("RGB", (2 * left.width, left.height))
    pair.paste(left)
    pair.paste(right, (left.width, 0))
    pair.save(tmp_path / "pair.png")
    box = [x + left.width * (n % 2 == 0) for n, x in enumerate(london_rows["smiling_front/002_08.jpg"]["box"])]
    landmarks = london_rows["smiling_front/001_08.jpg"]["landmarks"]
    (tmp_path / "m.csv").write_text(
        "sample_id;subject;uri;role;box;landmarks\n"
        f"a;001;{photos}/neutral_front/001_03.jpg;reference\nb;002;{photos}/neutral_front/002_03.jpg;reference\n"
        f"left;001;pair.png;probe;;{landmarks}\nright;002;pair.png;probe;{box};\n"
    )
    faceworth.label(tmp_path / "m.csv", tmp_path / "out", report=False, **real_models)
    labels = read_rows_by_id(tmp_path / "out")
    assert labels["left"]["landmarks"] == landmarks
    for side, subject in (("left", "001"), ("right", "002")):
        expected = london_rows[f"smiling_front/{subject}_08.jpg"]["mated_mean_arcface"]
        assert labels[side]["mated_mean_arcface"] == pytest.approx(expected, abs=0.03)
