"""Real faces and real weights. `pytest -s` prints the figures that docs/method.md quotes."""

import csv
import random
import shutil

import numpy as np
import pytest
from PIL import Image
from scipy.stats import spearmanr

import faceworth
from faceworth.scoring.portrait import compute_portrait_penalty
from tests.helpers import get_column, label_embeddings, read_embedding_rows, read_rows_by_id

LONDON = {"subject": r"/(\d{3})_", "references": "neutral_front/*"}
OPTIONS = {"london": LONDON, "lfw": {"references": "*_0001.jpg"}}


def test_labels_agree_with_the_stock_libraries(data_directory, named_run):
    name, output_directory = named_run
    labels = read_rows_by_id(output_directory)
    stock_rows = list(csv.DictReader((data_directory / f"expected/{name}.csv").read_text().splitlines()))
    # The stock run draws other dropout masks, which limits the correlation of SER-FIQ.
    min_correlations = {
        "utility_arcface": 0.995,
        "utility_facenet": 0.99,
        "serfiq_arcface": 0.96,
        "serfiq_facenet": 0.9,
    }
    print(
        name, "d'", [calibration.d_prime for calibration in faceworth.read_run(output_directory).calibration.values()]
    )
    for column, min_correlation in min_correlations.items():
        actual, expected = np.array([(labels[row["sample_id"]][column], float(row[column])) for row in stock_rows]).T
        rho = spearmanr(actual, expected).statistic
        print(name, column, "rho", rho)
        assert rho >= min_correlation
        # With one reference for each subject, the mean utility is d'.
        assert actual.mean() == pytest.approx(expected.mean(), rel=0.02)


def test_tight_crops_keep_facenets_separation(real_models, lfw, tmp_path):
    """Clipping FaceNet's crop to such an image, instead of padding it, loses about 15% of d'."""
    labels = faceworth.read_labels(lfw).to_pylist()[:300]
    for row in labels:
        path = tmp_path / "lfw" / row["sample_id"]
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.open(row["uri"]).crop(row["box"]).save(path, quality=95)
    models = real_models | {"comparators": {"facenet": real_models["comparators"]["facenet"]}}
    tight = faceworth.label(tmp_path / "lfw", tmp_path / "tight", report=False, **OPTIONS["lfw"], **models)
    label_embeddings(read_embedding_rows(lfw)[:300], tmp_path, "uncropped")
    actual, expected = (run.calibration["facenet"] for run in (tight, faceworth.read_run(tmp_path / "uncropped")))
    print("FaceNet's d' on tight crops", actual.d_prime, "uncropped", expected.d_prime)
    assert actual.d_prime > 0.97 * expected.d_prime


def test_selected_references_are_frontal_and_never_impostors(data_directory, real_models, london, tmp_path):
    photos = shutil.copytree(data_directory / "data/london", tmp_path / "london")
    output_directory = tmp_path / "out"
    for subject, other in (("001", "002"), ("003", "004")):  # Perfect portraits of someone else
        shutil.copy(photos / f"neutral_front/{other}_03.jpg", photos / f"neutral_front/{subject}_03.jpg")
        shutil.copy(photos / f"smiling_front/{other}_08.jpg", photos / f"smiling_front/{subject}_08.jpg")
    shutil.copytree(london, output_directory)
    faceworth.label(
        photos, output_directory, subject=LONDON["subject"], references_per_subject=1, report=False, **real_models
    )
    references = {
        row["subject"]: row for row in read_rows_by_id(output_directory).values() if row["role"] == "reference"
    }
    assert len(references) == 102
    assert {subject for subject, row in references.items() if "_front/" not in row["sample_id"]} == {"001", "003"}
    assert all(row["reference_origin"] == "selected" for row in references.values())
    assert "yaw" in references["001"]["portrait_misses"]


def test_three_references_give_labels_that_depend_less_on_the_selection(lfw, tmp_path):
    """Each subject's six best portraits are divided into two selections, and its other images are the probes."""
    labels = faceworth.read_labels(lfw)
    rows_by_subject = {}
    for penalty, row in sorted(
        zip(compute_portrait_penalty(labels), read_embedding_rows(lfw), strict=True), key=lambda item: item[0]
    ):
        rows_by_subject.setdefault(row["subject"], []).append(row | {"penalty": penalty})
    differences = []
    for count in (1, 3):
        runs = []
        for first in (0, 1):
            groups = [(rows[first:6:2][:count], rows[6:]) for rows in rows_by_subject.values() if len(rows) > 6]
            rows = [
                row | {"role": role}
                for group in groups
                for role, rows in zip(("reference", "probe"), group, strict=True)
                for row in rows
            ]
            runs.append(get_column(label_embeddings(rows, tmp_path, f"{count}-{first}"), "label"))
        differences.append([abs(label - runs[1][key]) for key, label in runs[0].items() if label is not None])
    print("mean difference with 1 and 3 references", np.mean(differences, axis=1), "on", len(differences[0]), "probes")
    assert np.mean(differences[1]) <= min(6, 0.8 * np.mean(differences[0]))


