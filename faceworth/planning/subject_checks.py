"""Rejecting subjects that are probably not the people that the user means."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import Job

_MAX_AMBIGUOUS_FRACTION = 0.2


def list_nested_subjects(job: Job, subjects: pa.Table) -> dict[str, list[str]]:
    """Return the subjects of each data set whose subjects are by default the directories of its images."""
    datasets = {s.dataset for s in job.inputs if s.layout == "folders" or s.kind == "webdataset"}
    return {
        dataset: subjects["subject"].filter(pc.equal(subjects["dataset"], dataset)).drop_null().to_pylist()
        for dataset in sorted(datasets)
        if not job.options.subject and pc.any(pc.match_substring(subjects["subject"], "/")).as_py()
    }


def validate_directory_subjects(job: Job, subjects: pa.Table) -> None:
    """Raise FaceworthError if the names of nested directories leave it open which level is the subject."""
    for dataset, names in list_nested_subjects(job, subjects).items():
        known_names = set(names)
        leaf_counts = Counter(map(posixpath.basename, names))
        child = min((name for name in names if posixpath.dirname(name) in known_names), default=None)
        if child:
            raise create_level_error(dataset, names, f"both {posixpath.dirname(child)} and {child} contain images")
        repeated = sorted(name for name in names if leaf_counts[posixpath.basename(name)] > 1)
        if len(repeated) > _MAX_AMBIGUOUS_FRACTION * len(names):
            first, second, *_ = (name for name in repeated if name.endswith(posixpath.basename(repeated[0])))
            raise create_level_error(dataset, names, f"directories such as {first} and {second} have the same name")


def validate_duplicate_subjects(job: Job, subjects: pa.Table, pairs: Iterable[tuple[int, int]]) -> None:
    """Raise FaceworthError if the subdirectories of many directories turn out to show one person each."""
    for dataset, names in list_nested_subjects(job, subjects).items():
        siblings = []
        for pair in sorted(pairs):
            first, second = (subjects.slice(index, 1).to_pylist()[0] for index in pair)
            parents = {(row["dataset"], posixpath.dirname(row["subject"] or "")) for row in (first, second)}
            if len(parents) == 1 and first["dataset"] == dataset:
                siblings.append((first["subject"], second["subject"]))
        affected_parents = {posixpath.dirname(first) for first, _ in siblings}
        if len(affected_parents) > 2 and 2 * len(siblings) > _MAX_AMBIGUOUS_FRACTION * len(names):
            raise create_level_error(
                dataset, names, "directories such as {} and {} show one person".format(*siblings[0])
            )


def validate_spellings(subjects: pa.Table) -> None:
    """Raise FaceworthError if a subject has no reference, but one with another spelling of its name has."""
    has_reference = pc.or_(subjects["is_reference"], subjects["is_candidate"])
    if pc.all(has_reference).as_py():
        return
    rows = subjects.append_column("has_reference", has_reference).drop_null().sort_by("subject").to_pylist()
    spellings = {(row["dataset"], _fold_name(row["subject"])): row["subject"] for row in rows if row["has_reference"]}
    for row in rows:
        other = spellings.get((row["dataset"], _fold_name(row["subject"])))
        if other and not row["has_reference"]:
            raise FaceworthError(
                f"{row['dataset']} has the subjects {other!r} and {row['subject']!r}, and only the first has a "
                "reference. If they are one person, spell them alike; if not, give the second a reference"
            )


def create_level_error(dataset: str, names: list[str], cause: str) -> FaceworthError:
    """Offer a --subject for each level of directories, with the subjects that it would give."""
    depth = min(name.count("/") for name in names) + 1
    patterns = [f"^{'[^/]+/' * level}([^/]+)/" for level in range(depth)]
    choices = [(sorted({re.findall(pattern, f"{name}/")[0] for name in names}), pattern) for pattern in patterns]
    choices = sorted((choice for choice in choices if len(choice[0]) < len(names)), key=lambda choice: -len(choice[0]))
    choices.append((sorted(names), "^(.+)/"))
    options = (f"--subject '{pattern}' for {len(s):,} subjects such as {s[0]}" for s, pattern in choices if len(s) > 1)
    return FaceworthError(f"the subjects of {dataset} are ambiguous: {cause}. Pass {', or '.join(options)}")


def _fold_name(name: str) -> str:
    """Ignore letter case, separators, leading zeros and a decimal point."""
    return re.sub(r"^0*(\d+?)(?:\.0+)?$", r"\1", re.sub(r"[\s_]+", " ", name.casefold()).strip())
