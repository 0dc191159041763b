"""Counting the files of an input that become no sample."""

import re
from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum

_TABLE_SUFFIX = re.compile(r"(?i)\.(?:csv|tsv|jsonl|parquet|lst|txt)$")
_MAX_TABLE_NAMES = 16  # More than a data set has splits, and few enough to open each


class SkipReason(StrEnum):
    """Why a file becomes no sample. Each value completes the note "skipped 3 ..."."""

    OUTSIDE_LAYOUT = "images whose names do not fit the layout (--layout folders reads them)"
    EXCLUDED_BY_LAYOUT = "images that the layout excludes as copies or scans"
    NOT_AN_IMAGE = "files without an image's extension"
    NOT_A_SHARD = "files that are not among its shards"
    NOT_A_REGULAR_FILE = "links or special files"
    HIDDEN = "hidden files or directories"
    INDEX_RECORD = "records without an image"
    VARIANT = "rows that --augment added"


@dataclass
class SkippedFiles:
    """The number of skipped files, and the name that sorts first, for each reason. `+` merges two."""

    counts: Counter[SkipReason] = field(default_factory=Counter)
    examples: dict[SkipReason, str] = field(default_factory=dict)
    table_names: list[str] = field(default_factory=list)  # The skipped files that are most likely to be manifests

    def add(self, reason: SkipReason, name: str) -> None:
        """Count the file `name`."""
        name = name.encode(errors="backslashreplace").decode()  # A file name need not be valid UTF-8.
        self.counts[reason] += 1
        self._add_example(reason, name)
        if reason == SkipReason.NOT_AN_IMAGE and _TABLE_SUFFIX.search(name):
            self.table_names = _select_table_names([*self.table_names, name])

    def __add__(self, other: "SkippedFiles") -> "SkippedFiles":
        table_names = _select_table_names(self.table_names + other.table_names)
        merged = SkippedFiles(self.counts + other.counts, dict(self.examples), table_names)
        for reason, name in other.examples.items():
            merged._add_example(reason, name)
        return merged

    def format_notes(self) -> list[str]:
        """Return one line for each reason."""
        reasons = [reason for reason in SkipReason if reason in self.counts]
        return [f"skipped {self.counts[reason]:,} {reason}, such as {self.examples[reason]!r}" for reason in reasons]

    def _add_example(self, reason: SkipReason, name: str) -> None:
        if reason not in self.examples or name < self.examples[reason]:
            self.examples[reason] = name


def _select_table_names(names: list[str]) -> list[str]:
    """Return the _MAX_TABLE_NAMES files that are most likely to be manifests."""
    return sorted(names, key=_rank_table_name)[:_MAX_TABLE_NAMES]


def _rank_table_name(name: str) -> tuple[bool, int, str]:
    """Return a sort key that puts .txt files last, because they are often captions, and deep files after others."""
    is_text_file = name.endswith(".txt")
    depth = name.count("/")
    return is_text_file, depth, name