def test_yaw_follows_the_view(london):
    labels = read_rows_by_id(london).values()
    views = ("left_profile", "left_3quarter", "front", "right_3quarter", "right_profile")
    yaws = [np.median([row["yaw"] for row in labels if view in row["sample_id"]]) for view in views]
    assert abs(yaws[2]) < 2
    assert (np.diff(yaws) * np.sign(yaws[4]) > 15).all()


def test_clean_data_has_at_most_eight_flags(named_run):
    flagged = sum(bool(flags) for flags in get_column(read_rows_by_id(named_run[1]), "flags").values())
    print(named_run[0], "flagged", flagged)
    assert flagged <= 8  # LFW has a published label error and a repeated photo.


def plant_errors(samples, generator):
    """Modify `samples`, and return the rows that should get each flag. A moved row gets its `true_subject`."""
    rows_by_subject = {row["subject"]: [] for row in samples}
    for row in samples:
        rows_by_subject[row["subject"]].append(row)
    groups = [rows for rows in rows_by_subject.values() if len(rows) >= 5 and select_role(rows, "reference")]
    generator.shuffle(groups)
    for rows in groups[:4]:
        for index, row in enumerate(select_role(rows, "probe")[::2]):
            row |= {"subject": f"{row['subject']} again", "role": "probe" if index else "reference"}
    weak_references = [select_role(rows, "reference")[0] for rows in groups[4:8]]
    for row, source_rows in zip(weak_references, groups[8:], strict=False):
        row |= {name: value for name, value in source_rows[0].items() if name.startswith("embedding")}
    mislabelled = [generator.choice(select_role(rows, "probe")) for rows in groups[8:38]]
    subjects = [row["subject"] for row in mislabelled]
    for row, subject in zip(mislabelled, [*subjects[1:], subjects[0]], strict=True):
        row |= {"true_subject": row["subject"], "subject": subject}
    duplicates = [row for rows in groups[:4] for row in rows]
    probes = [row for rows in groups[4:8] for row in select_role(rows, "probe")]
    return {
        "wrong_subject": mislabelled,
        "weak_reference": weak_references,
        "wrong_reference": probes,
        "duplicate_subject": duplicates,
    }


def select_role(rows, role):
    return [row for row in rows if row["role"] == role]


def test_planted_errors_are_flagged(named_run, tmp_path):
    clean_rows = read_embedding_rows(named_run[1])
    totals = np.zeros((5, 2), int)
    for seed in range(100, 105):
        samples = [dict(row) for row in clean_rows]
        planted = plant_errors(samples, random.Random(seed))

        labels = label_embeddings(samples, tmp_path, str(seed))

        for total, (flag, rows) in zip(totals, planted.items(), strict=False):
            total += sum(flag in labels[row["sample_id"]]["flags"] for row in rows), len(rows)
        other_ids = labels.keys() - {row["sample_id"] for rows in planted.values() for row in rows}
        totals[4] += sum(bool(labels[sample_id]["flags"]) for sample_id in other_ids), len(other_ids)
        for row in planted["wrong_subject"]:
            assert labels[row["sample_id"]]["resembles_subject"] in (row["true_subject"], None)
        duplicates = (row for row in labels.values() if "duplicate_subject" in row["flags"])
        splits = {(row["subject"].removesuffix(" again"), row["split"]) for row in duplicates}
        assert len(splits) == len(dict(splits))
    print(named_run[0], "wrong subject, weak reference, wrong reference, duplicate, false:", totals.tolist())
    assert (totals[:4, 0] >= 0.9 * totals[:4, 1]).all()
    assert totals[4, 0] <= 0.01 * totals[4, 1]


def test_mtcnn_gives_similar_mated_scores(data_directory, real_models, london, tmp_path):
    for path in (data_directory / "data/london").glob("*_[f3]*/00[1-8]_*"):
        (tmp_path / "london" / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, tmp_path / "london" / path.parent.name)
    faceworth.label(
        tmp_path / "london", tmp_path / "out", report=False, **LONDON, **real_models | {"detector": "mtcnn"}
    )
    expected = read_rows_by_id(london)
    differences = [
        row["mated_mean_arcface"] - expected[n]["mated_mean_arcface"]
        for n, row in read_rows_by_id(tmp_path / "out").items()
        if row["label"]
    ]
    assert len(differences) >= 38
    assert np.abs(differences).mean() < 0.04
