import csv
import shutil
import stat
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from torchvision.datasets import ImageFolder

import faceworth
from faceworth.cli import main
from faceworth.exporting.file_names import append_hash, create_distinct_names
from faceworth.exporting.subjects import SubjectScan, find_persons
from faceworth.readers.crops import read_crops
from faceworth.readers.row_selection import RowSelection

OMITTED_IDS = {"000/mislabelled.png", "000/dot.png", "003/repeat.png", "004/reference copy.png", "alias/copy.png"}


def read_index(directory):
    with open(directory / "index.csv", encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def list_photo_ids(dataset):
    return {path.relative_to(dataset.photos).as_posix() for path in dataset.photos.glob("*/*")}


@pytest.mark.usefixtures("small_shards")
def test_torchvision_reads_each_clean_photo_in_its_persons_class(noisy_run, tmp_path, capsys):
    directory = tmp_path / "clean"
    assert main(["export", str(noisy_run.output_directory), "--format=imagefolder", f"--out={directory}"]) == 0
    assert "Classes: 12, of which 1 have only one image" in capsys.readouterr().out
    sample_ids = {row["path"]: row["sample_id"] for row in read_index(directory)}
    assert sorted(sample_ids.values()) == sorted(list_photo_ids(noisy_run) - OMITTED_IDS)

    images = ImageFolder(directory)
    assert images.classes == [f"{index:03d}" for index in range(12)]
    assert len(images) == len(sample_ids)
    for (path, _), (crop, class_index) in zip(images.samples, images, strict=True):
        sample_id = sample_ids[Path(path).relative_to(directory).as_posix()]
        assert images.classes[class_index] == sample_id.split("/")[0].replace("alias", "002")
        (expected_crop,) = read_crops(pa.Table.from_pylist([noisy_run.rows[sample_id]]))
        assert np.array_equal(crop, expected_crop)
        assert stat.S_IMODE(Path(path).stat().st_mode) == 0o600
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700


def test_keep_wrong_subject_includes_the_mislabelled_photo(noisy_run, tmp_path):
    faceworth.export(noisy_run.output_directory, "imagefolder", tmp_path, keep_wrong_subject=True)
    assert {row["sample_id"] for row in read_index(tmp_path)} & OMITTED_IDS == {"000/mislabelled.png"}


def test_min_label_keeps_references_and_omits_unlabelled_photos(noisy_run, tmp_path):
    rows = [noisy_run.rows[sample_id] for sample_id in list_photo_ids(noisy_run) - OMITTED_IDS]
    labels = sorted(row["label"] for row in rows if row["label"] is not None)
    min_label = labels[len(labels) // 2]
    assert labels[0] < min_label
    expected_ids = {row["sample_id"] for row in rows if row["role"] == "reference" or (row["label"] or 0) >= min_label}
    assert "011/1.png" not in expected_ids
    faceworth.export(noisy_run.output_directory, "imagefolder", tmp_path, min_label=np.int64(min_label))
    # Where the kept copy of a photo is below the minimum, its repeat in the alias may reach it.
    assert {row["sample_id"] for row in read_index(tmp_path)} - {"alias/copy.png"} == expected_ids


def test_row_that_is_excluded_or_has_no_subject_is_not_selected():
    rows = [
        {"sample_id": "kept", "subject": "a", "status": "ok", "flags": ["duplicate_subject"]},
        {"sample_id": "dropped", "subject": "a", "status": "excluded", "flags": []},
        {"sample_id": "weak", "subject": "a", "status": "ok", "flags": ["weak_reference"]},
        {"sample_id": "anonymous", "subject": None, "status": "no_reference", "flags": []},
    ]
    selected_rows = RowSelection().select_recognition_rows(pa.Table.from_pylist(rows))
    assert selected_rows["sample_id"].to_pylist() == ["kept"]


def test_equal_and_unsafe_subjects_of_two_data_sets_get_their_own_directories(dataset):
    subjects = {"000": "../up", "001": "Ann", "002": "ann", "003": "incomplete-export", "004": "王伟", "005": "Ann"}
    inputs = {}
    for name, directories in {"first": list(subjects)[:5], "second": ["005"]}.items():
        lines = ["uri,subject,role"]
        for directory in directories:
            lines.append(f"photos/{directory}/0.png,{subjects[directory]},reference")
            lines += [f"photos/{directory}/{index}.png,{subjects[directory]},probe" for index in range(1, 5)]
        inputs[name] = dataset.directory / f"{name}.csv"
        inputs[name].write_text("\n".join(lines))
    dataset.label(inputs, references=[])
    shutil.rmtree(dataset.output_directory / "embeddings")

    directory = dataset.directory / "clean"
    assert faceworth.export(dataset.output_directory, "imagefolder", directory) == 30
    images = ImageFolder(directory)
    assert len({name.lower() for name in images.classes}) == 6
    assert np.bincount(images.targets).tolist() == [5] * 6
    assert "王伟" in images.classes
    assert len({(row["class"], row["dataset"], row["subject"]) for row in read_index(directory)}) == 6


def test_names_are_valid_and_distinct_on_every_file_system():
    plain_names = {"Ada Lovelace": "Ada_Lovelace", "m.0107_f": "m.0107_f", "007": "007", "a/../b": "a_.._b"}
    plain_names |= {"nul.txt": "_nul.txt", "-rf": "rf", ".hidden.": "hidden", "C:\\x\n": "C_x_", "é" * 200: "é" * 50}
    ambiguous_texts = ["..", "", "Jos\u00e9", "Jose\u0301", "Ali", "al\u0131", "x y", "x?y", "INDEX.csv"]
    ambiguous_texts.append(append_hash("Ali", "Ali"))
    texts = [*plain_names, *ambiguous_texts]
    names = dict(zip(texts, create_distinct_names(texts, texts, ["index.csv"]), strict=True))
    assert {text: names[text] for text in plain_names} == plain_names
    assert len({name.upper() for name in names.values()} - {"INDEX.CSV", "", ".."}) == len(texts)


def test_aliases_are_merged_through_a_subject_that_is_not_exported():
    scan = SubjectScan({"b", "c", "d", "e"}, {("c", "a"), ("b", "a"), ("d", "c")})
    assert find_persons(scan) == {"b": "b", "c": "b", "d": "b", "e": "e"}
