"""Rejecting nested directories in which another level than the deepest is probably the subject."""

import posixpath
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from faceworth.planning.sample_summaries import select_subject_names
from faceworth.readers.layouts import LAYOUTS
from faceworth.readers.reader import SubjectOrigin
from faceworth.readers.registry import get_reader_type
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import Input, Job

_MAX_AMBIGUOUS_FRACTION = 0.2  # Of the subjects. A few may have the same name, or be the same person, by accident.
_MIN_AFFECTED_DIRECTORIES = 3  # In a small data set, duplicates in one or two directories already exceed that fraction.
_FULL_PATH_PATTERN = "^(.+)/"


class _SubjectChoice(NamedTuple):
    pattern: str  # For --subject
    subjects: list[str]  # The sorted subjects that it gives


def validate_directory_subjects(job: Job, subjects: pa.Table) -> None:
    """Raise FaceworthError if the names of nested directories do not determine which level is the subject."""
    for dataset, names in _list_nested_subjects(job, subjects).items():
        cause = _describe_images_at_two_levels(names) or _describe_repeated_names(names)
        if cause:
            raise _create_level_error(dataset, names, cause)


def validate_duplicate_subjects(job: Job, subjects: pa.Table, pairs: Iterable[tuple[int, int]]) -> None:
    """Raise FaceworthError if the subdirectories of many directories show one person each.

    Args:
        pairs: The row indices in `subjects` of each two subjects that are the same person.
    """
    nested_subjects = _list_nested_subjects(job, subjects)
    if not nested_subjects:
        return
    sorted_pairs = sorted(pairs)
    for dataset, names in nested_subjects.items():
        sibling_pairs = _list_sibling_pairs(subjects, sorted_pairs, dataset)
        affected_directories = {posixpath.dirname(first_name) for first_name, _ in sibling_pairs}
        affected_subject_count = 2 * len(sibling_pairs)
        is_frequent = affected_subject_count > _MAX_AMBIGUOUS_FRACTION * len(names)
        if is_frequent and len(affected_directories) >= _MIN_AFFECTED_DIRECTORIES:
            first_name, second_name = sibling_pairs[0]
            cause = f"directories such as {first_name} and {second_name} show one person"
            raise _create_level_error(dataset, names, cause)


def _list_nested_subjects(job: Job, subjects: pa.Table) -> dict[str, list[str]]:
    """Return the subjects of each data set whose subjects are directories by default, if any subject is nested."""
    datasets = {source.dataset for source in job.inputs if _may_have_directory_subjects(source)}
    if job.options.subject or not datasets:
        return {}
    is_nested = pc.match_substring(subjects["subject"], "/")
    if not pc.any(is_nested).as_py():
        return {}
    return {dataset: select_subject_names(subjects, dataset).to_pylist() for dataset in sorted(datasets)}


def _may_have_directory_subjects(source: Input) -> bool:
    return SubjectOrigin.DIRECTORY in get_reader_type(source).subject_origin and source.layout not in LAYOUTS


def _describe_images_at_two_levels(names: list[str]) -> str | None:
    known_names = set(names)
    children = [name for name in names if posixpath.dirname(name) in known_names]
    if not children:
        return None
    child = min(children)
    return f"both {posixpath.dirname(child)} and {child} contain images"


def _describe_repeated_names(names: list[str]) -> str | None:
    base_name_counts = Counter(posixpath.basename(name) for name in names)
    repeated_names = sorted(name for name in names if base_name_counts[posixpath.basename(name)] > 1)
    if len(repeated_names) <= _MAX_AMBIGUOUS_FRACTION * len(names):
        return None
    base_name = posixpath.basename(repeated_names[0])
    examples = [name for name in repeated_names if posixpath.basename(name) == base_name]
    return f"directories such as {examples[0]} and {examples[1]} have the same name"


def _list_sibling_pairs(subjects: pa.Table, pairs: list[tuple[int, int]], dataset: str) -> list[tuple[str, str]]:
    """Return the names in those of `pairs` that are two subdirectories of one directory of `dataset`."""
    sibling_pairs = []
    for first_index, second_index in pairs:
        first_dataset = subjects["dataset"][first_index].as_py()
        second_dataset = subjects["dataset"][second_index].as_py()
        if first_dataset != dataset or second_dataset != dataset:
            continue
        first_name = subjects["subject"][first_index].as_py() or ""
        second_name = subjects["subject"][second_index].as_py() or ""
        if posixpath.dirname(first_name) == posixpath.dirname(second_name):
            sibling_pairs.append((first_name, second_name))
    return sibling_pairs


def _create_level_error(dataset: str, names: list[str], cause: str) -> FaceworthError:
    """Return an error that offers a --subject for each level of directories, with the subjects that it would give."""
    suggestions = []
    for pattern, subjects in _list_subject_choices(names):
        if len(subjects) > 1:
            suggestions.append(f"--subject '{pattern}' for {len(subjects):,} subjects such as {subjects[0]}")
    return FaceworthError(f"the subjects of {dataset} are ambiguous: {cause}. Pass {', or '.join(suggestions)}")


def _list_subject_choices(names: list[str]) -> list[_SubjectChoice]:
    """Return each level that merges some of the directories `names`, the most subjects first, and then full paths."""
    paths = [name.split("/") for name in names]
    min_depth = min(len(components) for components in paths)
    choices = []
    for level in range(min_depth):
        subjects = sorted({components[level] for components in paths})
        if len(subjects) < len(names):
            parent_pattern = "[^/]+/" * level
            choices.append(_SubjectChoice(f"^{parent_pattern}([^/]+)/", subjects))
    choices.sort(key=lambda choice: len(choice.subjects), reverse=True)
    choices.append(_SubjectChoice(_FULL_PATH_PATTERN, sorted(names)))
    return choices
