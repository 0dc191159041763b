"""Completing the rows that a reader lists with their keys, subjects and roles."""

import fnmatch
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.readers.reference_list import ReferenceList
from faceworth.schemas.columns import SAMPLE_SCHEMA, cast_to_schema, normalize_text
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.fingerprints import hash_keys
from faceworth.schemas.job import Input
from faceworth.schemas.options import JobOptions, Options

NO_SUBJECT_LABELS = ("-1", "-1.0")  # Hugging Face's label of an unlabelled row, and scikit-learn's of noise


def add_sample_keys(rows: pa.Table, source: Input, options: JobOptions, reference_list: ReferenceList) -> pa.Table:
    """Return `rows` in SAMPLE_SCHEMA, followed by their other columns."""
    columns = {name: rows[name] for name in rows.column_names}
    sample_ids = rows["sample_id"].to_pylist()
    subjects = _get_subjects(rows, source, options)
    entry_indices = reference_list.find_entries(source.dataset, subjects, rows)
    is_reference = (entry_indices >= 0) | np.asarray(columns.get("is_reference", False))
    if isinstance(options, Options) and options.references:
        is_reference |= _match_globs(options.references, sample_ids)
    has_subject = np.asarray(subjects.is_valid())
    distinct_subjects = pc.dictionary_encode(subjects, null_encoding="encode")
    subject_keys = hash_keys(source.dataset, distinct_subjects.dictionary.to_pylist())
    columns |= {
        "key": hash_keys(source.dataset, sample_ids),
        "subject_key": subject_keys[distinct_subjects.indices.to_numpy()],
        "dataset": pa.repeat(source.dataset, len(rows)),
        "subject": subjects,
        "is_reference": is_reference & has_subject,
        "is_candidate": np.asarray(columns.get("is_candidate", True)) & has_subject & source.selects_references,
        "reference_list_index": entry_indices,
    }
    table = pa.table(columns)
    other_fields = [field for field in table.schema if field.name not in SAMPLE_SCHEMA.names]
    return cast_to_schema(table, pa.schema([*SAMPLE_SCHEMA, *other_fields]))


def _get_subjects(rows: pa.Table, source: Input, options: JobOptions) -> pa.Array:
    """Return each row's normalised subject, or null."""
    if options.subject:
        sample_ids = list(map(normalize_text, rows["sample_id"].to_pylist()))
        return pa.array(match_subjects(options.subject, sample_ids, source), pa.string())
    if "subject" not in rows.column_names:
        return pa.nulls(len(rows), pa.string())
    subjects = rows["subject"].cast(pa.string()).combine_chunks().dictionary_encode()
    null_labels = () if source.kind in ("folder", "zip") else NO_SUBJECT_LABELS
    names = [None if name in null_labels else normalize_text(name) for name in subjects.dictionary.to_pylist()]
    return pa.array(names, pa.string()).take(subjects.indices)


def _match_globs(globs: list[str], sample_ids: list[str]) -> np.ndarray:
    patterns = (fnmatch.translate(normalize_text(glob).replace("\\", "/")) for glob in globs)
    matches = map(re.compile("|".join(patterns)).match, map(normalize_text, sample_ids))
    return np.fromiter(map(bool, matches), bool, len(sample_ids))


def match_subjects(pattern: str, sample_ids: list[str], source: Input) -> list[str]:
    """Return the first group of `pattern` in each id. Raises FaceworthError for the first id without one."""
    search = re.compile(normalize_text(pattern)).search
    subjects = [(match[1] or "") if match else "" for match in map(search, sample_ids)]
    if "" in subjects:
        raise FaceworthError(f"--subject '{pattern}' does not match {sample_ids[subjects.index('')]} in {source.path}")
    return subjects
