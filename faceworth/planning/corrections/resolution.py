"""Resolving each row of `--corrections` to one image and one subject of the input."""

import re
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.planning.corrections.candidates import read_candidate_images, read_candidate_subjects
from faceworth.planning.corrections.names import NO_MATCH, Names, fold_names, fold_sample_ids, match_names, take_matches
from faceworth.schemas.columns import merge_columns
from faceworth.schemas.corrections import STORED_CORRECTION_SCHEMA
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import Job, Partition
from faceworth.storage.corrections import read_earlier_corrections
from faceworth.storage.work_directory import WorkFile, open_work_directory, split_table

# What a spreadsheet makes of a number with 12 or more digits
_ROUNDED_NUMBER = re.compile(r"\d(?:[.,]\d+)?E\+\d+", re.IGNORECASE)
_ROUNDING_HINT = "a spreadsheet has rounded this number, so import the table again with its columns as text"


def resolve_corrections(job: Job, rows: pa.Table, partitions: Sequence[Partition]) -> None:
    """Write the run's corrections, and for each of the sorted `partitions` those of its images.

    Args:
        job: The job, whose candidates are written.
        rows: The user's table in CORRECTION_ROW_SCHEMA.
        partitions: All partitions of the input.

    Raises:
        FaceworthError: If a row names no image or several, or contradicts another row. It has the row's number.
    """
    earlier_corrections = read_earlier_corrections(job)
    images = read_candidate_images(job, partitions, earlier_corrections)
    resolver = _RowResolver(job, rows["row_label"])

    input_datasets = {source.dataset for source in job.inputs}
    known_datasets = input_datasets.union(earlier_corrections["dataset"].unique().to_pylist())
    datasets = resolver.resolve_datasets(rows["dataset"], known_datasets)
    corrections = resolver.resolve_images(rows["sample_id"], datasets, images)
    corrections["row_label"] = rows["row_label"]
    corrections["action"] = rows["action"]

    named_datasets = resolver.resolve_datasets(rows["subject_dataset"], input_datasets)
    target_datasets = pc.coalesce(named_datasets, corrections["dataset"])
    corrections |= resolver.resolve_subjects(rows["subject"], target_datasets, read_candidate_subjects(job, partitions))
    corrections |= _compute_label_keys(pa.table(corrections), target_datasets, images)
    _write_corrections(job, _remove_repeated_rows(job, pa.table(corrections)), len(partitions))


class _RowResolver:
    """Replaces the names in the rows with the input's, and raises an error for the first row that it cannot resolve."""

    def __init__(self, job: Job, row_labels: Names) -> None:
        self._job = job
        self._row_labels = row_labels

    def resolve_datasets(self, names: Names, known_datasets: set[str]) -> Names:
        """Return the data set that each of `names` means. A null stays null."""
        datasets = pa.array(sorted(known_datasets))
        candidates = pa.table({"dataset": datasets, "name": datasets})
        indices = self._match_unambiguously(names, pa.nulls(len(names), pa.string()), candidates, fold_names)
        unknown_rows = np.flatnonzero((indices == NO_MATCH) & np.asarray(names.is_valid(), bool))
        if len(unknown_rows) > 0:
            row = unknown_rows[0]
            available = ", ".join(dict.fromkeys(source.dataset for source in self._job.inputs))
            raise self._create_error(row, f"no input is named {names[row].as_py()!r}; the data sets are {available}")
        return take_matches(datasets, indices)

    def resolve_images(self, sample_ids: Names, datasets: Names, images: pa.Table) -> dict[str, Names]:
        """Return the `dataset`, `sample_id`, `partition_index` and `row_index` of each row's image."""
        indices = self._match_unambiguously(sample_ids, datasets, images, fold_sample_ids)
        unknown_rows = np.flatnonzero(indices == NO_MATCH)
        if len(unknown_rows) > 0:
            row = unknown_rows[0]
            cause = _describe_unknown_image(sample_ids[row].as_py(), datasets[row].as_py())
            if len(unknown_rows) > 1:
                cause += f" ({len(unknown_rows):,} rows have an unknown sample_id)"
            raise self._create_error(row, cause)
        matches = images.take(indices).rename_columns({"name": "sample_id"})
        return merge_columns(matches)

    def resolve_subjects(self, names: Names, datasets: Names, subjects: pa.Table) -> dict[str, Names]:
        """Return each row's `subject`, and `is_new_subject` for a name that no subject of the input has."""
        indices = self._match_unambiguously(names, datasets, subjects, fold_names)
        is_new = (indices == NO_MATCH) & np.asarray(names.is_valid(), bool)
        for name in names.filter(is_new).unique().to_pylist():
            if _ROUNDED_NUMBER.fullmatch(name):
                row = pc.index(names, name).as_py()
                raise self._create_error(row, f"no subject is named {name}: {_ROUNDING_HINT}")
        existing_names = take_matches(subjects["name"], indices)
        return {"subject": pc.coalesce(existing_names, names), "is_new_subject": pa.array(is_new)}

    def _match_unambiguously(
        self, names: Names, datasets: Names, candidates: pa.Table, fold: Callable[[Names], Names]
    ) -> np.ndarray:
        matches = match_names(names, datasets, candidates, fold)
        ambiguous_rows = np.flatnonzero(matches.alternative_indices != NO_MATCH)
        if len(ambiguous_rows) == 0:
            return matches.indices
        row = ambiguous_rows[0]
        first, second = candidates.take([matches.alternative_indices[row], matches.indices[row]]).to_pylist()
        if first["name"] == second["name"]:
            cause = f"{first['name']} is in both {first['dataset']} and {second['dataset']}; add the column dataset"
        else:
            cause = f"{names[row].as_py()!r} may be {first['name']!r} or {second['name']!r}; spell it as the labels do"
        raise self._create_error(row, cause)

    def _create_error(self, row: int, cause: str) -> FaceworthError:
        return _create_row_error(self._job, self._row_labels[row].as_py(), cause)


