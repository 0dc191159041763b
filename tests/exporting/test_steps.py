import csv
import json
import os
import signal
import subprocess
import sys
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest
from filelock import FileLock
from torchvision.datasets import ImageFolder

import faceworth
from faceworth import FaceworthError, filesystem
from faceworth.exporting import shard_writer
from faceworth.filesystem.directories import delete_directory, list_files
from faceworth.runners import create_runner
from tests.filesystem.object_servers import serve_gcs
from tests.helpers import read_files

CROP_FORMATS = ["sdd-fiqa", "webdataset", "imagefolder"]
BEAM_OPTIONS = ["--direct_num_workers=2"]  # With any option of Beam, a local export runs the graph.

pytestmark = pytest.mark.usefixtures("small_shards")


def list_training_rows(dataset, min_label=0):
    rows = [row for row in dataset.rows.values() if row["label"] is not None and row["label"] >= min_label]
    return [row for row in rows if not {"wrong_subject", "wrong_reference", "duplicate_image"} & set(row["flags"])]


def export_and_delete(dataset, export_format, directory):
    """Return the files of an uninterrupted export to `directory`, on whose path the lists of sdd-fiqa depend."""
    faceworth.export(dataset.output_directory, export_format, directory)
    files = read_files(directory)
    delete_directory(str(directory))
    return files


def interrupt_export(dataset, export_format, directory, on_third_shard=None):
    """Export two shards, and then call `on_third_shard` or raise KeyboardInterrupt."""
    read_crops = shard_writer.read_crops
    calls = []

    def read_two_shards(rows):
        calls.append(len(rows))
        if len(calls) == 3:
            if on_third_shard is None:
                raise KeyboardInterrupt
            on_third_shard()
        return read_crops(rows)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shard_writer, "read_crops", read_two_shards)
        faceworth.export(dataset.output_directory, export_format, directory)


@pytest.mark.parametrize("export_format", CROP_FORMATS)
def test_beam_graph_writes_the_bytes_of_the_local_export(noisy_run, tmp_path, export_format):
    expected_files = export_and_delete(noisy_run, export_format, tmp_path)
    faceworth.export(noisy_run.output_directory, export_format, tmp_path, beam_options=BEAM_OPTIONS)
    assert read_files(tmp_path) == expected_files


def test_sdd_fiqa_numbers_the_rows_that_reach_min_label_in_input_order(noisy_run, tmp_path):
    expected_rows = list_training_rows(noisy_run, min_label=50)
    assert 17 < len(expected_rows) < len(list_training_rows(noisy_run))
    assert faceworth.export(noisy_run.output_directory, "sdd-fiqa", tmp_path, min_label=50) == len(expected_rows)
    lines = (tmp_path / "labels.txt").read_text().splitlines()
    for number, (line, row) in enumerate(zip(lines, expected_rows, strict=True), start=1):
        path, label = line.split("\t")
        assert path.startswith(f"{tmp_path}/images/0000/{number:08d}_{row['subject']}_")
        assert int(label) == row["label"]
    assert len(list(tmp_path.glob("images/*/*"))) == len(lines)


def test_webdataset_has_full_shards_and_consecutive_keys(noisy_run, tmp_path):
    faceworth.export(noisy_run.output_directory, "webdataset", tmp_path, split="train", min_label=50)
    expected_ids = [row["sample_id"] for row in list_training_rows(noisy_run, 50) if row["split"] == "train"]
    samples = []
    for path in sorted(tmp_path.iterdir()):
        with tarfile.open(path) as archive:
            for name in archive.getnames()[2::3]:
                samples.append((path.name, name, json.load(archive.extractfile(name))["sample_id"]))
    assert len(samples) > 17
    assert samples == [
        (f"train-{index // 17:05d}.tar", f"train-{index:08d}.json", sample_id)
        for index, sample_id in enumerate(expected_ids)
    ]


def test_csv_has_the_references_and_the_rows_that_reach_min_label(noisy_run, tmp_path):
    faceworth.export(noisy_run.output_directory, "csv", tmp_path / "labels.csv", min_label=50)
    rows = csv.DictReader((tmp_path / "labels.csv").read_text("utf-8-sig").splitlines())
    assert [row["sample_id"] for row in rows] == [
        row["sample_id"] for row in noisy_run.rows.values() if row["role"] == "reference" or (row["label"] or 0) >= 50
    ]


@pytest.mark.parametrize("export_format", CROP_FORMATS)
def test_interrupted_export_resumes_and_keeps_its_files(noisy_run, tmp_path, export_format):
    expected_files = export_and_delete(noisy_run, export_format, tmp_path)
    with pytest.raises(KeyboardInterrupt):
        interrupt_export(noisy_run, export_format, tmp_path)
    assert (tmp_path / "incomplete-export").is_dir()
    assert not (tmp_path / "labels.txt").exists()
    truncated_path, *kept_paths = [*tmp_path.rglob("*.png"), *tmp_path.glob("*.tar")]
    truncated_path.write_bytes(b"")
    inodes = [path.stat().st_ino for path in kept_paths]

    faceworth.export(noisy_run.output_directory, export_format, tmp_path)
    assert read_files(tmp_path) == expected_files
    assert not (tmp_path / "incomplete-export").exists()
    assert [path.stat().st_ino for path in kept_paths] == inodes


