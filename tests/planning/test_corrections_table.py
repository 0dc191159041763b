"""Reading the table of `--corrections` and resolving its rows, as `--dry-run` does."""

import pyarrow as pa
import pytest

from faceworth import FaceworthError
from faceworth.commands.job import create_job
from faceworth.commands.keywords import parse_options
from faceworth.commands.label import plan_job
from faceworth.filesystem.csv_files import write_csv
from faceworth.planning.corrections.application import apply_corrections, correct_samples_serially
from faceworth.readers.corrections import read_correction_rows
from faceworth.readers.inputs import split_inputs
from faceworth.readers.listing import SampleLister
from faceworth.schemas.job import PathRange
from faceworth.storage.partitions import split_into_partitions, write_samples
from faceworth.storage.work_directory import WorkFile, open_work_directory
from tests.helpers import make_embedding_rows, write_parquet

_SAMPLE_IDS = ["0000", "0012", "07", "007", "5", "05", "=1+1", "'quoted", "Zoe\u0308/1.png", "a/b.png", "x", "y"]
_HEADER = "sample_id,action,subject\n"


def create_options(directory, table, datasets=("set",)):
    """Return the options for data sets with _SAMPLE_IDS, of the subjects 000, 001 and 002."""
    rows = make_embedding_rows(subject_count=3, images_per_subject=4)
    for row, sample_id in zip(rows, _SAMPLE_IDS, strict=True):
        row["sample_id"] = sample_id
    path = directory / "corrections.csv"
    path.write_bytes(table if isinstance(table, bytes) else table.encode())
    inputs = dict.fromkeys(datasets, write_parquet(rows, directory / "set.parquet"))
    return parse_options(inputs, directory / "out", {"corrections": path})


def correct_samples(options):
    """Return the action and the subject of each corrected sample, after applying the corrections twice."""
    job = create_job(options)
    (split,) = split_inputs(job)
    ((name, samples),) = split_into_partitions(0, SampleLister(job).list_samples(split, PathRange()))
    partition = write_samples(job, name, samples)
    correct_samples_serially(job, [partition])
    apply_corrections(job, 0, partition)
    rows = open_work_directory(job).read_table(WorkFile.SAMPLES, name).to_pylist()
    return {row["sample_id"]: (row["correction_action"], row["subject"]) for row in rows if row["correction_action"]}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("12,move,2", {"0012": ("move", "002")}),
        ("0.0,Move,1.0", {"0000": ("move", "001")}),
        ("x,move,\uff11", {"x": ("move", "001")}),
        ("5,keep,000", {"5": ("keep", "001")}),
        ("Zo\u00eb/1.png, DROP ", {"Zoe\u0308/1.png": ("drop", "002")}),
        (".\\a\\b.png,move,new", {"a/b.png": ("move", "new")}),
        ("12,move,2\n0012,move,002", {"0012": ("move", "002")}),
    ],
)
def test_row_finds_its_image_and_subject_in_another_spelling(tmp_path, row, expected):
    assert correct_samples(create_options(tmp_path, _HEADER + row)) == expected


def test_table_from_a_spreadsheet_is_read(tmp_path):
    table = "Decisions\r\n\r\nSample ID;Note;Action;Subject\r\nZo\u00eb/1.png;a, b;move;1\r\n;;;\r\n".encode("utf-16")
    assert correct_samples(create_options(tmp_path, table)) == {"Zoe\u0308/1.png": ("move", "001")}


def test_escaped_formulas_are_unescaped_in_csv_and_not_in_parquet(tmp_path):
    rows = [{"sample_id": sample_id, "action": "move", "subject": "'=x"} for sample_id in ("=1+1", "'quoted")]
    write_csv([pa.Table.from_pylist(rows)], str(tmp_path / "table.csv"))
    write_parquet(rows, tmp_path / "table.parquet")
    for name in ("table.csv", "table.parquet"):
        assert read_correction_rows(str(tmp_path / name)).select(list(rows[0])).to_pylist() == rows


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("sample_id,subject\nx,1", "needs a header with the columns sample_id and action"),
        (_HEADER + "x,keep\n\ny,delete", "row 4: the action must be one of move, keep, drop, not 'delete'"),
        (_HEADER + "x,,001", "row 2: the action must be one of"),
        (_HEADER + ",keep", "row 2: the sample_id is empty"),
        ("sample_id,action\nx,move", "row 2: the action move needs a subject for x"),
        (_HEADER + "x,keep\nz,keep\nw,drop", r"row 3: no image of the input has the sample_id 'z' \(2 rows"),
        (_HEADER + "7,drop", "row 2: '7' may be '07' or '007'"),
        (_HEADER + "1.2E+15,drop", "row 2: .* a spreadsheet has rounded this number"),
        (_HEADER + "x,move,1.2E+15", "row 2: .* a spreadsheet has rounded this number"),
        (_HEADER + "x#variant-1,drop", "row 2: .* a variant follows its source"),
        (_HEADER + "12,drop\nx,keep\n0012,keep", "row 4: 0012 has the correction keep, but row 2 has drop"),
        (_HEADER + "x,move,0\nx,move,1", "row 3: x has the correction move to '001', but row 2 has move to '000'"),
        ("dataset,sample_id,action\nother,x,drop", "row 2: no input is named 'other'; the data sets are set"),
        ("sample_id,action,subject,subject_dataset\nx,move,1,other", "row 2: no input is named 'other'"),
    ],
)
def test_invalid_table_is_an_error_with_its_row_in_a_dry_run(tmp_path, table, message):
    with pytest.raises(FaceworthError, match=f"corrections.csv.*{message}"):
        plan_job(create_options(tmp_path, table), ())
    assert not (tmp_path / "out").exists()


def test_id_of_two_datasets_needs_the_dataset_column(tmp_path):
    with pytest.raises(FaceworthError, match="row 2: x is in both one and two; add the column dataset"):
        plan_job(create_options(tmp_path, _HEADER + "x,drop", ("one", "two")), ())
    plan = plan_job(create_options(tmp_path, "dataset," + _HEADER + "two,x,move,new", ("one", "two")), ())
    assert "corrections: 1 moved, 0 kept, 0 dropped" in plan.counts.notes
    assert "corrections: 1 subjects are new, such as 'new'" in plan.counts.notes
