"""From given embeddings, every output equals a naive float64 double loop."""

import math
import random
import statistics

import duckdb
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest

import faceworth
from faceworth import FaceworthError
from faceworth.storage import partitions
from tests.helpers import compute_cosine, get_column, label_embeddings, make_embedding_rows, write_parquet


def compute_expected_labels(samples, scale, fusion):
    references = [row for row in samples if row["role"] == "reference"]
    subjects = {reference["subject"] for reference in references}
    probes = [row for row in samples if row["role"] == "probe" and row["subject"] in subjects]
    expected = {probe["sample_id"]: {} for probe in probes}
    for comparator in "ab":
        all_scores = {True: [], False: []}
        for probe in probes:
            scores = {True: [], False: []}
            for reference in references:
                score = compute_cosine(probe[f"embedding_{comparator}"], reference[f"embedding_{comparator}"])
                for collection in (scores, all_scores):
                    collection[probe["subject"] == reference["subject"]].append(score)
            expected[probe["sample_id"]][f"mated_mean_{comparator}"] = statistics.fmean(scores[True])
            expected[probe["sample_id"]][f"non_mated_mean_{comparator}"] = statistics.fmean(scores[False])
        combined_std = math.sqrt(statistics.pvariance(all_scores[True]) + statistics.pvariance(all_scores[False]))
        utilities = [
            (row[f"mated_mean_{comparator}"] - row[f"non_mated_mean_{comparator}"]) / combined_std
            for row in expected.values()
        ]
        for row, utility in zip(expected.values(), utilities, strict=True):
            row[f"utility_{comparator}"] = utility
            row[f"utility_score_{comparator}"] = {
                "anchored": 100 * min(max(utility * combined_std / (1 - statistics.fmean(all_scores[False])), 0), 1),
                "sigmoid": 100 / (1 + math.exp(-utility)),
                "minmax": 100 * (utility - min(utilities)) / (max(utilities) - min(utilities)),
            }[scale]
    for row in expected.values():
        for name, fuse in (("min", min), ("max", max), ("mean", statistics.fmean)):
            row[f"utility_score_{name}"] = fuse([row["utility_score_a"], row["utility_score_b"]])
        row["label"] = label = math.floor(row[f"utility_score_{fusion}"] + 0.5)
        row["band"] = ["deficient", "marginal", "adequate", "excellent"][(label > 25) + (label > 50) + (label > 75)]
    return expected


@pytest.mark.parametrize(
    ("seed", "scale", "fusion", "min_rows"),
    [(0, "anchored", "mean", 9000), (1, "anchored", "min", 3), (2, "sigmoid", "max", 10), (3, "minmax", "b", 25)],
)
def test_every_output_equals_the_double_loop(tmp_path, monkeypatch, seed, scale, fusion, min_rows):
    monkeypatch.setattr(partitions, "PARTITION_ROWS", (min_rows, 2 * min_rows))
    samples = make_embedding_rows(seed, reference_count=3)
    random.Random(seed).shuffle(samples)
    samples = [row for row in samples[:-12] if (row["subject"], row["role"]) != ("005", "reference")]
    labels = label_embeddings(samples, tmp_path, scale=scale, fusion=fusion)
    expected = compute_expected_labels(samples, scale, fusion)

    assert list(labels) == [row["sample_id"] for row in samples]
    for name, row in labels.items():
        if name in expected:
            assert {key: row[key] for key in expected[name]} == pytest.approx(expected[name], abs=1e-4)
        else:
            assert (row["status"], row["label"]) == ("no_reference" if row["subject"] == "005" else "ok", None)


def test_pooled_label_equals_the_double_loop(tmp_path, small_partitions):
    samples = make_embedding_rows(reference_count=2)
    random.Random(0).shuffle(samples)
    labels = label_embeddings(samples, tmp_path)
    calibration = faceworth.read_run(tmp_path / "out").calibration
    for row in samples:
        mates = [other for other in samples if other["subject"] == row["subject"] and other is not row]
        anchors = [other for other in samples if other["subject"] != row["subject"] and other["role"] == "reference"]
        scores = []
        for comparator in "ab":
            column = f"embedding_{comparator}"
            mated, non_mated = (
                statistics.fmean(compute_cosine(row[column], other[column]) for other in others)
                for others in (mates, anchors)
            )
            scores.append(100 * max(mated - non_mated, 0) / (1 - calibration[comparator].non_mated_mean))
        assert labels[row["sample_id"]]["pooled_label"] == pytest.approx(statistics.fmean(scores), abs=0.5001)


def test_written_scores_equal_all_cosines(tmp_path):
    samples = {row["sample_id"]: row for row in make_embedding_rows(reference_count=2)}
    label_embeddings(list(samples.values()), tmp_path, write_scores=True)
    scores = pq.read_table(tmp_path / "out/scores").to_pylist()
    assert len({(row["sample_id"], row["reference_id"]) for row in scores}) == len(scores) == 72 * 24
    for row in scores:
        probe = samples[row["sample_id"]]
        reference = samples[row["reference_id"]]
        assert row["mated"] == (probe["subject"] == reference["subject"])
        assert row["score_b"] == pytest.approx(compute_cosine(probe["embedding_b"], reference["embedding_b"]), abs=1e-5)
    label_embeddings(list(samples.values()), tmp_path)
    assert not (tmp_path / "out/scores").exists()