def test_export_to_an_object_store_resumes(noisy_run, tmp_path, monkeypatch):
    expected_files = export_and_delete(noisy_run, "imagefolder", tmp_path)
    with serve_gcs(monkeypatch) as bucket:
        create_runner("direct", bucket.beam_options)  # Sets the storage options of this process
        directory = f"{bucket.url}/clean"
        with pytest.raises(KeyboardInterrupt):
            interrupt_export(noisy_run, "imagefolder", directory)
        faceworth.export(noisy_run.output_directory, "imagefolder", directory)
        files = {Path(name): filesystem.read_bytes(f"{directory}/{name}") for name in list_files(directory)}
    assert files == expected_files


def test_killed_export_is_unreadable_until_it_resumes_and_imports_no_beam(noisy_run, tmp_path):
    expected_files = export_and_delete(noisy_run, "imagefolder", tmp_path)
    script = """
import os, signal, sys, faceworth
replace_file = os.replace
def kill_before_a_rename(source, target):
    if "/005/" in target:
        assert "apache_beam" not in sys.modules and "torch" not in sys.modules
        os.kill(os.getpid(), signal.SIGKILL)
    replace_file(source, target)
os.replace = kill_before_a_rename
faceworth.export(sys.argv[1], "imagefolder", sys.argv[2])
"""
    process = subprocess.run([sys.executable, "-c", script, noisy_run.output_directory, tmp_path])
    assert process.returncode == -signal.SIGKILL
    assert list(tmp_path.glob("005/.*.partial"))
    with pytest.raises(FileNotFoundError, match="incomplete-export"):
        ImageFolder(tmp_path)
    faceworth.export(noisy_run.output_directory, "imagefolder", tmp_path)
    assert read_files(tmp_path) == expected_files


def test_incomplete_export_of_other_options_or_another_run_is_rejected(noisy_run, tmp_path, monkeypatch):
    directory = tmp_path / "export"
    with pytest.raises(KeyboardInterrupt):
        interrupt_export(noisy_run, "imagefolder", directory)
    files = read_files(directory)
    with pytest.raises(FaceworthError, match="min_label was None and is now 30"):
        faceworth.export(noisy_run.output_directory, "imagefolder", directory, min_label=30)
    with pytest.raises(FaceworthError, match="format was imagefolder and is now webdataset"):
        faceworth.export(noisy_run.output_directory, "webdataset", directory)
    with FileLock(directory / "incomplete-export/.lock"), pytest.raises(FaceworthError, match="another export"):
        faceworth.export(noisy_run.output_directory, "imagefolder", directory)
    later_run = replace(faceworth.read_run(noisy_run.output_directory), id="later")
    monkeypatch.setattr("faceworth.commands.export_crops.read_run", lambda _: later_run)
    with pytest.raises(FaceworthError, match="run was .* and is now later"):
        faceworth.export(noisy_run.output_directory, "imagefolder", directory)
    assert read_files(directory) == files


@pytest.mark.parametrize("name", ["notes.txt", "incomplete-export/export.json"])
def test_directory_with_a_users_file_is_rejected(noisy_run, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    files = read_files(tmp_path)
    with pytest.raises(FaceworthError, match="new or empty directory"):
        faceworth.export(noisy_run.output_directory, "webdataset", tmp_path)
    assert read_files(tmp_path) == files


def test_task_stops_when_its_export_is_deleted(noisy_run, tmp_path):
    with pytest.raises(FaceworthError, match="deleted or replaced"):
        interrupt_export(noisy_run, "imagefolder", tmp_path, lambda: delete_directory(str(tmp_path)))
    assert not tmp_path.exists()


@pytest.mark.parametrize(
    ("export_format", "expected_names"), [("imagefolder", ["index.csv"]), ("webdataset", [])], ids=str
)
def test_graph_completes_an_export_without_rows(noisy_run, tmp_path, export_format, expected_names):
    (split, *_) = {"train", "validation", "test"} - {row["split"] for row in noisy_run.rows.values()}
    options = {"split": split, "beam_options": BEAM_OPTIONS}
    assert faceworth.export(noisy_run.output_directory, export_format, tmp_path, **options) == 0
    assert os.listdir(tmp_path) == expected_names


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_label": 101}, "--min-label"),
        ({"min_label": float("nan")}, "--min-label"),
        ({"no_face_as_zero": True}, "--no-face-as-zero"),
        ({"runner": "spark"}, "--runner"),
        ({"beam_options": ["--min-label=3"]}, "must precede --"),
    ],
)
def test_invalid_option_is_rejected_before_anything_is_written(noisy_run, tmp_path, options, message):
    with pytest.raises(FaceworthError, match=message):
        faceworth.export(noisy_run.output_directory, "imagefolder", tmp_path / "export", **options)
    assert not (tmp_path / "export").exists()
