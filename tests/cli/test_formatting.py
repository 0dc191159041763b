import re

import numpy as np
import pytest

import faceworth
from faceworth.cli.formatting import format_score_summary, format_summary
from tests.helpers import read_rows_by_id


def test_summary_separates_variants_and_names_portrait_misses_and_an_earlier_d_prime(dataset):
    rows = dataset.label(references=[], augment=1).values()
    summary = format_summary(faceworth.read_run(dataset.output_directory))
    for title, is_variant in (("Bands:   ", False), ("of the variants: ", True)):
        bands = [row["band"] for row in rows if row["band"] and bool(row["source_sample_id"]) == is_variant]
        assert f"{title}deficient {bands.count('deficient') / len(bands):.1%}" in summary
    assert "6 of 6 selected references miss a portrait limit" in summary  # Their eyes are a few pixels apart.
    assert "calibration" not in summary

    dataset.label(out=dataset.directory / "later", references=[], calibration=dataset.output_directory)
    assert "not of these images" in format_summary(faceworth.read_run(dataset.directory / "later"))


def test_summary_counts_flagged_photos_without_their_variants(dataset):
    (dataset.photos / "001/1.png").rename(dataset.photos / "000/misfiled.png")
    rows = dataset.label(augment=2).values()
    assert sum("wrong_subject" in row["flags"] for row in rows) == 3
    summary = format_summary(faceworth.read_run(dataset.output_directory))
    assert "Flagged: 1 wrong_subject\n" in summary
    assert f"faceworth review {dataset.output_directory}" in summary


def test_score_summary_has_the_quantiles_of_each_quality(dataset):
    options = {name: dataset.options[name] for name in ("detector", "comparators")}
    summary = format_score_summary(faceworth.score(dataset.photos, dataset.output_directory, **options))
    norms = [row["embedding_norm_tiny"] for row in read_rows_by_id(dataset.output_directory).values()]
    printed = re.search(r"^  embedding_norm_tiny (.*)", summary, re.MULTILINE)[1].split()
    assert list(map(float, printed)) == pytest.approx(np.quantile(norms, [0.01, 0.1, 0.5, 0.9, 0.99]), rel=1e-3)
