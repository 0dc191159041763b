import itertools
import json
import re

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
    directory, samples = (
        tmp_path_factory.mktemp("evaluation"),
        make_embedding_rows(subject_count=25, images_per_subject=9),
    )
    return directory / "out", samples, label_embeddings(samples, directory)


def compute_expected_pauc(pairs, threshold):
    """`pairs` are (quality, mated score)."""
    area, thresholds = 0, sorted({quality for quality, _ in pairs})
    for min_quality in thresholds:
        remaining = [score for quality, score in pairs if quality >= min_quality]
        start, stop = (
            min(sum(q < c for q, _ in pairs) / len(pairs), 0.2)
            for c in (min_quality, np.nextafter(min_quality, np.inf))
        )
        area += (stop - start) * sum(score < threshold for score in remaining) / len(remaining)
    return area


def test_areas_equal_a_naive_count_over_all_pairs(run, tmp_path):
    output_directory, samples, labels = run
    assert main(["evaluate", str(output_directory), "--json", str(tmp_path / "edc.json")]) == 0
    areas = {
        (a["quality"], a["comparator"], a["pairs"], a["operating_point"]): a
        for a in json.loads((tmp_path / "edc.json").read_text())["edc"]
    }
    assert len(areas) == 7 * 2 * 2 * 4
    for kind, quality in itertools.product(("probe-probe", "probe-reference"), ("utility_a", "utility_score_min")):
        mated, non_mated = [], []
        for x, y in itertools.combinations(samples, 2):
            if "-".join(sorted((x["role"], y["role"]))) == kind:
                pair_quality = min(v for row in (x, y) if (v := labels[row["sample_id"]][quality]) is not None)
                (mated if x["subject"] == y["subject"] else non_mated).append(
                    (pair_quality, compute_cosine(x["embedding_b"], y["embedding_b"]))
                )
        for point, pairs, quantile in (("fnmr=0.05", mated, 0.05), ("fmr=0.01", non_mated, 0.99)):
            threshold, area = np.quantile([score for _, score in pairs], quantile), areas[quality, "b", kind, point]
            start = np.mean([score < threshold for _, score in mated])
            assert area["pauc"] == pytest.approx(compute_expected_pauc(mated, threshold), abs=1e-9)
            assert area["pauc_normalised"] == pytest.approx(area["pauc"] / (0.2 * start))
    undefined = areas["utility_a", "a", "probe-reference", "fmr=0.001"]
    assert (undefined["pauc"], re.search(r"[\d,]+", undefined["note"])[0]) == (None, "4,800")


@pytest.mark.parametrize("form", ["csv", "comma decimals", "parquet"])
def test_external_scores_are_evaluated_like_built_in_ones(run, tmp_path, form):
    output_directory, _, labels = run
    scores = [{"sample_id": n, "score": row["utility_a"]} for n, row in labels.items() if row["label"] is not None]
    scores.append({"sample_id": "unknown", "score": 1.0})
    text = "Sample_ID,external\n" + "".join(f"{row['sample_id']},{row['score']}\n" for row in scores)
    (file := tmp_path / "scores").write_text(text if form == "csv" else text.replace(",", ";").replace(".", ","))
    result = faceworth.evaluate(
        output_directory, {"external": write_parquet(scores, file) if form == "parquet" else file}
    )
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
    areas = {name: [a.pauc_normalised for a in row[::4]] for name, row in result.get_pauc_table("probe-probe").items()}
    assert max(areas["utility_score_mean"]) < 0.6 < min(areas["faceqnet"] + areas["serfiq_arcface"])


def test_ofiq_output_is_read_unchanged(data_directory):
    names = ["b-02-rolled.png", "b-01-smile.png"]
    labels = pa.table({"dataset": ["x"] * 2, "sample_id": names, "uri": [f"/x/{name}" for name in names]})
    quality = read_external_scores(str(data_directory / "data/quality_files/ofiq_output.csv"), labels)
    assert quality.values.tolist() == [24.698753, 24.329985]


def test_scores_of_copies_in_one_directory_match_by_file_name(tmp_path):
    ids = ["a/x.jpg", "b/y.jpg", "b/same.jpg", "c/same.jpg"]
    (tmp_path / "scores.txt").write_text(
        "img;score\n" + "".join(f".\\Samples_cropped\\{n}.png;[0.5]\n" for n in ("y", "same"))
    )
    labels = pa.table({"dataset": ["d"] * 4, "sample_id": ids, "uri": [f"/photos/{name}" for name in ids]})
    np.testing.assert_array_equal(
        read_external_scores(str(tmp_path / "scores.txt"), labels).values, [np.nan, 0.5, np.nan, np.nan]
    )
