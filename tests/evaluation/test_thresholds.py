"""The figures of each threshold equal those of a loop that applies `quality >= min_quality`."""

import itertools
import json
from dataclasses import asdict

import numpy as np
import pytest

import faceworth
from faceworth.cli import main
from faceworth.cli.evaluation_formatting import format_evaluation
from faceworth.evaluation.pairs import PairSet, ScoredPairs
from faceworth.evaluation.thresholds import compute_thresholds
from tests.helpers import compute_cosine, label_embeddings, make_embedding_rows

IMAGE_COUNT = 200
MAX_DISCARDS = [0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5]
QUALITY_GENERATORS = {
    "float64": lambda random: random.normal(size=IMAGE_COUNT),
    "tied integers": lambda random: random.integers(0, 12, IMAGE_COUNT),
    "tenths in float32": lambda random: (random.integers(0, 30, IMAGE_COUNT) / 10).astype(np.float32),
    "adjacent float32": lambda random: np.float32(0.7) + np.float32(2**-24) * random.integers(0, 40, IMAGE_COUNT, "i2"),
    "narrow range": lambda random: 0.88 + 1e-10 * random.random(IMAGE_COUNT),
    "huge": lambda random: 1e300 * random.normal(size=IMAGE_COUNT),
    "tiny": lambda random: 1e-30 * random.random(IMAGE_COUNT),
    "infinite": lambda random: np.append(random.random(IMAGE_COUNT - 3), [-np.inf, -np.inf, np.inf]),
    "constant": lambda random: np.full(IMAGE_COUNT, 7.5),
}


def apply_gate(qualities, mated_pairs, min_quality):
    """Return the expected figures. `qualities` maps each gated image to its value; a pair is (left, right, score)."""
    threshold = np.quantile([score for _, _, score in mated_pairs], 0.05)
    rejected = {image for image, quality in qualities.items() if not quality >= min_quality}
    remaining_scores = [score for left, right, score in mated_pairs if rejected.isdisjoint([left, right])]
    error_count = sum(score < threshold for score in remaining_scores)
    return {
        "discard": len(rejected) / len(qualities),
        "fnmr": error_count / len(remaining_scores),
        "mated_count": len(remaining_scores),
    }


def assert_entries_match(entries, qualities, mated_pairs):
    assert entries
    for entry in entries:
        expected = apply_gate(qualities, mated_pairs, entry["min_quality"])
        assert {key: entry[key] for key in expected} == expected


def create_pair_set(random, pair_count):
    indices = random.integers(0, IMAGE_COUNT, (2, pair_count))
    mated = ScoredPairs(random.normal(size=pair_count), *indices)
    return PairSet("protocol", "c", mated, non_mated=mated, mated_subjects=indices[0])


def list_mated_pairs(rows, comparator, roles):
    pairs = []
    for left, right in itertools.combinations(rows, 2):
        if left["subject"] == right["subject"] and {left["role"], right["role"]} == roles:
            score = compute_cosine(left[f"embedding_{comparator}"], right[f"embedding_{comparator}"])
            pairs.append((left["sample_id"], right["sample_id"], score))
    return pairs


def select_entries(entries, quality, comparator):
    return [entry for entry in entries if entry["quality"] == quality and entry["comparator"] == comparator]


def get_probe_qualities(labels, column):
    return {sample_id: row[column] for sample_id, row in labels.items() if row["role"] == "probe"}


def write_scores(path, scores):
    path.write_text("".join(f"{sample_id},{score}\n" for sample_id, score in scores.items()))
    return path


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("thresholds")
    rows = make_embedding_rows(subject_count=25, images_per_subject=9, dimensions=(48, 32))
    labels = label_embeddings(rows, directory)
    assert not any(row["flags"] for row in labels.values())
    return directory / "out", rows, labels


@pytest.mark.parametrize("name", QUALITY_GENERATORS)
def test_printed_threshold_gives_the_stored_figures(name):
    random = np.random.default_rng(0)
    values = QUALITY_GENERATORS[name](random)
    pair_set = create_pair_set(random, 500)
    entries = compute_thresholds("q", values, pair_set)

    mated = pair_set.mated
    mated_pairs = list(zip(mated.left_indices, mated.right_indices, mated.scores, strict=True))
    stored_entries = json.loads(json.dumps([asdict(entry) for entry in entries], allow_nan=False))
    assert_entries_match(stored_entries, dict(enumerate(values)), mated_pairs)  # Compares in the values' own type
    assert_entries_match(stored_entries, dict(enumerate(values.tolist())), mated_pairs)
    assert [float(entry.format_min_quality()) for entry in entries] == [entry.min_quality for entry in entries]

    possible_discards = [np.mean(values < value) for value in values]
    expected_discards = set()
    for limit in MAX_DISCARDS:
        expected_discards.add(max(discard for discard in possible_discards if discard <= limit))
    if name == "infinite":
        expected_discards.remove(0)  # No finite threshold accepts every image.
    assert [entry.discard for entry in entries] == sorted(expected_discards)


def test_threshold_has_no_more_decimals_than_it_needs():
    values = np.full(IMAGE_COUNT, 88.8)
    values[:10] = [-0.25, 3.14159, 41.2345, 41.2345, 41.2468, 50, 50, 50, 50, 50]
    entries = compute_thresholds("q", values, create_pair_set(np.random.default_rng(0), 500))
    assert [entry.format_min_quality() for entry in entries] == ["-1", "41", "41.24", "88"]