def _describe_unknown_image(sample_id: str, dataset: str | None) -> str:
    cause = f"no image of {dataset or 'the input'} has the sample_id {sample_id!r}"
    if _ROUNDED_NUMBER.fullmatch(sample_id):
        return f"{cause}: {_ROUNDING_HINT}"
    if "#variant-" in sample_id:
        return f"{cause}; a variant follows its source, so correct that"
    return cause


def _compute_label_keys(corrections: pa.Table, target_datasets: Names, images: pa.Table) -> dict[str, Names]:
    """Return the columns `subject_dataset`, `labelled_dataset` and `labelled_sample_id`.

    An image that moves to another data set keeps its sample_id, unless several data sets have that id. It then gets
    the name of its own as a prefix, so that the key stays unique.
    """
    datasets = corrections["dataset"]
    sample_ids = corrections["sample_id"]
    changes_dataset = pc.not_equal(target_datasets, datasets)
    id_counts = pc.value_counts(images["name"])
    shared_ids = id_counts.field("values").filter(pc.greater(id_counts.field("counts"), 1))
    needs_prefix = pc.and_(changes_dataset, pc.is_in(sample_ids, shared_ids))
    unique_ids = pc.if_else(needs_prefix, pc.binary_join_element_wise(datasets, sample_ids, ":"), sample_ids)
    is_present = corrections["row_index"].is_valid()
    return {
        "subject_dataset": pc.if_else(changes_dataset, target_datasets, None),
        "labelled_dataset": pc.if_else(is_present, target_datasets, None),
        "labelled_sample_id": pc.if_else(is_present, unique_ids, None),
    }


def _remove_repeated_rows(job: Job, corrections: pa.Table) -> pa.Table:
    """Return one row for each image, sorted. Raises FaceworthError if two rows of one image differ."""
    if len(corrections) < 2:
        return corrections
    corrections = corrections.sort_by([("dataset", "ascending"), ("sample_id", "ascending")])
    is_repeat = _compare_with_previous_rows(corrections, ["dataset", "sample_id"])
    has_same_decision = _compare_with_previous_rows(corrections, ["action", "subject", "subject_dataset"])
    conflicting_rows = np.flatnonzero(is_repeat & ~has_same_decision)
    if len(conflicting_rows) > 0:
        first, second = corrections.slice(conflicting_rows[0] - 1, 2).to_pylist()
        cause = (
            f"{second['sample_id']} has the correction {_format_decision(second)}, but row {first['row_label']} has "
            f"{_format_decision(first)}; remove one of these rows"
        )
        raise _create_row_error(job, second["row_label"], cause)
    return corrections.filter(~is_repeat)


def _compare_with_previous_rows(table: pa.Table, column_names: list[str]) -> np.ndarray:
    """Return a mask of the rows whose values in `column_names` equal those of the row before."""
    is_equal = np.arange(len(table)) > 0
    for name in column_names:
        values = table[name].fill_null("")
        is_equal[1:] &= np.asarray(pc.equal(values[1:], values[:-1]))
    return is_equal


def _format_decision(correction: dict[str, str]) -> str:
    if correction["subject"] is None:
        return correction["action"]
    return f"move to {correction['subject']!r}"


def _write_corrections(job: Job, corrections: pa.Table, partition_count: int) -> None:
    work_directory = open_work_directory(job)
    stored = corrections.select(STORED_CORRECTION_SCHEMA.names).cast(STORED_CORRECTION_SCHEMA)
    work_directory.write_table(WorkFile.CORRECTIONS, stored.combine_chunks())
    present = corrections.filter(corrections["partition_index"].is_valid())
    segments = split_table(present, present["partition_index"].to_numpy())
    work_directory.write_segments(WorkFile.CORRECTED_ROWS, "", segments, partition_count)


def _create_row_error(job: Job, row_label: str, cause: str) -> FaceworthError:
    source_name = job.label_options.corrections or f"the stored corrections of {job.output_directory}"
    return FaceworthError(f"{source_name}, row {row_label}: {cause}")
