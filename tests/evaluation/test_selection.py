"""What an evaluation leaves out, and that it says so."""

import itertools
import json
import math
import operator
import shutil
from functools import reduce

import numpy as np
import pytest

import faceworth
from faceworth.cli import main
from faceworth.evaluation.qualities import Evaluator
from faceworth.storage.run_reader import RunReader
from tests.helpers import compute_cosine, label_embeddings, make_embedding_rows

DIMENSIONS = (96, 64)
STORED_QUALITY = "embedding_norm_a"  # Unlike a utility, it does not depend on the other rows.


def make_rows(seed=0):
    return make_embedding_rows(seed, subject_count=24, images_per_subject=7, dimensions=DIMENSIONS)


def plant_misfiled_photos(rows, seed):
    """Return `rows` with new sharp photos of four subjects, each filed under the next subject at a random index."""
    random = np.random.default_rng(seed)
    references = [row for row in rows if row["role"] == "reference"]
    planted_rows = list(rows)
    for index in random.choice(len(references), 4, replace=False):
        subject = references[index - 1]["subject"]
        photo = {"sample_id": f"{subject}/planted", "subject": subject, "role": "probe"}
        for name in ("embedding_a", "embedding_b"):
            photo[name] = random.normal(references[index][name], 0.6 * np.std(references[index][name])).tolist()
        planted_rows.insert(random.integers(len(planted_rows)), photo)
    return planted_rows


def list_entries(evaluation):
    return [entry for entry in evaluation.edc if entry.quality == STORED_QUALITY]


@pytest.fixture(scope="module")
def noisy_run(tmp_path_factory):
    """Subjects 000 and 001 each have three aliases, and there are four misfiled photos."""
    directory = tmp_path_factory.mktemp("noisy")
    rows = plant_misfiled_photos(make_rows(), 0)
    for row in make_embedding_rows(subject_count=2, images_per_subject=21, dimensions=DIMENSIONS):
        index = int(row["sample_id"].partition("/")[2])
        subject = f"person {row['subject']} alias {index // 7}"
        role = "probe" if index % 7 else "reference"
        shuffled = {name: row[name][::-1] for name in ("embedding_a", "embedding_b")}  # Unlike any other subject's
        rows.append({"sample_id": f"{subject}/{index}", "subject": subject, "role": role, **shuffled})
    return directory / "out", rows, label_embeddings(rows, directory)


