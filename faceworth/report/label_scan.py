"""What the report needs of the labels: counts, and samples whose size does not depend on the run's.

Each label file is scanned alone. The merged result depends neither on the order of the files nor on their grouping.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.evaluation.selection import EXCLUDING_FLAGS
from faceworth.schemas.columns import FLAGS, cast_to_schema, create_labels_schema
from faceworth.schemas.run import Run
from faceworth.storage.labels import find_excluded_rows, find_variants, has_flag, has_value

MAX_LISTED_ROWS = 25  # Of each flag, and of the failed images. The labels have all.
_SAMPLED_PROBE_COUNT = 100_000  # On average. A slice with 1% of them still has its mean label within a point.
_FLAGGED_COLUMNS = ("dataset", "sample_id", "subject", "flags", "resembles_subject", "subject_similarity", "label")
_FAILED_COLUMNS = ("sample_id", "status", "error", "_row")


@dataclass(frozen=True)
class PortraitCounts:
    """How the selected references meet the portrait limits."""

    reference_count: int
    missing_count: int  # References that miss any limit
    counts_by_limit: Counter[str]

    def __add__(self, other: "PortraitCounts") -> "PortraitCounts":
        return PortraitCounts(
            self.reference_count + other.reference_count,
            self.missing_count + other.missing_count,
            self.counts_by_limit + other.counts_by_limit,
        )


@dataclass(frozen=True)
class LabelScan:
    """The scan of one or more label files. `+` merges two.

    Attributes:
        probe_tables: A seeded sample of the labelled probes that are not left out, in no particular order.
        probe_count: The number of probes from which it was drawn.
        excluded_count: The number of labelled probes that were left out for their flags.
        flagged_rows: For each flag, the photos that are least similar to their subjects.
        failed_rows: The first images that are unreadable or have no face.
        portraits: The counts of the selected references.
    """

    probe_tables: tuple[pa.Table, ...]
    probe_count: int
    excluded_count: int
    flagged_rows: pa.Table
    failed_rows: pa.Table
    portraits: PortraitCounts

    def __add__(self, other: "LabelScan") -> "LabelScan":
        return LabelScan(
            self.probe_tables + other.probe_tables,
            self.probe_count + other.probe_count,
            self.excluded_count + other.excluded_count,
            _limit_flagged_rows(pa.concat_tables([self.flagged_rows, other.flagged_rows])),
            _limit_failed_rows(pa.concat_tables([self.failed_rows, other.failed_rows])),
            self.portraits + other.portraits,
        )

    def collect_probes(self) -> pa.Table:
        """Return the sampled probes in the run's order."""
        return pa.concat_tables(self.probe_tables).sort_by("_row")


def scan_labels(labels: pa.Table, run: Run, keep_flagged: bool = False) -> LabelScan:
    """Return the scan of one label file of `run`, which has the column `_row`."""
    is_labelled = np.asarray(labels["label"].is_valid())
    is_kept = is_labelled
    if not keep_flagged:
        is_kept = is_labelled & ~has_flag(labels, *EXCLUDING_FLAGS)
    is_failed = np.asarray(labels["error"].is_valid()) & ~find_excluded_rows(labels)
    return LabelScan(
        probe_tables=(labels.filter(is_kept & _draw_sample(labels, run)),),
        probe_count=int(is_kept.sum()),
        excluded_count=int(np.sum(is_labelled & ~is_kept)),
        flagged_rows=_limit_flagged_rows(_select_flagged_rows(labels)),
        failed_rows=_limit_failed_rows(labels.select(_FAILED_COLUMNS).filter(is_failed)),
        portraits=_count_portraits(labels),
    )


def _draw_sample(labels: pa.Table, run: Run) -> np.ndarray:
    """Return a random mask, which selects _SAMPLED_PROBE_COUNT probes of the whole run on average."""
    first_row_indices = labels["_row"][:1].to_pylist()  # It identifies the file, unless that is empty.
    random = np.random.default_rng([run.options["seed"], *first_row_indices])
    return random.random(len(labels)) * run.labelled_count < _SAMPLED_PROBE_COUNT


def _select_flagged_rows(labels: pa.Table) -> pa.Table:
    """Return the flagged photos. Formats 1 and 2 have no `subject_similarity`, so it is null for them."""
    labels_schema = create_labels_schema(())
    fields = [labels_schema.field(name) for name in _FLAGGED_COLUMNS]
    fields.append(labels.field("_row"))
    is_flagged_photo = has_flag(labels, *FLAGS) & ~find_variants(labels)
    return cast_to_schema(labels.filter(is_flagged_photo), pa.schema(fields))


def _limit_flagged_rows(rows: pa.Table) -> pa.Table:
    rows = rows.sort_by([("subject_similarity", "ascending"), ("_row", "ascending")])
    is_listed = np.zeros(len(rows), bool)
    for flag in FLAGS:
        flagged_indices = np.flatnonzero(has_flag(rows, flag))
        is_listed[flagged_indices[:MAX_LISTED_ROWS]] = True
    return rows.filter(is_listed)


def _limit_failed_rows(rows: pa.Table) -> pa.Table:
    return rows.take(pc.sort_indices(rows["_row"])[:MAX_LISTED_ROWS])


def _count_portraits(labels: pa.Table) -> PortraitCounts:
    is_selected = has_value(labels, "reference_origin", "selected")
    misses = labels["portrait_misses"].filter(is_selected).drop_null()
    missing_count = np.count_nonzero(pc.list_value_length(misses))
    counts_by_limit = Counter(pc.list_flatten(misses).to_pylist())
    return PortraitCounts(len(misses), int(missing_count), counts_by_limit)
