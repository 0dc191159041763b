import shutil

import pytest
from PIL import Image

import faceworth
from faceworth import FaceworthError
from faceworth.readers.reference_list import ReferenceList
from tests.helpers import SyntheticDataset, get_column, read_rows_by_id


def quote_cells(text):
    lines = ['"' + line.replace(",", '","') + '"' for line in text.splitlines()]
    return "\n".join(lines).encode()


DIALECTS = {
    "semicolons": lambda text: text.replace(",", ";").encode(),
    "tabs in UTF-16": lambda text: text.replace(",", "\t").encode("utf-16"),
    "BOM and Windows": lambda text: text.replace("\n", "\r\n").replace("/", "\\").encode("utf-8-sig"),
    "code page": lambda text: text.encode("cp1252"),
    "case and spaces": lambda text: text.replace("subject", " Subject ").replace(",", ", ").encode(),
    "title and empty rows": lambda text: ("Our faces, 2026\n\n" + text.replace("\n", "\n,,\n\n")).encode(),
    "quoted": quote_cells,
}


@pytest.fixture(scope="module")
def labelled_dataset(tmp_path_factory):
    dataset = SyntheticDataset(tmp_path_factory.mktemp("labelled_dataset"))
    return dataset, dataset.label()


def format_manifest():
    text = "subject,uri,role,camera\n"
    for subject in range(6):
        for index in range(5):
            role = "Reference" if index == 0 else "probe"
            text += f"{subject:03d},photos/{subject:03d}/{index}.png,{role},Zoë\n"
    return text


@pytest.mark.parametrize("dialect", DIALECTS)
def test_manifest_in_any_dialect_gives_the_same_labels(labelled_dataset, tmp_path, dialect):
    dataset, expected = labelled_dataset
    manifest = dataset.directory / f"{tmp_path.name}.csv"
    manifest.write_bytes(DIALECTS[dialect](format_manifest()))
    labels = dataset.label(manifest, tmp_path, references=[])
    for name in ("uri", "subject", "label"):
        assert [row[name] for row in labels.values()] == [row[name] for row in expected.values()]
    assert {row["camera"] for row in labels.values()} == {"Zoë"}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_reference_list_in_any_dialect_gives_the_same_labels(labelled_dataset, tmp_path, dialect):
    dataset, expected = labelled_dataset
    text = "subject,sample_id,note\n" + "".join(f"{subject:03d},{subject:03d}/0.png,é\n" for subject in range(9))
    (tmp_path / "list.csv").write_bytes(DIALECTS[dialect](text))
    assert dataset.label(out=tmp_path / "out", references=[], reference_list=tmp_path / "list.csv") == expected
    assert faceworth.read_run(tmp_path / "out").counts["listed_references_of_absent_subjects"] == 3


@pytest.mark.parametrize("header", ["subject,filename", "person_id,image_name", "Identity,Img"])
def test_reference_list_accepts_the_column_aliases_of_a_manifest(dataset, header):
    path = dataset.directory / "list.csv"
    path.write_text(f"{header}\n000,1.png\n002,3.png\n")
    samples = dataset.list_samples(references=[], reference_list=path)
    assert [sample_id for sample_id, row in samples.items() if row["is_reference"]] == ["000/1.png", "002/3.png"]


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
            new_name = entry.image if image.stem == "0" else f"099{image.stem}_01.jpg"
            image.rename(directory / new_name)
    labels = dataset.label(dataset.directory / "vgg", references=[], reference_list=list_path)
    assert [name for name, role in get_column(labels, "role").items() if role == "reference"] == [
        "train/n000001/0004_01.jpg",
        "train/n000002/0009_01.jpg",
        "train/n000003/0002_01.jpg",
    ]
    counts = faceworth.read_run(dataset.output_directory).counts
    assert counts["listed_references_of_absent_subjects"] == len(entries) - 3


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
    photos = data_directory / "data/london"
    london_rows = read_rows_by_id(london)
    left = Image.open(photos / "smiling_front/001_08.jpg")
    right = Image.open(photos / "smiling_front/002_08.jpg")
    pair = Image.new("RGB", (2 * left.width, left.height))
    pair.paste(left)
    pair.paste(right, (left.width, 0))
    pair.save(tmp_path / "pair.png")
    x1, y1, x2, y2 = london_rows["smiling_front/002_08.jpg"]["box"]
    box = [x1 + left.width, y1, x2 + left.width, y2]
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
