"""`label --corrections`, against the labels of an input that was corrected by hand."""

import csv
import random
import shutil
from types import SimpleNamespace

import apache_beam as beam
import numpy as np
import pytest

import faceworth
from faceworth import FaceworthError
from faceworth.schemas.fingerprints import hash_keys
from faceworth.schemas.options import SPLITS
from faceworth.scoring.utility import compute_split_indices
from faceworth.storage import partitions
from faceworth.storage.corrections import read_corrections, restore_listed_keys
from faceworth.transforms.embed_block import BlockEmbedder
from tests.helpers import label_embeddings, make_embedding_rows, read_rows_by_id, write_parquet
from tests.planted import create_group_photo
from tests.transforms.helpers import create_pipeline

_DIMENSIONS = (128, 96)
_EMBEDDING_COLUMNS = ("embedding_a", "embedding_b")


@pytest.fixture
def rows_by_id(monkeypatch):
    monkeypatch.setattr(partitions, "PARTITION_ROWS", (20, 40))
    rows = make_embedding_rows(subject_count=14, dimensions=_DIMENSIONS)
    return {row["sample_id"]: row for row in rows}


def write_corrections(directory, rows, header=("sample_id", "action", "subject")):
    path = directory / "corrections.csv"
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def replace_with_strangers(rows_by_id, sample_ids):
    """Give each of the rows the embeddings of another person who is no subject."""
    strangers = make_embedding_rows(seed=1, images_per_subject=1, dimensions=_DIMENSIONS)
    for sample_id, stranger in zip(sample_ids, strangers, strict=False):
        for name in _EMBEDDING_COLUMNS:
            rows_by_id[sample_id][name] = stranger[name]


def assert_same_labels(labels, expected, ignored_columns=()):
    """The rows may be in other ranges, which changes the order of float32 sums in scores of up to 100."""
    for sample_id, expected_row in expected.items():
        for name, value in expected_row.items():
            if name not in ignored_columns:
                assert labels[sample_id][name] == pytest.approx(value, abs=1e-4), (sample_id, name)


def get_flags(labels):
    return {sample_id: row["flags"] for sample_id, row in labels.items() if row["flags"]}


def test_moves_merges_and_drops_give_the_labels_of_the_clean_input(rows_by_id, tmp_path):
    dropped_ids = ["002/5", "006/0", *(f"011/{index}" for index in range(8))]
    rows_by_id["000/4"]["role"] = "reference"
    clean_rows = [dict(row) for row in rows_by_id.values() if row["sample_id"] not in dropped_ids]
    expected = label_embeddings(clean_rows, tmp_path, "expected")

    replace_with_strangers(rows_by_id, dropped_ids[:2])
    wrong_subjects = {"001/3": "012", "013/2": "003", "009/7": "-1"}
    wrong_subjects |= {f"000/{index}": "alias" for index in range(4, 8)}
    corrections = [(sample_id, "drop", "") for sample_id in dropped_ids]
    for sample_id, subject in wrong_subjects.items():
        corrections.append((sample_id, "move", rows_by_id[sample_id]["subject"]))
        rows_by_id[sample_id]["subject"] = subject
    random.Random(0).shuffle(corrections)
    labels = label_embeddings(list(rows_by_id.values()), tmp_path, corrections=write_corrections(tmp_path, corrections))

    assert_same_labels(labels, expected)
    for sample_id in dropped_ids:
        row = labels[sample_id]
        assert (row["status"], row["role"], row["flags"], row["subject"]) == ("excluded", "probe", [], sample_id[:3])
        assert (row["label"], row["pooled_label"], row["embedding_norm_a"]) == (None, None, None)
    run = faceworth.read_run(tmp_path / "out")
    expected_calibration = faceworth.read_run(tmp_path / "expected").calibration["a"]
    assert vars(run.calibration["a"]) == pytest.approx(vars(expected_calibration), abs=1e-6)
    assert run.corrections == {"move": 7, "keep": 0, "drop": 10, "absent": 0}
    assert run.counts["status"]["excluded"] == 10


