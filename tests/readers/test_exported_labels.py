import csv
import shutil

import pytest

import faceworth
from benchmarks.synthetic import write_crops
from faceworth import FaceworthError
from tests.helpers import get_column


def edit_export(dataset, edit_row):
    """Export the run, and save it with semicolons. `edit_row` returns each new row, or None to delete it."""
    path = dataset.directory / "edited.csv"
    faceworth.export(dataset.output_directory, "csv", path)
    with path.open(encoding="utf-8-sig", newline="") as file:
        edited_rows = [edit_row(row) for row in csv.DictReader(file)]
    rows = [row for row in edited_rows if row is not None]
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0].keys(), delimiter=";")
        writer.writeheader()
        writer.writerows(rows)
    return path


def test_edited_export_changes_the_subjects_and_embeds_nothing(dataset, pop_embedded_counts):
    other = write_crops(dataset.directory / "other", 8, 3)
    for subject in range(6):
        shutil.rmtree(other / f"{subject:03d}")
    (other / "007").rename(other / "=007")  # The export escapes it.
    shutil.copy(dataset.photos / "000/1.png", dataset.photos / "loose.png")
    before = dataset.label([dataset.photos, other])
    pop_embedded_counts()

    def edit_row(row):
        if row["sample_id"] == "003/4.png":
            return None
        if row["sample_id"] == "001/2.png":
            row["subject"] = "002"
        return row | {"note": "checked"}

    path = edit_export(dataset, edit_row)
    after = dataset.label(path, references=[])
    assert pop_embedded_counts() == {}
    del before["003/4.png"]
    assert get_column(after, "subject") == get_column(before, "subject") | {"001/2.png": "002"}
    assert get_column(after, "dataset") == get_column(before, "dataset")
    assert list(after["000/1.png"]) == [*before["000/1.png"], "note"]
    with pytest.raises(FaceworthError, match="data sets photos, other; pass it without x="):
        dataset.plan({"x": path})


def test_variants_of_an_export_are_counted_and_are_no_samples(dataset):
    lines = ["dataset,sample_id,uri,subject,status,face_count,landmarks,source_sample_id"]
    for subject in range(3):
        for index in range(3):
            lines.append(f"old,{subject}/{index},photos/00{subject}/{index}.png,{subject},ok,1,[],")
    lines.append("old,0/1#blur,photos/000/1.png,0,ok,1,[],0/1")
    (dataset.directory / "m.csv").write_text("\n".join(lines))
    counts = dataset.plan(dataset.directory / "m.csv", references=[]).counts
    assert counts.image_count == 9
    assert "old: skipped 1 rows that --augment added, such as '0/1#blur'" in counts.notes
