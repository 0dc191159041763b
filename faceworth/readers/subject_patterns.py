"""Extracting subjects from sample ids with the regular expression of `--subject`."""

import re
from collections.abc import Iterable

from faceworth.schemas.columns import normalize_text
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import Input


def match_subjects(pattern: str, sample_ids: Iterable[str], source: Input) -> list[str]:
    """Return the first group of `pattern` in each id. Raises FaceworthError for the first id without one."""
    compiled_pattern = re.compile(normalize_text(pattern))
    subjects = []
    for sample_id in sample_ids:
        normalized_id = normalize_text(sample_id)
        match = compiled_pattern.search(normalized_id)
        if match is None or not match[1]:
            raise FaceworthError(f"--subject '{pattern}' does not match {normalized_id} in {source.path}")
        subjects.append(match[1])
    return subjects
