"""Reading the labels and run.json of a finished run. Imports neither Beam nor torch."""

import json
import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth import filesystem
from faceworth.filesystem import parquet_files
from faceworth.filesystem.directories import list_files
from faceworth.schemas.errors import FaceworthError, NewerFormatError, StorageError
from faceworth.schemas.options import SPLITS, PathLike, validate_choice
from faceworth.schemas.run import FORMAT_VERSION, Calibration, Run

STAGING_DIRECTORY = ".staging"
_EXCLUDED_STATUS = "excluded"


def read_run(out: PathLike) -> Run:
    """Read a run's run.json.

    Args:
        out: The run's output directory.

    Returns:
        Its options, models, calibration and counts.

    Raises:
        FaceworthError: If run.json is missing, corrupt or of a newer format.
    """
    path = f"{filesystem.normalize_path(out)}/run.json"
    if not filesystem.is_file(path):
        raise FaceworthError(f"{out} contains no finished run: it has no run.json")
    try:
        fields = json.loads(filesystem.read_bytes(path))
        if fields["format_version"] > FORMAT_VERSION:
            raise NewerFormatError(f"{path} has format {fields['format_version']}; upgrade faceworth to read it")
        fields["calibration"] = {name: Calibration(**values) for name, values in fields["calibration"].items()}
        return Run(**fields)
    except (ValueError, KeyError, TypeError):
        raise FaceworthError(f"{path} is corrupt or was not written by faceworth") from None


def read_labels(out: PathLike, split: str | None = None, columns: Sequence[str] | None = None) -> pa.Table:
    """Read a run's labels, or the qualities from `score`, into memory.

    Args:
        out: The run's output directory.
        split: `train`, `validation` or `test`, to read only that split.
        columns: The columns to read. The default is all.

    Returns:
        One row for each input image, in input order.

    Raises:
        FaceworthError: If `out` has no complete run, or `split` or a column is unknown.
    """
    return pa.concat_tables(iter_labels(out, split, columns))


def iter_labels(
    output_directory: PathLike, split: str | None = None, columns: Sequence[str] | None = None
) -> Iterator[pa.Table]:
    """Yield the table of `read_labels` one file at a time."""
    validate_split(split)
    required_columns = set(columns or ())
    if split:
        required_columns.add("split")
    read_columns = None if columns is None else list({*columns, "split"})
    for path in list_label_files(output_directory):
        table = parquet_files.read_table(path, read_columns)
        unknown_columns = required_columns - set(table.column_names)
        if unknown_columns:
            raise FaceworthError(f"the labels have no column {min(unknown_columns)}")
        if split:
            table = table.filter(pc.equal(table["split"], split))
        if columns is not None:
            table = table.select(list(columns))
        yield table


def find_run(output_directory: str) -> Run | None:
    """Return the published run, or None if there is no readable run.json."""
    try:
        return read_run(output_directory)
    except StorageError:
        raise
    except FaceworthError:
        return None


def format_part_file_name(partition_name: str, run_id: str) -> str:
    """Return the name of the file that holds one partition's rows."""
    return f"part-{partition_name}-{run_id}.parquet"


def list_part_files(directory: str, run_id: str) -> list[str]:
    """Return the paths of a run's part files in `directory`, or below it if it is the staging directory."""
    staging_prefix = r"[0-9a-f]{12}/[\w-]+/"  # The id of a run, and the directory that the file is published in
    pattern = re.compile(rf"(?:{staging_prefix})?part-\d+-\d+-{re.escape(run_id)}\.parquet")
    return [f"{directory}/{name}" for name in list_files(directory) if pattern.fullmatch(name)]


def list_label_files(output_directory: PathLike) -> list[str]:
    """Return the paths of the published run's label files. Raises FaceworthError if any is missing."""
    run = read_run(output_directory)
    directory = filesystem.normalize_path(output_directory)
    paths = list_part_files(f"{directory}/{run.rows_directory}", run.id)
    if not paths:  # The publication of a newer run has moved them, and was killed before it replaced run.json.
        staged_paths = list_part_files(f"{directory}/{STAGING_DIRECTORY}", run.id)
        paths = [path for path in staged_paths if f"{run.rows_directory}/part-" in path]
    if len(paths) != run.counts["parts"]:
        raise FaceworthError(
            f"{output_directory}/{run.rows_directory} does not match its run.json; rerun to restore it"
        )
    return paths


def validate_split(split: str | None) -> None:
    """Raise FaceworthError unless `split` is None or the name of a split."""
    if split is not None:
        validate_choice("the split", split, SPLITS)


def has_value(table: pa.Table, column: str, value: str) -> np.ndarray:
    """Return a mask of the rows whose `column` equals `value`. It is false for nulls."""
    return np.asarray(pc.equal(table[column], value).fill_null(False))


def has_flag(labels: pa.Table, *names: str) -> np.ndarray:
    """Return a mask of the rows that have any of the flags `names`."""
    flags = labels["flags"].combine_chunks()
    is_requested = pc.is_in(flags.flatten(), pa.array(names))
    row_indices = pc.list_parent_indices(flags).filter(is_requested)
    mask = np.zeros(len(labels), bool)
    mask[np.asarray(row_indices)] = True
    return mask


def find_variants(labels: pa.Table) -> np.ndarray:
    """Return a mask of the rows that `--augment` added."""
    if "source_sample_id" not in labels.column_names:
        return np.zeros(len(labels), bool)
    return np.asarray(labels["source_sample_id"].is_valid())


def find_excluded_rows(labels: pa.Table) -> np.ndarray:
    """Return a mask of the rows that `--corrections` dropped. They keep their face, subject and embeddings."""
    return has_value(labels, "status", _EXCLUDED_STATUS)
