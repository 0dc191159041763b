"""Completing the rows that a reader lists with their keys, subjects and roles."""

import fnmatch
import re
from typing import Any

import numpy as np
import pyarrow as pa

from faceworth.readers.reference_list import ReferenceList
from faceworth.schemas.columns import SAMPLE_SCHEMA, cast_to_schema, normalize_text
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.fingerprints import hash_keys
from faceworth.schemas.job import Input
from faceworth.schemas.options import Options


def add_sample_keys(rows: pa.Table, source: Input, options: Options, reference_list: ReferenceList) -> pa.Table:
    """Return `rows` in SAMPLE_SCHEMA, followed by their other columns."""
    columns = {name: rows[name] for name in rows.column_names}
    sample_ids = rows["sample_id"].to_pylist()
    names = list(map(normalize_text, sample_ids))
    subjects = match_subjects(options.subject, names, source) if options.subject else _get_subjects(rows)
    entry_indices = reference_list.find_entries(source.dataset, subjects, rows)
    is_reference = (entry_indices >= 0) | np.asarray(columns.get("is_reference", False))
    if options.references:
        globs = (fnmatch.translate(normalize_text(glob).replace("\\", "/")) for glob in options.references)
        is_reference |= np.array(list(map(re.compile("|".join(globs)).match, names)), bool)
    has_subject = np.array(subjects, bool)
    columns |= {
        "key": hash_keys(source.dataset, sample_ids),
        "subject_key": hash_keys(source.dataset, subjects),
        "dataset": pa.repeat(source.dataset, len(rows)),
        "subject": pa.array(subjects, pa.string()),
        "is_reference": is_reference & has_subject,
        "is_candidate": np.asarray(columns.get("is_candidate", True)) & has_subject & source.selects_references,
        "reference_list_index": entry_indices,
    }
    table = pa.table(columns)
    other_fields = [field for field in table.schema if field.name not in SAMPLE_SCHEMA.names]
    return cast_to_schema(table, pa.schema([*SAMPLE_SCHEMA, *other_fields]))


def _get_subjects(rows: pa.Table) -> list[Any]:
    subjects = rows["subject"].to_pylist() if "subject" in rows.column_names else [None] * len(rows)
    return [subject and normalize_text(subject) for subject in subjects]


def match_subjects(pattern: str, sample_ids: list[str], source: Input) -> list[str]:
    """Return the first group of `pattern` in each id. Raises FaceworthError for the first id without one."""
    search = re.compile(normalize_text(pattern)).search
    subjects = [(match[1] or "") if (match := search(sample_id)) else "" for sample_id in sample_ids]
    if "" in subjects:
        raise FaceworthError(f"--subject '{pattern}' does not match {sample_ids[subjects.index('')]} in {source.path}")
    return subjects
