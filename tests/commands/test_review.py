import json
import re
import shlex
import tarfile
from dataclasses import asdict

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import faceworth
from faceworth.cli import main
from faceworth.cli.parser import parse_arguments
from faceworth.commands.keywords import parse_options
from faceworth.commands.label_command import format_label_command
from faceworth.schemas.options import Options
from tests.helpers import ROOT, SyntheticDataset, read_rows_by_id


def extract_fixture(format_version, directory):
    with tarfile.open(ROOT / f"tests/fixtures/format_{format_version}.tar.xz") as archive:
        archive.extractall(directory, filter="data")


def read_page_data(path):
    return json.loads(re.search(r'<script type="application/json" id="data">(.*?)</script>', path.read_text())[1])


def list_suspect_ids(data):
    return [item["image"]["sampleId"] for item in data["items"] if item["kind"] == "photo"]


def test_suspects_are_selected_across_label_files(tmp_path, small_partitions, monkeypatch, capsys):
    dataset = SyntheticDataset(tmp_path, subject_count=14)
    photos = dataset.photos
    (photos / "001/1.png").rename(photos / "011/misfiled.png")
    (photos / "002/0.png").replace(photos / "012/0.png")  # A reference of another person
    (photos / "002/1.png").rename(photos / "002/0.png")
    (photos / "disputed").mkdir()
    (photos / "013/0.png").rename(photos / "disputed/0.png")
    (photos / "000/0.png").rename(photos / "disputed/1.png")
    for path in [*photos.glob("013/*"), *photos.glob("000/*")]:
        path.unlink()
    for subject in ("003", "004"):
        (photos / f"alias-{subject}").mkdir()
        (photos / f"{subject}/1.png").rename(photos / f"alias-{subject}/0.png")
        (photos / f"{subject}/2.png").rename(photos / f"alias-{subject}/1.png")
    labels = dataset.label()
    assert faceworth.read_run(dataset.output_directory).counts["parts"] > 4

    path = tmp_path / "review.html"
    result = faceworth.review(dataset.output_directory, path)
    expected_ids = ["011/misfiled.png", "012/0.png", "disputed/0.png", "disputed/1.png"]
    expected_ids.sort(key=lambda sample_id: abs(labels[sample_id]["subject_similarity"] - 0.5))
    data = read_page_data(path)
    assert list_suspect_ids(data) == expected_ids
    assert (result.photo_count, result.pair_count, result.unavailable_image_count) == (4, 2, 0)
    subjects = {subject["name"]: subject for subject in data["subjects"]}
    assert [image["sampleId"] for image in subjects["003"]["images"]] == ["003/0.png", "003/3.png", "003/4.png"]
    assert [data["faces"][index]["role"] for index in subjects["012"]["faces"]] == ["probe"] * 3
    assert path.stat().st_mode & 0o077 == 0

    (photos / "011/0.png").unlink()
    (photos / "011/misfiled.png").write_bytes((photos / "011/1.png").read_bytes())
    monkeypatch.setattr("faceworth.report.review.suspects.MAX_PAIRED_IMAGES", 9)
    result = faceworth.review(dataset.output_directory, path)
    placeholders = {face["sampleId"] for face in read_page_data(path)["faces"] if face["thumbnail"] is None}
    assert placeholders == {"011/0.png", "011/misfiled.png"}
    assert (result.pair_count, result.omitted_pair_count, result.unavailable_image_count) == (1, 1, 2)

    assert main(["review", str(dataset.output_directory), f"--out={path}", "--limit=3"]) == 0
    assert list_suspect_ids(read_page_data(path)) == expected_ids[:3]
    assert "Suspect photos: 3, and 1 more" in capsys.readouterr().out


