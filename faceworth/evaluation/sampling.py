"""Sampling the images of an evaluation, in one pass over the labels whose parts can be merged in any order.

The sample depends only on the ids of the selected rows, so adding rows that are left out does not change it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import xxhash

from faceworth.evaluation.persons import ALIAS_COLUMNS, Link, list_alias_links
from faceworth.evaluation.results import ExclusionCounts
from faceworth.evaluation.selection import RowSelection, apply_exclusions
from faceworth.schemas.run import Run
from faceworth.storage.labels import find_excluded_rows, has_flag, has_value
from faceworth.storage.run_reader import hash_subjects, take_by_priority

_MAX_PROBES = 20_000  # Bounds the embeddings in memory, and the crops that a model runs on
_MAX_PROBES_PER_SUBJECT = 250  # A subject's pairs grow with the square of its probes.
_MAX_SAMPLED_PROBES_PER_SUBJECT = 40  # In a large run, so that the sample has more subjects
_MAX_REFERENCES = 60_000  # Three for each subject, even if each has one probe
_MAX_REFERENCES_PER_SUBJECT = 20  # So that a few subjects with many references do not fill the sample


@dataclass(frozen=True)
class RowSample:
    """The first rows in the order of two seeded hashes: `_subject`, and `_priority` within a subject.

    Attributes:
        rows: The sampled rows.
        candidate_count: The number of rows that they were sampled from.
        max_rows: The limit of `rows`.
        max_per_subject: The limit of one subject's `rows`.
    """

    rows: pa.Table
    candidate_count: int
    max_rows: int
    max_per_subject: int

    @classmethod
    def create(cls, rows: pa.Table, candidate_count: int, max_rows: int, max_per_subject: int) -> "RowSample":
        """Return the sample of `rows`, which represent `candidate_count` rows."""
        sampled_rows = take_by_priority(rows, max_rows=max_rows, max_per_subject=max_per_subject)
        return cls(sampled_rows, candidate_count, max_rows, max_per_subject)

    def __add__(self, other: "RowSample") -> "RowSample":
        rows = pa.concat_tables([self.rows, other.rows])
        return self.create(rows, self.candidate_count + other.candidate_count, self.max_rows, self.max_per_subject)


@dataclass(frozen=True)
class SubjectScan:
    """What an evaluation on a run's subjects needs of some files of labels. `+` is associative and commutative."""

    probes: RowSample
    references: RowSample
    exclusions: ExclusionCounts
    alias_links: frozenset[Link]
    subjects_with_wrong_reference: frozenset[int]

    def __add__(self, other: "SubjectScan") -> "SubjectScan":
        return SubjectScan(
            self.probes + other.probes,
            self.references + other.references,
            self.exclusions + other.exclusions,
            self.alias_links | other.alias_links,
            self.subjects_with_wrong_reference | other.subjects_with_wrong_reference,
        )


def list_scanned_columns(run: Run) -> list[str]:
    """Return the columns that `scan_labels` reads."""
    return [*ALIAS_COLUMNS, "sample_id", "role", "status", "label", "split", *run.variant_columns]


def scan_labels(labels: pa.Table, run: Run, selection: RowSelection, columns: Sequence[str], seed: int) -> SubjectScan:
    """Select and sample the rows of one file of labels with `_row`, and keep their `columns`."""
    labels = labels.append_column("_subject", pa.array(hash_subjects(labels, seed)))
    masks = selection.find_exclusions(labels)
    is_probe, probe_exclusions = apply_exclusions(has_value(labels, "role", "probe"), masks, "probe")
    is_reference, reference_exclusions = apply_exclusions(has_value(labels, "role", "reference"), masks, "reference")
    probes = _prioritize_rows(labels, is_probe, columns, seed)
    references = _prioritize_rows(labels, is_reference, columns, seed)

    is_large_run = run.labelled_count - run.variant_count > _MAX_PROBES
    max_probes_per_subject = _MAX_SAMPLED_PROBES_PER_SUBJECT if is_large_run else _MAX_PROBES_PER_SUBJECT
    has_wrong_reference = has_flag(labels, "wrong_reference") & ~find_excluded_rows(labels)
    return SubjectScan(
        probes=RowSample.create(probes, len(probes), _MAX_PROBES, max_probes_per_subject),
        references=RowSample.create(references, len(references), _MAX_REFERENCES, _MAX_REFERENCES_PER_SUBJECT),
        exclusions=probe_exclusions + reference_exclusions,
        alias_links=list_alias_links(labels, seed),
        subjects_with_wrong_reference=frozenset(labels["_subject"].filter(has_wrong_reference).to_pylist()),
    )


def _prioritize_rows(labels: pa.Table, mask: np.ndarray, columns: Sequence[str], seed: int) -> pa.Table:
    """Return `_row`, `_subject` and `columns` of the rows of `mask`, with a seeded hash of the id as `_priority`."""
    distinct_columns = list(dict.fromkeys(["_row", "_subject", *columns]))
    rows = labels.select(distinct_columns).filter(mask)
    sample_ids = labels["sample_id"].filter(mask).cast(pa.binary()).to_pylist()
    priorities = [xxhash.xxh3_64_intdigest(sample_id, seed) for sample_id in sample_ids]
    return rows.append_column("_priority", pa.array(priorities, pa.uint64()))
