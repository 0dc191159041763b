"""Which rows `evaluate`, `report` and `train` evaluate on, and why each other row is left out."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from faceworth.evaluation.persons import ALIAS_COLUMNS, Link, identify_persons, list_alias_links
from faceworth.evaluation.results import ExclusionCounts
from faceworth.evaluation.sources import ExternalScores
from faceworth.evaluation.training_digest import TrainingDigest
from faceworth.schemas.columns import UNTRAINABLE_FLAGS
from faceworth.storage.labels import find_excluded_rows, find_variants, has_flag, has_value
from faceworth.storage.run_reader import RunReader, hash_subjects, list_digest_columns

# The scores of such a row say more about an error in the data set than about its image's quality.
EXCLUDING_FLAGS = (*UNTRAINABLE_FLAGS, "weak_reference")

# The reasons to leave out a row or a listed pair, besides those flags. They are keys of `evaluate --json`.
VARIANT = "variant"
EXCLUDED = "excluded"
NO_LABEL = "no_label"
NOT_IN_RUN = "not_in_run"
NO_FACE = "no_face"
OTHER_SPLIT = "other_split"
TRAINING_SUBJECT = "training_subject"
NO_SCORE = "no_score"

_REASON_PHRASES = {
    VARIANT: "that are degraded variants",
    EXCLUDED: "that --corrections dropped",
    NO_LABEL: "without a label or a usable face",
    NOT_IN_RUN: "with an id that names no image of the run, or several",
    NO_FACE: "with an unreadable or faceless image",
    OTHER_SPLIT: "outside the split",
    **{flag: f"flagged {flag} (--keep-flagged includes them)" for flag in EXCLUDING_FLAGS},
    TRAINING_SUBJECT: "of subjects that a model was trained on (--keep-trained includes them)",
    NO_SCORE: "that lack a score from a --quality",
}


@dataclass(frozen=True)
class RowSelection:
    """The rules for the pairs of a run's subjects. Every quality is evaluated on the same rows.

    Attributes:
        split: The only split to evaluate, or None for all.
        keep_flagged: Whether to include the rows that have any of EXCLUDING_FLAGS.
        training_subjects: The hashes of the subjects to leave out.
        external: Other algorithms' scores. A probe needs a score from each.
    """

    split: str | None
    keep_flagged: bool
    training_subjects: np.ndarray
    external: Collection[ExternalScores]

    def find_exclusions(self, labels: pa.Table) -> dict[str, np.ndarray]:
        """Return a mask of the rows that each reason applies to. `labels` has `_row` and `_subject`."""
        is_reference = has_value(labels, "role", "reference")
        is_usable = np.where(is_reference, has_value(labels, "status", "ok"), labels["label"].is_valid())
        masks = {VARIANT: find_variants(labels), EXCLUDED: find_excluded_rows(labels), NO_LABEL: ~is_usable}
        if self.split:
            masks[OTHER_SPLIT] = ~has_value(labels, "split", self.split)
        if not self.keep_flagged:
            for flag in EXCLUDING_FLAGS:
                masks[flag] = has_flag(labels, flag)
        masks[TRAINING_SUBJECT] = np.isin(labels["_subject"].to_numpy(), self.training_subjects)
        masks[NO_SCORE] = find_unscored_rows(labels, self.external) & ~is_reference
        return masks


def find_unscored_rows(labels: pa.Table, external: Collection[ExternalScores]) -> np.ndarray:
    """Return a mask of the rows that any of `external` has no score for."""
    is_unscored = np.zeros(len(labels), bool)
    for scores in external:
        is_unscored |= np.isnan(scores.compute_qualities(labels))
    return is_unscored


def apply_exclusions(
    is_candidate: np.ndarray, masks: Mapping[str, np.ndarray], unit: str
) -> tuple[np.ndarray, ExclusionCounts]:
    """Return a mask of the candidates that remain, and count each other one under `unit` and its first reason."""
    counts: ExclusionCounts = Counter()
    is_remaining = is_candidate
    for reason, mask in masks.items():
        count = int(np.count_nonzero(is_remaining & mask))
        if count > 0:
            counts[unit, reason] = count
        is_remaining = is_remaining & ~mask
    return is_remaining, counts


def describe_exclusions(counts: ExclusionCounts) -> list[str]:
    """Return a note for each reason in the `counts` of `apply_exclusions`."""
    notes = []
    for reason, phrase in _REASON_PHRASES.items():
        units = [unit for unit in ("pair", "probe", "reference") if counts[unit, reason] > 0]
        if units:
            amounts = " and ".join(format_count(counts[unit, reason], unit) for unit in units)
            notes.append(f"Left out {amounts} {phrase}.")
    return notes


def format_count(count: int, noun: str) -> str:
    """Return `count` with the singular or the plural of `noun`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def find_training_subjects(reader: RunReader, digests: Sequence[TrainingDigest], seed: int) -> np.ndarray:
    """Return the hashes of the run's subjects that any of `digests` recognises, and of their aliases."""
    if not digests:
        return np.zeros(0, np.uint64)
    columns = [*ALIAS_COLUMNS, "status", *list_digest_columns(reader.run)]
    recognised_chunks = []
    links: set[Link] = set()
    for labels in reader.iter_tables(columns):
        links |= list_alias_links(labels, seed)
        # A training photo that is filed under another person does not make that person a training subject.
        may_be_misfiled = has_flag(labels, "wrong_subject") | find_excluded_rows(labels)
        rows = labels.filter(~may_be_misfiled)
        for digest in digests:
            training_rows = rows.filter(digest.find_rows(rows))
            recognised_chunks.append(np.unique(hash_subjects(training_rows, seed)))
    return _add_aliases(np.concatenate(recognised_chunks), links)


def _add_aliases(subjects: np.ndarray, links: Collection[Link]) -> np.ndarray:
    """Return `subjects`, and every subject that a chain of `links` connects with one of them."""
    candidates = np.union1d(subjects, np.array(list(links), np.uint64))
    persons = identify_persons(candidates, links)
    selected_persons = persons[np.isin(candidates, subjects)]
    return candidates[np.isin(persons, selected_persons)]