@pytest.mark.parametrize(("format_version", "run_name"), [(1, "from_images"), (2, "labelled")])
def test_run_of_an_earlier_format_is_reviewed(tmp_path, format_version, run_name):
    extract_fixture(format_version, tmp_path)
    flagged_ids = ["001/1.png", "001/3.png"]
    for labels_path in (tmp_path / run_name).glob("labels/*.parquet"):
        labels = pq.read_table(labels_path).replace_schema_metadata()
        rows = labels.to_pylist()
        for row in rows:
            photo_id = row.get("source_sample_id") or row["sample_id"]  # A variant inherits its photo's flags.
            row["uri"] = str(tmp_path / "photos" / photo_id)
            row["flags"] = ["wrong_subject"] if photo_id in flagged_ids else []
        pq.write_table(pa.Table.from_pylist(rows, labels.schema), labels_path)
    rows_by_id = read_rows_by_id(tmp_path / run_name)

    result = faceworth.review(tmp_path / run_name, tmp_path / "review.html")
    expected_ids = sorted(flagged_ids, key=lambda sample_id: -rows_by_id[sample_id]["label"])
    assert list_suspect_ids(read_page_data(tmp_path / "review.html")) == expected_ids
    assert result.unavailable_image_count == 0
    _, keywords = parse_arguments([*shlex.split(result.label_command)[1:], "table.csv"])
    assert keywords["output_directory"] == str(tmp_path / run_name)


def test_run_without_suspects_says_so(tmp_path, capsys):
    extract_fixture(2, tmp_path)
    assert main(["review", str(tmp_path / "labelled"), f"--out={tmp_path}/review.html"]) == 0
    assert "Nothing to review" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("format_version", "arguments", "message"),
    [
        (1, ["from_embeddings", "--out=review.html"], "has no images to show"),
        (2, ["scored", "--out=review.html"], "is the output of `faceworth score`"),
        (2, ["photos", "--out=review.html"], "contains no finished run"),
        (2, ["labelled", "--out=review.html", "--limit=0"], "--limit must be an integer from 1"),
        (2, ["labelled", "--out=toy.onnx"], "toy.onnx exists"),
        (2, ["labelled", "--out=labelled/labels/review.html"], "files"),
    ],
)
def test_invalid_argument_exits_1_and_writes_nothing(tmp_path, monkeypatch, capsys, format_version, arguments, message):
    extract_fixture(format_version, tmp_path)
    monkeypatch.chdir(tmp_path)
    sizes = {path: path.stat().st_size for path in tmp_path.rglob("*")}
    assert main(["review", *arguments]) == 1
    assert message in capsys.readouterr().err
    assert {path: path.stat().st_size for path in tmp_path.rglob("*")} == sizes


def test_label_command_reproduces_every_option():
    options = Options(
        inputs=["a=my photos", "it's $HOME"],
        out="/out",
        layout="feret",
        subject=r"-(\d+)_",
        subject_field="person",
        detector="mtcnn",
        aligned="no",
        comparators=["a=a.onnx", "facenet"],
        preprocess=["a=bgr"],
        dropout=["a=0.5"],
        serfiq="expected",
        seed=3,
        device="cuda",
        precision="float32",
        allow_removal=True,
        runner="dataflow",
        gpu="nvidia-l4;count:1",
        references=["*/0.png"],
        reference_list="/references.csv",
        references_per_subject=1,
        allow_copies=True,
        corrections="/corrections.csv",
        on_top=["a=top.npz"],
        fusion="min",
        scale="minmax",
        min_separation=-1.0,
        calibration="/earlier",
        augment=2,
        write_scores=True,
        report=False,
        thumbnails=True,
        slices=["yaw"],
    )
    defaults = asdict(Options(inputs=[], out=""))
    assert [name for name, value in asdict(options).items() if value == defaults[name]] == ["command"]

    _, keywords = parse_arguments(shlex.split(format_label_command(asdict(options), ["--project=p"]))[1:])
    assert keywords.pop("beam_options") == ["--project=p"]
    assert parse_options(keywords.pop("inputs"), keywords.pop("output_directory"), keywords) == options
