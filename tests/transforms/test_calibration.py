"""`--calibration` gives the flags and splits of a pooled run."""

import shutil

import pytest

import faceworth
from faceworth import FaceworthError
from faceworth.storage.gallery import GalleryStore
from tests.helpers import label_embeddings, make_embedding_rows


@pytest.fixture
def rows(small_partitions):
    """Images 0 to 7 of each subject are for the earlier run, and 8 to 11 for a batch."""
    return {
        row["sample_id"]: row
        for row in make_embedding_rows(subject_count=12, images_per_subject=12, dimensions=(128, 96))
    }


def select_rows(rows, subject, indices, name):
    """Return a subject's rows under `name`. A new name gets the first of them as its reference."""
    selected = [rows[f"{subject}/{index}"] | {"subject": name} for index in indices]
    if name != subject:
        selected[0]["role"] = "reference"
    return selected


def test_batch_gets_the_earlier_people_and_their_splits(rows, tmp_path):
    earlier_rows = [
        row for subject in range(1, 12) for row in select_rows(rows, f"{subject:03d}", range(8), f"{subject:03d}")
    ]
    earlier_rows += select_rows(rows, "000", range(4), "000") + select_rows(rows, "000", range(4, 8), "alias")
    earlier = label_embeddings(earlier_rows, tmp_path, "earlier")
    held_out = next(row["subject"] for row in earlier.values() if row["split"] != "train" and row["subject"] > "004")
    batch = [
        *select_rows(rows, held_out, range(8, 12), "new name"),
        rows["000/8"] | {"subject": "alias"},
        rows["001/8"],
        rows["002/8"] | {"subject": "001"},
        *(rows[f"004/{index}"] | {"subject": "003"} for index in range(8, 12)),
    ]

    labels = label_embeddings(batch, tmp_path, "batch", calibration=tmp_path / "earlier")

    def describe_row(sample_id):
        return labels[sample_id]["flags"], labels[sample_id]["resembles_subject"], labels[sample_id]["split"]

    assert describe_row(f"{held_out}/9") == (["duplicate_subject"], held_out, earlier[f"{held_out}/0"]["split"])
    assert describe_row("000/8") == (["duplicate_subject"], "000", earlier["000/4"]["split"])
    assert describe_row("001/8") == ([], None, earlier["001/0"]["split"])
    assert describe_row("002/8") == (["wrong_subject"], "002", earlier["001/0"]["split"])
    assert describe_row("004/9") == (["wrong_subject"], "004", earlier["003/0"]["split"])

    shutil.rmtree(tmp_path / "earlier")  # The batch's run has all that a further one needs.
    chained = label_embeddings([rows["001/8"]], tmp_path, "chained", calibration=tmp_path / "batch")
    assert chained["001/8"]["utility_a"] == pytest.approx(labels["001/8"]["utility_a"], abs=1e-9)


def test_batch_reads_only_its_own_subjects_references(rows, tmp_path, monkeypatch):
    label_embeddings([row for row in rows.values() if row["sample_id"] != "005/8"], tmp_path, "earlier")
    read_embeddings = GalleryStore._read_embeddings
    row_counts = []

    def count_references(store, name, checksums, row_indices):
        if name.startswith("references"):
            row_counts.append(len(row_indices))
        return read_embeddings(store, name, checksums, row_indices)

    monkeypatch.setattr(GalleryStore, "_read_embeddings", count_references)
    label_embeddings([rows["005/8"]], tmp_path, "batch", calibration=tmp_path / "earlier")
    assert set(row_counts) == {1}

    for path in (tmp_path / "earlier").glob("embeddings/runs/*/gallery/references-*.f32"):
        path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(FaceworthError, match="references-.*is corrupt"):
        faceworth.label(tmp_path / "set.parquet", tmp_path / "other", calibration=tmp_path / "earlier")