def test_label_requires_every_comparator(tmp_path):
    samples = make_embedding_rows()
    samples[1]["embedding_b"] = samples[2]["embedding_a"] = samples[2]["embedding_b"] = None
    labels = label_embeddings(samples, tmp_path, fusion="a", report=True)
    assert labels["000/1"]["utility_a"] > 0
    assert [labels["000/1"][name] for name in ("utility_b", "utility_score_max", "label", "band")] == [None] * 4
    assert labels["000/2"]["status"] == "no_face"


def test_four_libraries_read_the_labels_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(partitions, "PARTITION_ROWS", (20, 40))
    samples = [row | {"Label": 7, "site": "x" if row["subject"] > "008" else None} for row in make_embedding_rows()]
    labels = label_embeddings(samples, tmp_path)
    directory = tmp_path / "out/labels"
    total = sum(row["label"] or 0 for row in labels.values())
    assert len(list(directory.iterdir())) > 2
    assert sum(pq.read_table(directory)["label"].drop_null().to_pylist()) == total
    assert pd.read_parquet(directory)["label"].sum() == pl.read_parquet(directory)["label"].sum() == total
    assert duckdb.sql(f"select sum(label) from '{directory}/*.parquet'").fetchall() == [(total,)]
    assert (labels["011/1"]["input_Label"], labels["011/1"]["site"]) == (7, "x")
    assert not any(name.startswith("embedding") and "norm" not in name for name in labels["011/1"])


def test_splits_are_by_subject_and_stable_as_data_grows(tmp_path):
    samples = make_embedding_rows(subject_count=60, images_per_subject=3, dimensions=(128, 128))
    smaller = label_embeddings(samples[:90], tmp_path, "smaller")
    larger = label_embeddings(samples, tmp_path, "larger")
    assert get_column(smaller, "split").items() <= get_column(larger, "split").items()
    assert len({(row["subject"], row["split"]) for row in larger.values()}) == 60
    assert sum(len(faceworth.read_labels(tmp_path / "larger", s)) > 0 for s in ("train", "validation", "test")) == 3


def test_pooled_inputs_keep_their_subjects_apart(tmp_path):
    inputs = [write_parquet(make_embedding_rows(seed), tmp_path / f"set{seed}.parquet") for seed in (0, 1)]
    run = faceworth.label([inputs[0], f"other={inputs[1]}"], tmp_path / "out", report=False)
    assert (run.counts["subjects"], run.calibration["a"].mated_count) == (24, 2 * 12 * 7)
    assert set(faceworth.read_labels(tmp_path / "out")["dataset"].to_pylist()) == {"set0", "other"}


def test_calibration_labels_new_images_on_the_earlier_scale(tmp_path):
    samples = make_embedding_rows(subject_count=14)
    earlier = label_embeddings(samples[:96], tmp_path, "first")
    new_subjects = samples[96:]
    before = {path: path.read_bytes() for path in (tmp_path / "first").rglob("*") if path.is_file()}
    repeated = [row | {"sample_id": f"new {row['sample_id']}"} for row in samples[:40] if row["role"] == "probe"]

    later = label_embeddings(repeated + new_subjects, tmp_path, "second", calibration=tmp_path / "first")

    for row in repeated:
        original = earlier[row["sample_id"].removeprefix("new ")]
        assert later[row["sample_id"]]["utility_score_mean"] == pytest.approx(original["utility_score_mean"], abs=1e-9)
    assert later["013/1"]["label"] > 0
    assert before == {path: path.read_bytes() for path in before}
    with pytest.raises(FaceworthError, match="calibration.*dimensions"):
        label_embeddings(make_embedding_rows(dimensions=(24, 20)), tmp_path, "third", calibration=tmp_path / "first")


def replace_values(index, **values):
    return lambda samples: [row | values if row_index == index else row for row_index, row in enumerate(samples)]


@pytest.mark.parametrize(
    ("modify_rows", "options", "message"),
    [
        (replace_values(4, embedding_a=[math.nan] * 24), {}, "set.parquet, row 5: embedding_a.*NaN"),
        (replace_values(4, embedding_a=[1.0] * 23), {}, "row 5: embedding_a.*23.*24"),
        (replace_values(4, embedding_a=[0.0] * 24), {}, "row 5: embedding_a.*zeros"),
        (replace_values(4, sample_id="000/1"), {}, "duplicate sample_id: 000/1"),
        (replace_values(4, role="gallery"), {}, "row 5: .*role.*gallery"),
        (replace_values(4, subject=None), {}, "row 5: .*subject"),
        (lambda samples: [row | {"role": "probe"} for row in samples], {}, "no references"),
        (lambda samples: samples[:8], {}, "two subjects"),
        (lambda samples: samples[::8], {}, "no probe"),
        (list, {"subject": "^(x)"}, "--subject.*000/0"),
        (list, {"subject": r"/(\d)", "references": "000/*"}, "--subject.*--min-separation"),
        (list, {"fusion": "median"}, "--fusion.*min, max, mean, a, b"),
    ],
)
def test_invalid_input_names_its_cause_and_writes_no_labels(tmp_path, modify_rows, options, message):
    with pytest.raises(FaceworthError, match=message):
        label_embeddings(modify_rows(make_embedding_rows()), tmp_path, **options)
    assert not (tmp_path / "out/labels").exists()