@pytest.mark.parametrize("seed", range(2))
def test_flagged_identity_errors_do_not_change_the_result(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("faceworth.evaluation.sampling._MAX_PROBES_PER_SUBJECT", 5)
    monkeypatch.setattr("faceworth.evaluation.pairs.MAX_NON_MATED_IMAGES", 80)
    rows = make_rows(seed)
    label_embeddings(rows, tmp_path, "clean")
    labels = label_embeddings(plant_misfiled_photos(rows, seed), tmp_path, "planted")
    assert ["wrong_subject" in row["flags"] for row in labels.values()] == ["planted" in name for name in labels]

    clean = faceworth.evaluate(tmp_path / "clean", seed=seed)
    planted = faceworth.evaluate(tmp_path / "planted", seed=seed)
    assert list_entries(clean)[0].pauc
    assert list_entries(planted) == list_entries(clean)
    assert "Left out 4 probes flagged wrong_subject (--keep-flagged includes them)." in planted.notes
    kept = faceworth.evaluate(tmp_path / "planted", seed=seed, keep_flagged=True)
    assert list_entries(kept)[0].threshold < list_entries(clean)[0].threshold
    assert not kept.exclusions


@pytest.mark.parametrize("keep_flagged", [False, True])
def test_duplicate_subjects_are_never_non_mated(noisy_run, keep_flagged):
    output_directory, rows, _ = noisy_run
    probes = [row for row in rows if row["role"] == "probe" and (keep_flagged or "planted" not in row["sample_id"])]
    mated = []
    non_mated = []
    for left, right in itertools.combinations(probes, 2):
        score = compute_cosine(left["embedding_b"], right["embedding_b"])
        if left["subject"] == right["subject"]:
            mated.append(score)
        elif left["subject"].partition(" alias")[0] != right["subject"].partition(" alias")[0]:
            non_mated.append(score)
    evaluation = faceworth.evaluate(output_directory, keep_flagged=keep_flagged)
    for actual, expected in zip(evaluation.scores["probe-probe", "b"], (mated, non_mated), strict=True):
        np.testing.assert_allclose(np.sort(actual), np.sort(expected), atol=1e-5)
    assert any(note.startswith("6 subjects flagged duplicate_subject show 2 persons") for note in evaluation.notes)
    assert "pooled_label" not in evaluation.qualities


def test_every_row_is_evaluated_or_counted(noisy_run, tmp_path):
    output_directory, _, labels = noisy_run
    scored_ids = [name for name in labels if not name.endswith("/3")]
    (tmp_path / "scores.csv").write_text("".join(f"{name},{index}\n" for index, name in enumerate(scored_ids)))
    arguments = [f"--quality=other={tmp_path}/scores.csv", "--split=train", f"--json={tmp_path}/edc.json"]
    assert main(["evaluate", str(output_directory), *arguments]) == 0
    exclusions = json.loads((tmp_path / "edc.json").read_text())["exclusions"]
    counts = {entry["reason"]: entry["count"] for entry in exclusions if entry["unit"] == "probe"}
    probes = [row for row in labels.values() if row["role"] == "probe"]
    train_ids = [row["sample_id"] for row in probes if row["split"] == "train"]
    assert counts == {
        "other_split": len(probes) - len(train_ids),
        "wrong_subject": sum(name.endswith("planted") for name in train_ids),
        "no_score": sum(name.endswith("/3") for name in train_ids),
    }


def test_scans_merge_in_any_order(noisy_run, monkeypatch):
    monkeypatch.setattr("faceworth.evaluation.sampling._MAX_PROBES", 120)
    monkeypatch.setattr("faceworth.evaluation.sampling._MAX_SAMPLED_PROBES_PER_SUBJECT", 5)
    evaluator = Evaluator(RunReader.open(noisy_run[0], "a test"))
    (labels,) = evaluator.reader.iter_tables()
    parts = np.array_split(np.random.default_rng(0).permutation(len(labels)), 7)
    scan = reduce(operator.add, (evaluator.scan_labels(labels.take(indices)) for indices in parts))
    merged = evaluator.evaluate(scan=scan)
    expected = evaluator.evaluate()
    assert len(merged.images) == 120
    assert merged.edc == expected.edc
    assert merged.notes == expected.notes


def test_protocol_is_evaluated_as_listed_with_notes(noisy_run, tmp_path, capsys):
    output_directory, _, labels = noisy_run
    planted = next(row for name, row in labels.items() if "planted" in name)
    lines = [
        "image1,image2,mated",
        "002/1,002/2,1",
        "002/0,002/2,1",
        f"{planted['sample_id']},{planted['subject']}/1,1",
        "person 000 alias 0/1,person 000 alias 1/8,0",
        "002/1,missing,0",
    ]
    (tmp_path / "pairs.csv").write_text("\n".join(lines))
    assert main(["evaluate", str(output_directory), f"--pairs={tmp_path}/pairs.csv"]) == 0
    text = capsys.readouterr().out
    assert "4 of the protocol's 5 pairs are evaluated; 3 are mated." in text
    assert "2 of its pairs are flagged (1 wrong_subject, 1 duplicate_subject)" in text
    assert "1 of its mated pairs include a reference" in text
    assert "protocol pairs (as listed; circular for utilities)" in text
    assert "Left out 1 pair with an id that names no image" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["evaluate", "--seed=-1"], "--seed"),
        (["evaluate", "--table=pauc.txt"], "--table"),
        (["evaluate", "--preprocess=other=bgr"], "--preprocess names other"),
        (["evaluate", "--quality=x=a.csv", "--model=x=a.onnx"], "both"),
        (["train-on-top", "--comparator=a", "--out=a.npz", "--seed=-1"], "--seed"),
    ],
)
def test_invalid_option_is_one_line(noisy_run, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert main([*arguments, str(noisy_run[0])]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_repeated_photo_is_evaluated_once(dataset):
    shutil.copy(dataset.photos / "000/1.png", dataset.photos / "000/repeat.png")
    dataset.label()
    evaluation = faceworth.evaluate(dataset.output_directory)
    assert evaluation.exclusions == {("probe", "duplicate_image"): 1}
    assert len(evaluation.scores["probe-probe", "tiny"][0]) == 6 * math.comb(4, 2)


def test_few_scored_subjects_of_a_large_run_keep_their_references(noisy_run, tmp_path, monkeypatch):
    monkeypatch.setattr("faceworth.evaluation.sampling._MAX_REFERENCES", 3)
    scored_ids = [f"{subject:03d}/{index}" for subject in (3, 4, 5) for index in (1, 2)]
    (tmp_path / "scores.csv").write_text("".join(f"{name},1\n" for name in scored_ids))
    evaluation = faceworth.evaluate(noisy_run[0], {"other": tmp_path / "scores.csv"})
    assert len(evaluation.scores["probe-reference", "a"][0]) == len(scored_ids)