def test_decided_images_of_a_pcollection_are_not_flagged_again_and_are_in_the_calibration(rows_by_id, tmp_path):
    replace_with_strangers(rows_by_id, ["001/3", "002/3", "003/0", "004/0", "005/3"])
    rows_by_id["repeat"] = rows_by_id["006/2"] | {"sample_id": "repeat"}
    corrections = [("001/3", "keep", ""), ("002/3", "move", "007"), ("003/0", "keep", "003"), ("004/1", "keep", "")]
    corrections.append(("repeat", "keep", ""))

    path = write_corrections(tmp_path, corrections)
    options = {"corrections": path, "runner": "flink", "report": False}
    with faceworth.open_job(None, tmp_path / "out", **options) as job, create_pipeline() as pipeline:
        path.unlink()  # A cluster's workers read the staged copy.
        _ = pipeline | beam.Create(rows_by_id.values()) | faceworth.LabelFaces(job)

    labels = read_rows_by_id(tmp_path / "out")
    expected_flags = {f"004/{index}": ["wrong_reference"] for index in range(2, 8)}
    expected_flags |= {"004/0": ["wrong_subject", "weak_reference"], "005/3": ["wrong_subject"]}
    assert get_flags(labels) == expected_flags
    assert (labels["002/3"]["subject"], labels["002/3"]["split"]) == ("007", labels["007/1"]["split"])
    unflagged_probes = [row for row in labels.values() if row["role"] == "probe" and not row["flags"]]
    calibration = faceworth.read_run(tmp_path / "out").calibration["a"]
    assert calibration.mated_count == len(unflagged_probes) == 14 * 7 + 1 - 7
    assert calibration.mated_mean == pytest.approx(np.mean([row["mated_mean_a"] for row in unflagged_probes]))


def test_keeping_most_images_of_two_duplicate_subjects_separates_only_them(rows_by_id, tmp_path):
    subjects = sorted({row["subject"] for row in rows_by_id.values()})
    split_indices = compute_split_indices(hash_keys("set", subjects))
    splits = {subject: SPLITS[index] for subject, index in zip(subjects, split_indices, strict=True)}
    other_subject = next(subject for subject in splits if splits[subject] != splits["000"])
    second_subject = next(subject for subject in splits if subject not in ("000", other_subject))
    for subject, alias in (("000", other_subject), (second_subject, "alias")):
        for index in range(8):
            rows_by_id.pop(f"{alias}/{index}", None)
        for index in range(4, 8):
            rows_by_id[f"{subject}/{index}"] |= {"subject": alias, "role": "reference" if index == 4 else "probe"}
    kept_ids = [*(f"000/{index}" for index in range(7)), f"{second_subject}/1", f"{second_subject}/5"]
    corrections = write_corrections(tmp_path, [(sample_id, "keep", "") for sample_id in kept_ids])

    labels = label_embeddings(list(rows_by_id.values()), tmp_path, corrections=corrections)

    flagged_ids = [f"{second_subject}/{index}" for index in (0, 2, 3, 4, 6, 7)]
    assert get_flags(labels) == {sample_id: ["duplicate_subject"] for sample_id in flagged_ids}
    assert (labels["000/0"]["split"], labels["000/7"]["split"]) == (splits["000"], splits[other_subject])


def test_move_to_another_dataset_gives_the_labels_of_that_input(rows_by_id, tmp_path):
    first_rows = list(rows_by_id.values())
    second_rows = make_embedding_rows(seed=2, subject_count=6, dimensions=_DIMENSIONS)
    misfiled_ids = ["001/3", "013/3"]  # The second data set has the first of them too.
    for sample_id, source in zip(misfiled_ids, [second_rows.pop(20), second_rows.pop(20)], strict=True):
        rows_by_id[sample_id] |= {name: source[name] for name in _EMBEDDING_COLUMNS}
    moved_rows = [
        rows_by_id["001/3"] | {"subject": "002", "sample_id": "first:001/3"},
        rows_by_id["013/3"] | {"subject": "002"},
    ]

    def label_datasets(name, first, second, **options):
        inputs = {"first": write_parquet(first, tmp_path / "1.parquet")}
        inputs["second"] = write_parquet(second, tmp_path / "2.parquet")
        faceworth.label(inputs, tmp_path / name, report=False, **options)
        return {(row["dataset"], row["sample_id"]): row for row in faceworth.read_labels(tmp_path / name).to_pylist()}

    remaining_rows = [row for row in first_rows if row["sample_id"] not in misfiled_ids]
    expected = label_datasets("expected", remaining_rows, second_rows + moved_rows)
    header = ("dataset", "sample_id", "action", "subject", "subject_dataset")
    rows = [("first", sample_id, "move", "002", "second") for sample_id in misfiled_ids]
    labels = label_datasets("out", first_rows, second_rows, corrections=write_corrections(tmp_path, rows, header))

    assert labels.keys() == expected.keys()
    assert_same_labels(labels, expected)
    stored = read_corrections(tmp_path / "out")
    assert stored["sample_id"].to_pylist() == misfiled_ids
    assert stored["labelled_sample_id"].to_pylist() == ["first:001/3", "013/3"]
    job = SimpleNamespace(output_directory=tmp_path / "out")
    listed_keys = restore_listed_keys(job, hash_keys("second", ["first:001/3", "000/0"]))
    assert set(listed_keys) == {*hash_keys("first", ["001/3"]), *hash_keys("second", ["000/0"])}