def test_thresholds_end_where_too_few_pairs_remain():
    random = np.random.default_rng(1)
    values = np.arange(IMAGE_COUNT)
    assert compute_thresholds("q", values, create_pair_set(random, 99)) == []
    indices = np.arange(120)  # 60 of these pairs remain at 30% discarded, and 20 at 50%.
    mated = ScoredPairs(random.normal(size=120), indices, indices + 1)
    entries = compute_thresholds("q", values, PairSet("protocol", "c", mated, mated, indices))
    assert (entries[-1].discard, entries[-1].mated_count) == (0.3, 60)


def test_json_and_printed_table_equal_a_loop_over_probe_pairs(run, tmp_path, capsys):
    output_directory, rows, labels = run
    scores = {sample_id: (row["label"] or 0) // 10 for sample_id, row in labels.items()}
    score_path = write_scores(tmp_path / "scores.csv", scores)
    assert main(["evaluate", str(output_directory), f"--quality=tens={score_path}", f"--json={tmp_path}/e.json"]) == 0
    entries = json.loads((tmp_path / "e.json").read_text())["thresholds"]

    qualities = {"utility_a": get_probe_qualities(labels, "utility_a")}
    qualities["tens"] = {sample_id: scores[sample_id] for sample_id in qualities["utility_a"]}
    mated_pairs = {comparator: list_mated_pairs(rows, comparator, {"probe"}) for comparator in "ab"}
    for quality, comparator in itertools.product(qualities, "ab"):
        assert_entries_match(select_entries(entries, quality, comparator), qualities[quality], mated_pairs[comparator])
    assert {entry["pairs"] for entry in entries} == {"probe-probe"}

    lines = capsys.readouterr().out.partition("quality  min_quality")[2].splitlines()
    assert lines[-1] == "--json writes the thresholds of all 8 qualities."
    assert len(lines[1:-1]) == len(select_entries(entries, "tens", "a"))
    for line in lines[1:-1]:
        quality, min_quality, discard, *fnmrs = line.split()
        figures = [apply_gate(qualities[quality], mated_pairs[comparator], int(min_quality)) for comparator in "ab"]
        assert discard == f"{figures[0]['discard']:.1%}"
        assert fnmrs == [f"{figure['fnmr']:.2%}" for figure in figures]


@pytest.mark.parametrize("source_count", [0, 5])
def test_printed_table_has_few_qualities_and_none_that_needs_a_reference(run, tmp_path, source_count):
    output_directory, _, labels = run
    score_path = write_scores(tmp_path / "scores.csv", get_probe_qualities(labels, "label"))
    evaluation = faceworth.evaluate(output_directory, {f"q{index}": score_path for index in range(source_count)})
    lines = format_evaluation(evaluation).partition("min_quality  discard")[2].splitlines()
    printed_qualities = {line.split()[0] for line in lines[1:-1]}
    if source_count > 0:
        assert printed_qualities == {"q0", "q1", "q2"}
    else:
        assert printed_qualities in ({"embedding_norm_a"}, {"embedding_norm_b"})


def test_gate_on_a_protocol_applies_to_each_listed_image_that_has_the_quality(run, tmp_path):
    output_directory, rows, labels = run
    listed_rows = [row for row in rows if row["subject"] < "010"]
    mated_pairs = list_mated_pairs(listed_rows, "a", {"probe"})
    mated_pairs += list_mated_pairs(listed_rows, "a", {"probe", "reference"})
    lines = [f"{left} {right} 1" for left, right, _ in mated_pairs]
    (tmp_path / "pairs.txt").write_text("\n".join([*lines, "000/1 020/1 0"]))
    evaluation = faceworth.evaluate(output_directory, pairs=tmp_path / "pairs.txt")

    entries = [asdict(entry) for entry in evaluation.thresholds]
    sample_ids = ["020/1", *(row["sample_id"] for row in listed_rows)]
    for column in ("embedding_norm_a", "utility_a"):
        qualities = {name: labels[name][column] for name in sample_ids if labels[name][column] is not None}
        assert_entries_match(select_entries(entries, column, "a"), qualities, mated_pairs)
    assert {entry["pairs"] for entry in entries} == {"protocol"}


def test_run_with_one_probe_for_each_subject_is_gated_against_its_references(tmp_path):
    rows = make_embedding_rows(subject_count=130, images_per_subject=2, dimensions=(96, 64))
    labels = label_embeddings(rows, tmp_path)
    entries = [asdict(entry) for entry in faceworth.evaluate(tmp_path / "out", keep_flagged=True).thresholds]
    qualities = get_probe_qualities(labels, "embedding_norm_a")
    mated_pairs = list_mated_pairs(rows, "b", {"probe", "reference"})
    assert_entries_match(select_entries(entries, "embedding_norm_a", "b"), qualities, mated_pairs)
    assert {entry["pairs"] for entry in entries} == {"probe-reference"}


def test_too_few_pairs_give_a_note_instead_of_thresholds(run, tmp_path):
    (tmp_path / "pairs.txt").write_text("000/1 000/2 1\n")
    evaluation = faceworth.evaluate(run[0], pairs=tmp_path / "pairs.txt")
    assert evaluation.thresholds == []
    assert format_evaluation(evaluation).endswith("No thresholds: there are too few mated pairs to measure an FNMR.")
