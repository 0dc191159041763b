"""The identity flags, on synthetic embeddings."""

import pytest

import faceworth
from faceworth.transforms import EmbedFaces
from faceworth.transforms.identities import CheckIdentities
from tests.helpers import label_embeddings, make_embedding_rows
from tests.transforms.helpers import apply_transform, run_stages


@pytest.fixture
def rows_by_id(small_partitions, monkeypatch):
    monkeypatch.setattr("faceworth.transforms.identities._SUBJECTS_PER_TASK", 7)
    return {row["sample_id"]: row for row in make_embedding_rows(subject_count=20, dimensions=(128, 96))}


def label_and_get_flags(rows_by_id, directory):
    labels = label_embeddings(list(rows_by_id.values()), directory)
    return labels, {sample_id: row["flags"] for sample_id, row in labels.items() if row["flags"]}


def replace_embeddings(row, source):
    row |= {name: source[name] for name in ("embedding_a", "embedding_b")}


def test_clean_data_has_no_flag(rows_by_id, tmp_path):
    assert label_and_get_flags(rows_by_id, tmp_path)[1] == {}


def test_mislabelled_probe_is_flagged_but_a_probe_of_nobody_is_not(rows_by_id, tmp_path):
    rows_by_id["003/4"]["subject"] = "011"
    replace_embeddings(rows_by_id["005/2"], make_embedding_rows(seed=1, dimensions=(128, 96))[0])
    labels, flags = label_and_get_flags(rows_by_id, tmp_path)
    assert flags == {"003/4": ["wrong_subject"]}
    assert (labels["003/4"]["resembles_dataset"], labels["003/4"]["resembles_subject"]) == ("set", "003")
    assert labels["005/2"]["band"] == "deficient"


def test_reference_of_another_person_flags_its_probes_even_if_there_is_only_one(rows_by_id, tmp_path):
    other_rows = make_embedding_rows(seed=1, dimensions=(128, 96))
    replace_embeddings(rows_by_id["007/0"], other_rows[0])
    replace_embeddings(rows_by_id["009/0"], other_rows[8])
    for index in range(2, 8):
        del rows_by_id[f"009/{index}"]
    expected = {sample_id: ["wrong_reference"] for sample_id in ["009/1", *(f"007/{index}" for index in range(1, 8))]}
    assert label_and_get_flags(rows_by_id, tmp_path)[1] == expected | {"007/0": ["weak_reference"]}


def test_duplicate_subjects_are_flagged_and_share_a_split(rows_by_id, tmp_path):
    splits = {row["subject"]: row["split"] for row in label_and_get_flags(rows_by_id, tmp_path)[0].values()}
    other_subject = next(subject for subject in splits if splits[subject] != splits["000"])
    for index in range(8):
        del rows_by_id[f"{other_subject}/{index}"]
    for index in range(4, 8):
        rows_by_id[f"000/{index}"] |= {"subject": other_subject, "role": "probe" if index > 4 else "reference"}
    labels, flags = label_and_get_flags(rows_by_id, tmp_path)
    assert flags == {f"000/{index}": ["duplicate_subject"] for index in range(8)}
    assert [labels[f"000/{index}"]["resembles_subject"] for index in (0, 7)] == [other_subject, "000"]
    assert labels["000/0"]["split"] == labels["000/7"]["split"]


def test_one_reference_is_selected_for_each_subject_across_partitions(dataset, small_partitions):
    expected = dataset.label(out=dataset.directory / "expected", references=[])
    with faceworth.open_job(dataset.photos, dataset.output_directory, **dataset.options | {"references": []}) as job:
        (run,) = apply_transform(CheckIdentities(), run_stages(job, EmbedFaces))
    offset, actual = 0, []
    for partition in run.plan.partitions:
        actual += [list(expected)[offset + row] for row in sorted(run.selected_references.get(partition.name, []))]
        offset += partition.row_count
    assert len(run.plan.partitions) > 1
    assert [sample_id[:3] for sample_id in actual] == [f"{subject:03d}" for subject in range(6)]
    assert actual == [sample_id for sample_id, row in expected.items() if row["role"] == "reference"]
