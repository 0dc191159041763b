"""Selecting a subject's references: its best portraits among the images that match its other images."""

import heapq
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from faceworth.scoring.identity import MIN_SUBJECT_SIMILARITY

_MIN_RELATIVE_SIMILARITY = 0.7  # Of the subject's maximum. It excludes a second person with a minority of the images.
_MIN_IMAGES_PER_REFERENCE = 3


class ReferenceCandidate(NamedTuple):
    """An image that may be selected. Candidates sort by penalty, and ties by their position in the input."""

    penalty: float
    partition_name: str
    row_index: int
    subject_similarity: float  # Infinite if unknown, so that it passes every threshold
    is_portrait: bool = True  # Roughly frontal, unoccluded and neutral


@dataclass(frozen=True)
class CandidateSet:
    """The candidates of one subject that can still be selected. `+` merges two sets, in any order.

    The similarity threshold depends on all of the subject's images. So a candidate is kept unless `max_references`
    others have both a lower penalty and at least its similarity.
    """

    candidates: tuple[ReferenceCandidate, ...] = ()
    max_similarity: float = -math.inf  # Over all images, also those that are not candidates
    usable_count: int = 0
    max_references: int = 0

    @classmethod
    def from_candidates(
        cls, candidates: Iterable[ReferenceCandidate], max_similarity: float, usable_count: int, max_references: int
    ) -> "CandidateSet":
        kept, highest_similarities = [], [-math.inf] * max_references
        for candidate in sorted(candidates):
            if candidate.subject_similarity > heapq.heappushpop(highest_similarities, candidate.subject_similarity):
                kept.append(candidate)
        return cls(tuple(kept), max_similarity, usable_count, max_references)

    def __add__(self, other: "CandidateSet") -> "CandidateSet":
        return self.from_candidates(
            self.candidates + other.candidates,
            max(self.max_similarity, other.max_similarity),
            self.usable_count + other.usable_count,
            max(self.max_references, other.max_references),
        )

    def select_references(self) -> list[ReferenceCandidate]:
        """Return the best candidates that reach the threshold, or else the best of all.

        If the first is a portrait, the others must be too.
        """
        threshold = max(
            _MIN_RELATIVE_SIMILARITY * self.max_similarity, min(MIN_SUBJECT_SIMILARITY, self.max_similarity)
        )
        count = max(min(self.max_references, self.usable_count // _MIN_IMAGES_PER_REFERENCE), 1)
        best = [candidate for candidate in self.candidates if candidate.subject_similarity >= threshold][:count]
        return [candidate for candidate in best if candidate.is_portrait >= best[0].is_portrait] or list(
            self.candidates[:1]
        )


def collect_candidates(
    partition_name: str,
    max_references: int,
    *,
    subject_indices: np.ndarray,
    penalties: np.ndarray,
    similarities: np.ndarray,
    is_portrait: np.ndarray,
    is_usable: np.ndarray,
    is_eligible: np.ndarray,
) -> Iterator[tuple[int, CandidateSet]]:
    """Yield each subject of one partition with its candidates. The arrays have one entry for each row."""
    order = np.argsort(subject_indices, kind="stable")
    subjects, starts = np.unique(subject_indices[order], return_index=True)
    max_similarities = np.maximum.reduceat(np.nan_to_num(similarities, nan=-np.inf)[order], starts).tolist()
    usable_counts = np.add.reduceat(is_usable[order], starts, dtype=int).tolist()
    columns = (
        order,
        penalties[order],
        np.nan_to_num(similarities, nan=np.inf)[order],
        is_portrait[order],
        is_eligible[order],
    )
    rows = list(zip(*(column.tolist() for column in columns), strict=True))
    for index, (start, stop) in enumerate(pairwise([*starts.tolist(), len(rows)])):
        candidates = (
            ReferenceCandidate(penalty, partition_name, row_index, similarity, portrait)
            for row_index, penalty, similarity, portrait, eligible in rows[start:stop]
            if eligible
        )
        yield (
            int(subjects[index]),
            CandidateSet.from_candidates(candidates, max_similarities[index], usable_counts[index], max_references),
        )
