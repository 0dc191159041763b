import csv

import faceworth
from tests.helpers import get_column, label_embeddings, make_embedding_rows


def test_csv_export_escapes_formulas(tmp_path):
    samples = [row | {"subject": f"={row['subject']}", "@note": " +1"} for row in make_embedding_rows()]
    labels = label_embeddings(samples, tmp_path)
    faceworth.export(tmp_path / "out", "csv", tmp_path / "labels.csv")
    exported = list(csv.DictReader((tmp_path / "labels.csv").read_text("utf-8-sig").splitlines()))
    assert exported[0]["subject"] == "'=000"
    assert exported[0]["'@note"] == "' +1"
    expected_utilities = [utility for utility in get_column(labels, "utility_a").values() if utility is not None]
    assert [float(row["utility_a"]) for row in exported if row["label"]] == expected_utilities