def test_corrections_embed_nothing_and_variants_follow_their_source(dataset, pop_embedded_counts):
    shutil.copytree(dataset.photos, dataset.directory / "clean/photos")
    (dataset.directory / "clean/photos/003/2.png").unlink()
    expected = dataset.label(dataset.directory / "clean/photos", dataset.directory / "expected")
    (dataset.photos / "000/4.png").rename(dataset.photos / "005/9.png")
    assert dataset.label(augment=1)["005/9.png#variant-1"]["subject"] == "005"
    pop_embedded_counts()
    corrections = write_corrections(dataset.directory, [("005/9.png", "move", "000"), ("003/2.png", "drop", "")])

    labels = dataset.label(augment=1, corrections=corrections)

    assert pop_embedded_counts() == {}
    expected["005/9.png"] = expected.pop("000/4.png")
    assert_same_labels(labels, expected, ignored_columns=("sample_id", "uri"))
    variant = labels["005/9.png#variant-1"]
    assert (variant["subject"], variant["split"], variant["flags"]) == ("000", expected["000/1.png"]["split"], [])
    assert "003/2.png#variant-1" not in labels
    assert len(faceworth.FaceDataset(dataset.output_directory)) == 2 * (6 * 4 - 1)


def test_corrections_survive_reruns_growth_and_a_removed_image_until_the_table_changes(dataset):
    def plan_notes(**options):
        return "\n".join(dataset.plan(**options).counts.notes)

    corrections = write_corrections(dataset.directory, [("001/1.png", "drop", ""), ("002/1.png", "drop", "")])
    dataset.label(corrections=corrections)
    assert dataset.plan(corrections=corrections).is_up_to_date

    (dataset.photos / "001/1.png").rename(dataset.directory / "removed.png")
    assert "1 corrected images have left the input, such as 001/1.png" in plan_notes(corrections=corrections)
    assert dataset.label()["002/1.png"]["status"] == "excluded"
    assert faceworth.read_run(dataset.output_directory).corrections == {"move": 0, "keep": 0, "drop": 1, "absent": 1}
    (dataset.directory / "removed.png").rename(dataset.photos / "001/1.png")
    assert "2 dropped, as in the previous run" in plan_notes()

    write_corrections(dataset.directory, [])
    assert "2 corrections of the previous run are not in" in plan_notes(corrections=corrections)

    (stored_path,) = dataset.output_directory.glob("embeddings/runs/*/corrections.parquet")
    stored_path.write_bytes(stored_path.read_bytes()[1:])
    with pytest.raises(FaceworthError, match="has corrections, but their copy .* is missing or corrupt"):
        dataset.label()
    assert "0 moved, 0 kept, 0 dropped" in plan_notes(corrections=corrections)


def test_dropping_a_group_photo_embeds_no_other_face_again(data_directory, real_models, tmp_path, monkeypatch):
    subject_ids = ("001", "002", "003")
    for subject_id in subject_ids:
        directory = tmp_path / "photos" / subject_id
        directory.mkdir(parents=True)
        paths = sorted(data_directory.glob(f"data/london/*_[f3]*/{subject_id}_*"))
        for path in paths[:3]:
            shutil.copy(path, directory)
        (bystander_path,) = data_directory.glob(f"data/london/neutral_front/01{subject_id[-1]}_*")
        create_group_photo(paths[3], bystander_path).save(directory / "group.jpg")
    models = real_models | {"comparators": {"arcface": real_models["comparators"]["arcface"]}}
    options = models | {"precision": "float32", "report": False}
    faceworth.label(tmp_path / "photos", tmp_path / "out", **options)
    expected = read_rows_by_id(tmp_path / "out")
    monkeypatch.setattr(BlockEmbedder, "embed_other_faces", None)
    corrections = write_corrections(tmp_path, [("001/group.jpg", "drop", "")])

    faceworth.label(tmp_path / "photos", tmp_path / "out", corrections=corrections, **options)

    labels = read_rows_by_id(tmp_path / "out")
    assert labels["001/group.jpg"]["box"] != expected["001/group.jpg"]["box"]  # The bystander's, which is primary
    for sample_id in ("002/group.jpg", "003/group.jpg"):
        for name in ("box", "embedding_norm_arcface", "serfiq_arcface", "mated_mean_arcface"):
            assert labels[sample_id][name] == expected[sample_id][name]


def test_invalid_row_stops_a_run_before_inference(dataset, pop_embedded_counts):
    corrections = write_corrections(dataset.directory, [("001/1.png", "keep", ""), ("001/9.png", "drop", "")])
    with pytest.raises(FaceworthError, match=r"corrections.csv, row 3: no image .* '001/9.png'"):
        dataset.label(corrections=corrections)
    assert pop_embedded_counts() == {}
