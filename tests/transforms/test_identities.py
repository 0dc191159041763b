"""The identity flags, on synthetic embeddings."""

import itertools
import random
import shutil
from collections import Counter

import numpy as np
import pytest

from faceworth.storage import partitions
from tests.helpers import get_column, label_embeddings, make_embedding_rows


@pytest.fixture
def rows_by_id(small_partitions, monkeypatch):
    monkeypatch.setattr("faceworth.transforms.match._QUERIES_PER_TILE", 7)
    return {row["sample_id"]: row for row in make_embedding_rows(subject_count=20, dimensions=(128, 96))}


def label_and_get_flags(rows_by_id, directory):
    labels = label_embeddings(list(rows_by_id.values()), directory)
    return labels, {sample_id: row["flags"] for sample_id, row in labels.items() if row["flags"]}


def replace_embeddings(row, source):
    row |= {name: source[name] for name in ("embedding_a", "embedding_b")}


def test_clean_data_has_no_flag(rows_by_id, tmp_path):
    assert label_and_get_flags(rows_by_id, tmp_path)[1] == {}


def test_reference_of_another_person_flags_its_probes_even_if_there_is_only_one(rows_by_id, tmp_path):
    other_rows = make_embedding_rows(seed=1, dimensions=(128, 96))
    replace_embeddings(rows_by_id["007/0"], other_rows[0])
    replace_embeddings(rows_by_id["009/0"], other_rows[8])
    for index in range(2, 8):
        del rows_by_id[f"009/{index}"]
    expected = {sample_id: ["wrong_reference"] for sample_id in ["009/1", *(f"007/{index}" for index in range(1, 8))]}
    assert label_and_get_flags(rows_by_id, tmp_path)[1] == expected | {"007/0": ["wrong_subject", "weak_reference"]}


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


def test_references_do_not_depend_on_the_partitions(dataset, monkeypatch):
    expected = dataset.label(out=dataset.directory / "expected", references=[])
    monkeypatch.setattr(partitions, "PARTITION_ROWS", (3, 6))
    assert get_column(dataset.label(references=[]), "role") == get_column(expected, "role")
    assert Counter(row["subject"] for row in expected.values() if row["role"] == "reference").total() == 6


def test_flagged_rows_change_neither_the_calibration_nor_any_other_label(rows_by_id, tmp_path):
    """The errors are a stranger, a misfiled photo, a second person, and a subject whose reference is a stranger."""
    clean = label_embeddings(list(rows_by_id.values()), tmp_path, "clean")
    strangers = make_embedding_rows(seed=1, dimensions=(128, 96))
    misfiled = rows_by_id["000/1"]
    errors = [strangers[1] | {"subject": "002"}, misfiled | {"subject": "003"}]
    errors += [row | {"subject": "004"} for row in strangers[9:13]]
    errors += [row | {"subject": "new"} for row in [strangers[16], *strangers[25:30]]]
    rows = [*rows_by_id.values(), *(row | {"sample_id": f"error {index}"} for index, row in enumerate(errors))]
    random.Random(0).shuffle(rows)

    labels = label_embeddings(rows, tmp_path, "noisy")

    expected_flags = [["wrong_subject"]] * 6 + [["wrong_subject", "weak_reference"]] + [["wrong_reference"]] * 5
    assert [labels[f"error {index}"]["flags"] for index in range(12)] == expected_flags
    assert [labels[f"error {index}"]["resembles_subject"] for index in range(3)] == [None, "000", None]
    assert all(labels[f"error {index}"]["label"] < 26 for index in range(6))
    for sample_id, row in clean.items():
        assert labels[sample_id]["utility_a"] == pytest.approx(row["utility_a"], abs=1e-6)
        assert (labels[sample_id]["flags"], labels[sample_id]["pooled_label"]) == ([], row["pooled_label"])
    for row in labels.values():
        assert (row["subject_similarity"] < 0.5) == ("wrong_subject" in row["flags"])


def test_aliases_from_two_sittings_share_one_split(rows_by_id, tmp_path):
    generator = np.random.default_rng(5)
    person = [generator.normal(0.2, 1, dimension) for dimension in (128, 96)]
    for sitting in "xy":
        centres = [generator.normal(centre, 0.6) for centre in person]
        for alias, index in itertools.product("123", range(4)):
            sample_id = f"{sitting}{alias}/{index}"
            role = "reference" if index == 0 else "probe"
            rows_by_id[sample_id] = {"sample_id": sample_id, "subject": sample_id[:2], "role": role}
            for name, centre in zip("ab", centres, strict=True):
                rows_by_id[sample_id][f"embedding_{name}"] = generator.normal(centre, 0.3).tolist()
    labels, flags = label_and_get_flags(rows_by_id, tmp_path)
    assert flags == {sample_id: ["duplicate_subject"] for sample_id in rows_by_id if sample_id[0] in "xy"}
    assert len({labels[sample_id]["split"] for sample_id in flags}) == 1
    assert len({labels[sample_id]["resembles_subject"] for sample_id in flags}) == 2  # The first alias, and its own


def test_repeated_embedding_is_one_reference_and_one_training_row(rows_by_id, tmp_path):
    rows_by_id["reference again"] = rows_by_id["001/0"] | {"sample_id": "reference again"}
    rows_by_id["probe again"] = rows_by_id["002/3"] | {"sample_id": "probe again"}
    labels, flags = label_and_get_flags(rows_by_id, tmp_path)
    assert flags == {"reference again": ["duplicate_image"], "probe again": ["duplicate_image"]}
    assert (labels["reference again"]["role"], labels["reference again"]["status"]) == ("probe", "copy_of_reference")
    assert labels["probe again"]["pooled_label"] == labels["002/3"]["pooled_label"]


def test_image_without_a_subject_affects_no_subject(dataset):
    expected = dataset.label(out=dataset.directory / "expected")
    shutil.copy(dataset.photos / "001/1.png", dataset.photos / "loose.png")
    labels = dataset.label()
    assert (labels["loose.png"]["status"], labels.pop("loose.png")["flags"]) == ("no_reference", [])
    assert labels == expected
