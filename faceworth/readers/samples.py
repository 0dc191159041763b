"""Completing the rows that a reader lists with their keys, subjects and roles."""

import fnmatch
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.readers.reader import NO_SUBJECT_LABELS, SubjectOrigin
from faceworth.readers.reference_list import ReferenceList
from faceworth.readers.registry import get_reader_type
from faceworth.readers.subject_patterns import match_subjects
from faceworth.schemas.columns import SAMPLE_SCHEMA, cast_to_schema, normalize_text
from faceworth.schemas.fingerprints import hash_keys
from faceworth.schemas.job import Input
from faceworth.schemas.options import JobOptions, Options


def add_sample_keys(rows: pa.Table, source: Input, options: JobOptions, reference_list: ReferenceList) -> pa.Table:
    """Return `rows` in SAMPLE_SCHEMA, followed by their other columns."""
    sample_ids = rows["sample_id"].to_pylist()
    subjects = _get_subjects(rows, source, options)
    has_subject = np.asarray(subjects.is_valid())

    entry_indices = reference_list.find_entries(source.dataset, subjects, rows)
    is_reference = (entry_indices >= 0) | _get_mask(rows, "is_reference", default=False)
    if isinstance(options, Options) and options.references:
        is_reference |= _match_globs(options.references, sample_ids)
    is_candidate = _get_mask(rows, "is_candidate", default=True) & source.selects_references

    columns = {name: rows[name] for name in rows.column_names}
    columns |= {
        "key": hash_keys(source.dataset, sample_ids),
        "subject_key": _hash_subjects(source.dataset, subjects),
        "dataset": pa.repeat(source.dataset, len(rows)),
        "subject": subjects,
        "is_reference": is_reference & has_subject,
        "is_candidate": is_candidate & has_subject,
        "reference_list_index": entry_indices,
    }
    table = pa.table(columns)
    other_fields = [field for field in table.schema if field.name not in SAMPLE_SCHEMA.names]
    return cast_to_schema(table, pa.schema([*SAMPLE_SCHEMA, *other_fields]))


def _get_subjects(rows: pa.Table, source: Input, options: JobOptions) -> pa.Array:
    """Return each row's normalised subject, or null."""
    if options.subject:
        return pa.array(match_subjects(options.subject, rows["sample_id"].to_pylist(), source), pa.string())
    if "subject" not in rows.column_names:
        return pa.nulls(len(rows), pa.string())
    has_labels = get_reader_type(source).subject_origin != SubjectOrigin.DIRECTORY  # A directory may be named -1.
    encoded_subjects = rows["subject"].cast(pa.string()).combine_chunks().dictionary_encode()
    distinct_subjects: list[str | None] = []
    for name in encoded_subjects.dictionary.to_pylist():
        if has_labels and name in NO_SUBJECT_LABELS:
            distinct_subjects.append(None)
        else:
            distinct_subjects.append(normalize_text(name))
    return pa.array(distinct_subjects, pa.string()).take(encoded_subjects.indices)


def _hash_subjects(dataset: str, subjects: pa.Array) -> np.ndarray:
    """Return each row's subject key. Each distinct subject is hashed once."""
    encoded_subjects = pc.dictionary_encode(subjects, null_encoding="encode")
    distinct_keys = hash_keys(dataset, encoded_subjects.dictionary.to_pylist())
    return distinct_keys[encoded_subjects.indices.to_numpy()]


def _get_mask(rows: pa.Table, column_name: str, default: bool) -> np.ndarray:
    if column_name in rows.column_names:
        return np.asarray(rows[column_name])
    return np.full(len(rows), default)


def _match_globs(globs: list[str], sample_ids: list[str]) -> np.ndarray:
    """Return whether each of `sample_ids` matches any of `globs`."""
    normalized_globs = [normalize_text(glob).replace("\\", "/") for glob in globs]
    pattern = re.compile("|".join(fnmatch.translate(glob) for glob in normalized_globs))
    is_match = [pattern.match(normalize_text(sample_id)) is not None for sample_id in sample_ids]
    return np.array(is_match, bool)
