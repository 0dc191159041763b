"""Counting the files of an input that become no sample."""

import re
from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum

_match_table_name = re.compile(r"(?i)\.(?:csv|tsv|jsonl|parquet|lst|txt)$").search
_MAX_TABLE_NAMES = 16  # More than a data set has splits, and few enough to open each


class SkipReason(StrEnum):
    """Each value completes "skipped 3 ..."."""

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
        name = name.encode(errors="backslashreplace").decode()
        self.counts[reason] += 1
        self.examples[reason] = min(name, self.examples.get(reason, name))
        if reason == SkipReason.NOT_AN_IMAGE and _match_table_name(name):
            self.table_names = _select_table_names([*self.table_names, name])

    def __add__(self, other: "SkippedFiles") -> "SkippedFiles":
        examples = {reason: min(name, self.examples.get(reason, name)) for reason, name in other.examples.items()}
        table_names = _select_table_names(self.table_names + other.table_names)
        return SkippedFiles(self.counts + other.counts, self.examples | examples, table_names)

    def format_notes(self) -> list[str]:
        """Return one line for each reason."""
        reasons = [reason for reason in SkipReason if reason in self.counts]
        return [f"skipped {self.counts[reason]:,} {reason}, such as {self.examples[reason]!r}" for reason in reasons]


def _select_table_names(names: list[str]) -> list[str]:
    """Prefer shallow files, and any other suffix to .txt, which is often a caption beside each image."""
    return sorted(names, key=lambda name: (name.endswith(".txt"), name.count("/"), name))[:_MAX_TABLE_NAMES]
