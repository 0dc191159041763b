import os
import re
import shutil

import faceworth
from tests.helpers import write_parquet


def count_skipped_files(notes):
    """Return the number of skipped files for each reason in `notes`."""
    counts = {}
    for note in notes:
        match = re.search(r"skipped (\d+) (.*), such as", note)
        if match:
            count, reason = match.groups()
            counts[reason] = int(count)
    return counts


def test_every_file_of_a_directory_is_a_row_or_is_counted(dataset):
    for image in list(dataset.photos.glob("00[0-4]/*.png")):
        target = dataset.photos / f"n000{image.parent.name}/000{image.stem}_01.png"
        target.parent.mkdir(exist_ok=True)
        image.rename(target)
    for name in ("README", "n000001/0001_01.png.bak", "n000002/.DS_Store", "n000003/._0001_01.png"):
        (dataset.photos / name).touch()
    os.mkfifo(dataset.photos / "n000004/0009_01.png")
    options = {"out": dataset.photos / "out", "references": "*/0000_01.png"}
    assert len(dataset.label(**options)) == 25
    notes = faceworth.read_run(options["out"]).notes
    assert count_skipped_files(notes) == {
        "images whose names do not fit the layout (--layout folders reads them)": 5,
        "files without an image's extension": 2,
        "links or special files": 1,
        "hidden files or directories": 2,
    }
    assert any(note.endswith("such as '005/0.png'") for note in notes)
    assert dataset.plan(**options).is_up_to_date

    shutil.copy(dataset.photos / "005/0.png", dataset.photos / "005/9.png")
    assert not dataset.plan(**options).is_up_to_date


def test_other_files_beside_shards_are_counted(dataset):
    rows = [{"uri": str(path), "subject": path.parent.name} for path in dataset.photos.glob("*/*")]
    (dataset.directory / "hub").mkdir()
    write_parquet(rows, dataset.directory / "hub/0.parquet")
    (dataset.directory / "hub/1.parquet.incomplete").touch()
    notes = dataset.plan(dataset.directory / "hub").counts.notes
    assert count_skipped_files(notes) == {"files that are not among its shards": 1}
