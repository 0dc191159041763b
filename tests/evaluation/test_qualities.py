import itertools
import json

import numpy as np
import pyarrow as pa
import pytest

import faceworth
from faceworth import FaceworthError
from faceworth.cli import main
from faceworth.evaluation.external_scores import read_external_scores
from tests.helpers import compute_cosine, label_embeddings, make_embedding_rows, write_parquet


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("evaluation")
    samples = make_embedding_rows(subject_count=25, images_per_subject=9)
    return directory / "out", samples, label_embeddings(samples, directory)


def compute_expected_pauc(pairs, threshold):
    """Return the area up to 20% discarded. `pairs` are (quality, mated score)."""
    qualities, scores = np.array(pairs).T
    area = 0
    for min_quality in np.unique(qualities):
        step_start = min(np.mean(qualities < min_quality), 0.2)
        step_stop = min(np.mean(qualities <= min_quality), 0.2)
        fnmr = np.mean(scores[qualities >= min_quality] < threshold)
        area += (step_stop - step_start) * fnmr
    return area


def list_pairs(samples, labels, pair_kind, quality):
    """Return the (quality, score under comparator b) of the mated pairs, and those of the non-mated pairs."""
    mated = []
    non_mated = []
    for left, right in itertools.combinations(samples, 2):
        if sorted([left["role"], right["role"]]) != pair_kind.split("-"):
            continue
        values = [labels[row["sample_id"]][quality] for row in (left, right)]
        pair_quality = min(value for value in values if value is not None)
        pair = (pair_quality, compute_cosine(left["embedding_b"], right["embedding_b"]))
        if left["subject"] == right["subject"]:
            mated.append(pair)
        else:
            non_mated.append(pair)
    return mated, non_mated


def test_areas_equal_a_naive_count_over_all_pairs(run, tmp_path):
    output_directory, samples, labels = run
    assert main(["evaluate", str(output_directory), "--json", str(tmp_path / "edc.json")]) == 0
    entries = {}
    for entry in json.loads((tmp_path / "edc.json").read_text())["edc"]:
        entries[entry["quality"], entry["comparator"], entry["pairs"], entry["operating_point"]] = entry
    assert len(entries) == 7 * 2 * 2 * 4
    for kind, quality in itertools.product(("probe-probe", "probe-reference"), ("utility_a", "utility_score_min")):
        mated, non_mated = list_pairs(samples, labels, kind, quality)
        for point, pairs, quantile in (("fnmr=0.05", mated, 0.05), ("fmr=0.01", non_mated, 0.99)):
            threshold = np.quantile([score for _, score in pairs], quantile)
            starting_fnmr = np.mean([score < threshold for _, score in mated])
            entry = entries[quality, "b", kind, point]
            assert entry["pauc"] == pytest.approx(compute_expected_pauc(mated, threshold), abs=1e-9)
            assert entry["pauc_normalised"] == pytest.approx(entry["pauc"] / (0.2 * starting_fnmr))
    undefined_entry = entries["utility_a", "a", "probe-reference", "fmr=0.001"]
    assert undefined_entry["pauc"] is None
    assert undefined_entry["note"] == "too few pairs: 4,800 non-mated, and 10,000 are needed"


@pytest.mark.parametrize("form", ["csv", "comma decimals", "parquet"])
def test_external_scores_are_evaluated_like_built_in_ones(run, tmp_path, form):
    output_directory, _, labels = run
    labelled_rows = [row for row in labels.values() if row["label"] is not None]
    scores = [{"sample_id": row["sample_id"], "score": row["utility_a"]} for row in labelled_rows]
    scores.append({"sample_id": "unknown", "score": 1.0})
    text = "Sample_ID,external\n" + "".join(f"{row['sample_id']},{row['score']}\n" for row in scores)
    path = tmp_path / "scores"
    if form == "parquet":
        write_parquet(scores, path)
    elif form == "comma decimals":
        path.write_text(text.replace(",", ";").replace(".", ","))
    else:
        path.write_text(text)
    result = faceworth.evaluate(output_directory, {"external": path})
    table = result.get_pauc_table("probe-probe")
    assert [area.pauc for area in table["external"]] == [area.pauc for area in table["utility_a"]]
    assert "external: 1 ids match no image" in result.notes[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,score\nx,1\n", "q.csv.*no image"),
        ("id,score\n000/1,good\n", "row 2: .*'good'"),
        ("id,score\n000/1,1\n000/1,2\n", "q.csv.*000/1"),
        ("id,score\n000/1,\n", "q.csv.*empty"),
        ("id;score\n000/1;987\n000/2;1,234\n", "row 3: .*'1,234'"),
        ("id,x,y\n000/1,1,2\n", "`score`.*x, y"),
    ],
)
def test_invalid_score_file_names_the_cause(run, tmp_path, text, message):
    (tmp_path / "q.csv").write_text(text)
    with pytest.raises(FaceworthError, match=message):
        faceworth.evaluate(run[0], {"external": tmp_path / "q.csv"})


def test_large_run_is_evaluated_on_a_seeded_sample(run, monkeypatch):
    monkeypatch.setattr("faceworth.evaluation.sampling._MAX_PROBES", 80)
    first, repeated, other = (faceworth.evaluate(run[0], seed=seed) for seed in (1, 1, 2))
    assert first.edc == repeated.edc != other.edc
    assert "sample (seed 1) of 10 subjects with 80 of 200 probes" in first.notes[0]


def test_labels_predict_errors_of_probe_pairs(data_directory, lfw):
    result = faceworth.evaluate(lfw, {"faceqnet": data_directory / "data/quality_files/faceqnet_lfw.txt"})
    areas = {}
    for entry in result.get_entries("probe-probe", "fnmr=0.05"):
        areas.setdefault(entry.quality, []).append(entry.pauc_normalised)
    assert max(areas["utility_score_mean"]) < 0.6
    assert min(areas["faceqnet"] + areas["serfiq_arcface"]) > 0.85


def test_ofiq_output_is_read_unchanged(data_directory):
    names = ["b-02-rolled.png", "b-01-smile.png"]
    labels = pa.table({"dataset": ["x"] * 2, "sample_id": names, "uri": [f"/x/{name}" for name in names]})
    quality = read_external_scores(str(data_directory / "data/quality_files/ofiq_output.csv"), labels)
    assert quality.values.tolist() == [24.698753, 24.329985]


def test_scores_of_copies_in_one_directory_match_by_file_name(tmp_path):
    ids = ["a/x.jpg", "b/y.jpg", "b/same.jpg", "c/same.jpg"]
    lines = ["img;score", r".\Samples_cropped\y.png;[0.5]", r".\Samples_cropped\same.png;[0.5]"]
    (tmp_path / "scores.txt").write_text("\n".join(lines))
    labels = pa.table({"dataset": ["d"] * 4, "sample_id": ids, "uri": [f"/photos/{name}" for name in ids]})
    scores = read_external_scores(str(tmp_path / "scores.txt"), labels)
    np.testing.assert_array_equal(scores.values, [np.nan, 0.5, np.nan, np.nan])
