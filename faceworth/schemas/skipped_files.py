"""Counting the files of an input that become no sample."""

from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum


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

    def add(self, reason: SkipReason, name: str, count: int = 1) -> None:
        """Count `count` files, of which `name` is one."""
        self.counts[reason] += count
        self.examples[reason] = min(name, self.examples.get(reason, name))

    def __add__(self, other: "SkippedFiles") -> "SkippedFiles":
        total = SkippedFiles(self.counts.copy(), self.examples.copy())
        for reason, count in other.counts.items():
            total.add(reason, other.examples[reason], count)
        return total

    def format_notes(self) -> list[str]:
        """Return one line for each reason."""
        reasons = [reason for reason in SkipReason if reason in self.counts]
        return [f"skipped {self.counts[reason]:,} {reason}, such as {self.examples[reason]!r}" for reason in reasons]
