"""No command destroys what it did not make, trusts a corrupt file, or leaks personal data."""

import base64
import shlex
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

import faceworth
from benchmarks.synthetic import write_crops
from faceworth import FaceworthError
from faceworth.cli import main
from faceworth.storage import publishing
from tests.helpers import SyntheticDataset, label_embeddings, make_embedding_rows, read_files, read_rows_by_id
from tests.pipelines.kill_states import record_kill_states


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A labelled data set, which must be unchanged after each test."""
    dataset = SyntheticDataset(tmp_path_factory.mktemp("finished"))
    (dataset.directory / "list.txt").write_text("".join(f"{subject:03d}/0.png\n" for subject in range(6)))
    dataset.label(references=[], reference_list=dataset.directory / "list.txt", write_scores=True)
    (dataset.directory / "link").symlink_to(dataset.output_directory)
    return dataset


@pytest.mark.parametrize(
    "name", ["photos/000/1.png", "list.txt", "tiny.onnx", "link/run.json", "out/labels/new", "photos"]
)
@pytest.mark.parametrize(
    "command",
    [["export", "--format=csv", "--out"], ["evaluate", "--json"], ["train-on-top", "--comparator=tiny", "--out"]],
)
def test_command_does_not_replace_another_file(finished, capsys, command, name):
    files = read_files(finished.directory)
    assert main([command[0], str(finished.output_directory), *command[1:], str(finished.directory / name)]) == 1
    assert command[-1] in capsys.readouterr().err
    assert read_files(finished.directory) == files


def test_command_replaces_its_own_output_and_exports_no_crops_into_the_input(finished, tmp_path):
    directory = str(finished.output_directory)
    for _ in range(2):
        assert main(["export", directory, "--format=csv", f"--out={tmp_path}/labels.csv"]) == 0
        assert main(["evaluate", directory, f"--json={tmp_path}/edc.json"]) == 0
        assert main(["train-on-top", directory, "--comparator=tiny", "--epochs=1", f"--out={tmp_path}/model"]) == 0
    with pytest.raises(FaceworthError, match="inside the input"):
        faceworth.export(directory, "sdd-fiqa", finished.photos / "crops")


@pytest.mark.parametrize("name", ["out", "link"])
def test_calibration_is_never_the_output(finished, name):
    with pytest.raises(FaceworthError, match="--calibration"):
        finished.label(calibration=finished.directory / name)


def test_references_keep_leaves_a_finished_run_unchanged_and_prints_a_complete_command(finished, tmp_path, capsys):
    files = read_files(finished.directory)
    options = [f"--comparator=tiny={finished.network}", "--detector=none"]
    arguments = [str(finished.photos), f"--out={tmp_path}/list.csv", f"--keep={finished.output_directory}", *options]
    assert main(["references", *arguments, r"--subject=0(\d\d)/"]) == 0
    assert read_files(finished.directory) == files
    (command,) = (shlex.split(line)[1:] for line in capsys.readouterr().out.splitlines() if "faceworth label" in line)
    assert main([*command, "--dry-run"]) == 0
    with pytest.raises(FaceworthError, match="'00'.*'000'.*--subject"):
        finished.plan(references=[], reference_list=tmp_path / "list.csv")


@pytest.mark.parametrize("loss", ["subset", "missing files", "unreadable files", "embeddings"])
def test_rerun_on_a_shrunken_input_changes_nothing(dataset, loss):
    paths = sorted(dataset.photos.glob("*/[34].png"))
    rows = make_embedding_rows()
    lines = (f"{path},{path.parent.name}\n" for path in dataset.photos.glob("*/*"))
    manifest = dataset.directory / "m.csv"
    manifest.write_text("".join(["uri,subject\n", *lines]))

    def label(**options):
        if loss == "embeddings":
            return label_embeddings(rows, dataset.directory, **options)
        return dataset.label(manifest if loss == "missing files" else dataset.photos, **options)

    label()
    files = read_files(dataset.output_directory)
    for path in paths:
        path.write_bytes(b"x") if loss == "unreadable files" else path.unlink()
    del rows[-12:]
    with pytest.raises(FaceworthError, match="12 of the (30|96) .*--allow-removal"):
        label()
    remaining_files = read_files(dataset.output_directory)
    assert files.items() <= remaining_files.items() if loss == "unreadable files" else files == remaining_files
    assert sum(not row["error"] for row in label(allow_removal=True).values()) in (18, 84)


def test_renamed_input_suggests_its_old_name_and_is_not_embedded_again(dataset, pop_embedded_counts):
    dataset.label()
    pop_embedded_counts()
    renamed = dataset.photos.rename(dataset.directory / "photos_v2")
    with pytest.raises(FaceworthError, match=f"photos={renamed}.*--allow-removal"):
        dataset.plan(renamed)
    assert len(dataset.label(renamed, allow_removal=True)) == 30
    assert pop_embedded_counts() == {}


@pytest.mark.parametrize("can_exchange", [True, False])
def test_kill_at_any_moment_leaves_complete_labels_and_the_users_files(
    dataset, small_partitions, monkeypatch, can_exchange
):
    old_labels = dataset.label(write_scores=True)
    directory = dataset.output_directory
    users_files = ["labels/part-notes.txt", "scores/mine/a.csv", "embeddings/my-set/a.parquet", "report.html"]
    for name in users_files:
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text("mine")
    if not can_exchange:
        monkeypatch.setattr(publishing, "_exchange_paths", lambda *paths: False)
    is_publishing = lambda _: any(directory.glob(".staging/*/run.json"))  # noqa: E731
    with record_kill_states(directory, dataset.directory / "killed", is_publishing) as copies:
        new_labels = dataset.label(write_scores=True, scale="minmax")
    assert len(copies) > 4
    for copy in [*copies, directory]:
        assert read_rows_by_id(copy) in (old_labels, new_labels)
        assert not can_exchange or len(pq.read_table(list(copy.glob("labels/*.parquet")))) == 30
        publishing.recover_interrupted_run(str(copy))
        assert read_rows_by_id(copy) == new_labels
        assert [(copy / name).read_text() for name in users_files] == ["mine"] * 4
    with pytest.raises(FaceworthError, match="report.html exists"):
        dataset.plan(report=True)


def test_corrupt_shard_is_named_by_readers_and_recomputed_by_a_run(dataset, pop_embedded_counts):
    expected = dataset.label()
    pop_embedded_counts()
    shard = next(dataset.output_directory.glob("embeddings/tiny-*/*"))
    data = bytearray(shard.read_bytes())
    data[200] ^= 1
    shard.write_bytes(data)
    with pytest.raises(FaceworthError, match=f"{shard.name} is corrupt"):
        faceworth.evaluate(dataset.output_directory)
    assert dataset.label(fusion="min") == expected
    assert 0 < pop_embedded_counts()["tiny"] <= 6


def test_crops_are_cut_only_from_the_labelled_bytes(dataset):
    dataset.label()
    shutil.copy(dataset.photos / "001/1.png", dataset.photos / "000/1.png")
    with pytest.raises(FaceworthError, match="000/1.png has changed"):
        faceworth.FaceDataset(dataset.output_directory)[0]
    with pytest.raises(FaceworthError, match="000/1.png has changed"):
        faceworth.export(dataset.output_directory, "webdataset", dataset.directory / "shards")


def test_calibration_recognises_its_references_by_content_and_selects_those_of_new_subjects(finished, tmp_path):
    photos = write_crops(tmp_path / "photos", 8, 7)
    (photos / "001/6.png").replace(photos / "001/0.png")
    labels = finished.label(
        photos, tmp_path / "out", references=[], calibration=finished.output_directory, min_separation=99
    )
    origins = {sample_id: row["reference_origin"] for sample_id, row in labels.items() if row["role"] == "reference"}
    assert labels["001/0.png"]["label"] > 50
    assert {sample_id[:3]: origin for sample_id, origin in origins.items()} == {
        **dict.fromkeys(["000", "002", "003", "004", "005"], "given"),
        **dict.fromkeys(["006", "007"], "selected"),
    }


def test_vectors_never_reach_the_labels_nor_values_the_report_without_slice(tmp_path):
    vector = np.random.default_rng(0).normal(size=32).astype(np.float32)
    vectors = {
        "text": " ".join(map(str, vector)),
        "json": str(vector.tolist()),
        "binary": vector.tobytes(),
        "base64": base64.b64encode(vector.tobytes()).decode(),
        "int8": (10 * vector).astype(np.int8).tolist(),
        "struct": {"values": vector.tolist()},
        **{f"f{index}": float(value) for index, value in enumerate(vector)},
    }
    rows = [
        row | vectors | {"date_of_birth": "1984-02-29", "tags": [1, 2], "late": None}
        for row in make_embedding_rows(subject_count=270)
    ]
    rows[-1]["late"] = vectors["text"]
    labels = label_embeddings(rows, tmp_path, report=True)
    assert labels["269/7"].keys() & {*vectors, "date_of_birth", "tags"} == {"date_of_birth", "tags"}
    assert labels["269/7"]["late"] is None
    assert "1984-02-29" not in (tmp_path / "out/report.html").read_text()
    assert main(["report", str(tmp_path / "out"), "--slice=Date of birth"]) == 0
    assert "1984-02-29" in (tmp_path / "out/report.html").read_text()
