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
        calibration = {name: Calibration(**values) for name, values in fields["calibration"].items()}
        return Run(**fields | {"calibration": calibration})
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
    for path in list_label_files(output_directory):
        table = parquet_files.read_table(path, None if columns is None else list({*columns, "split"}))
        required_columns = {*(columns or ()), *(["split"] if split else [])}
        unknown_columns = required_columns - set(table.column_names)
        if unknown_columns:
            raise FaceworthError(f"the labels have no column {min(unknown_columns)}")
        table = table.filter(pc.equal(table["split"], split)) if split else table
        yield table if columns is None else table.select(list(columns))


def find_run(output_directory: str) -> Run | None:
    """Return the published run, or None if there is no readable run.json."""
    try:
        return read_run(output_directory)
    except StorageError:
        raise
    except FaceworthError:
        return None


def format_part_file_name(partition_name: str, run_id: str) -> str:
    return f"part-{partition_name}-{run_id}.parquet"


def list_part_files(directory: str, run_id: str) -> list[str]:
    is_part_file = re.compile(rf"(?:[0-9a-f]{{12}}/[\w-]+/)?part-\d+-\d+-{re.escape(run_id)}\.parquet").fullmatch
    return [f"{directory}/{name}" for name in list_files(directory) if is_part_file(name)]


def list_label_files(output_directory: PathLike) -> list[str]:
    """Return the paths of the published run's label files. Raises FaceworthError if any is missing."""
    run = read_run(output_directory)
    directory = filesystem.normalize_path(output_directory)
    paths = list_part_files(f"{directory}/{run.rows_directory}", run.id)
    if not paths:  # The publication of a newer run has moved them, and was killed before it replaced run.json.
        paths = [
            path
            for path in list_part_files(f"{directory}/{STAGING_DIRECTORY}", run.id)
            if f"{run.rows_directory}/part-" in path
        ]
    if len(paths) != run.counts["parts"]:
        raise FaceworthError(
            f"{output_directory}/{run.rows_directory} does not match its run.json; rerun to restore it"
        )
    return paths


def validate_split(split: str | None) -> None:
    if split is not None:
        validate_choice("the split", split, SPLITS)


def has_value(table: pa.Table, column: str, value: str) -> np.ndarray:
    """Return a mask of the rows whose `column` equals `value`. It is false for nulls."""
    return np.asarray(pc.equal(table[column], value).fill_null(False))


def has_flag(labels: pa.Table, *names: str) -> np.ndarray:
    """Return a mask of the rows that have any of the flags `names`."""
    flags = labels["flags"].combine_chunks()
    mask = np.zeros(len(labels), bool)
    mask[np.asarray(pc.list_parent_indices(flags).filter(pc.is_in(flags.flatten(), pa.array(names))))] = True
    return mask


def find_variants(labels: pa.Table) -> np.ndarray:
    """Return a mask of the rows that `--augment` added."""
    has_column = "source_sample_id" in labels.column_names
    return np.asarray(labels["source_sample_id"].is_valid()) if has_column else np.zeros(len(labels), bool)
