"""The sampled probes and references of a run's subjects, and all pairs between them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from faceworth.evaluation import pairs
from faceworth.evaluation.image_selection import ImageSelection
from faceworth.evaluation.pairs import PairSet, score_mated_pairs, score_non_mated_pairs
from faceworth.evaluation.persons import identify_persons
from faceworth.evaluation.results import PROBE_PROBE, PROBE_REFERENCE, ExclusionCounts
from faceworth.evaluation.sampling import SubjectScan
from faceworth.evaluation.selection import format_count
from faceworth.storage.run_reader import RunReader


@dataclass(frozen=True)
class SubjectSelection(ImageSelection):
    """Probes followed by references, each sorted by `_subject`.

    Attributes:
        probe_count: How many of `images` are probes.
        persons: For each image, a hash that all subjects of its person share.
    """

    probe_count: int
    persons: np.ndarray

    @classmethod
    def create(
        cls, scan: SubjectScan, references: pa.Table, exclusions: ExclusionCounts, seed: int
    ) -> "SubjectSelection":
        """Return the selection of the probes of `scan` and of `references`."""
        images = pa.concat_tables([scan.probes.rows, references])
        subjects = images["_subject"].to_numpy()
        persons = identify_persons(subjects, scan.alias_links)
        notes = _describe_sample(scan, len(references), seed)
        notes += _describe_aliases(subjects, persons)
        probe_count = len(scan.probes.rows)
        return cls(images, exclusions, notes, reference_pair_count=0, probe_count=probe_count, persons=persons)

    @property
    def gated_indices(self) -> np.ndarray:
        """The indices of the probes. References are enrolled already, so no gate applies to them."""
        return np.arange(self.probe_count)

    def select_qualities(self, qualities: Mapping[str, np.ndarray]) -> tuple[dict[str, np.ndarray], list[str]]:
        """Return the `qualities` that every probe has, and a note on each that only some have."""
        complete_qualities = {}
        notes = []
        for name, values in qualities.items():
            missing_count = np.count_nonzero(np.isnan(values[: self.probe_count]))
            if missing_count == 0:
                complete_qualities[name] = values
            elif missing_count < self.probe_count:
                notes.append(f"{name} is not ranked: it is null for {format_count(int(missing_count), 'probe')}.")
        return complete_qualities, notes

    def score_pairs(self, reader: RunReader, seed: int) -> Iterator[PairSet]:
        """Yield each comparator's probe-probe pairs, and then its probe-reference pairs."""
        row_indices = self.images["_row"].to_numpy()
        subjects = self.images["_subject"].to_numpy()
        probes = self.gated_indices
        references = np.arange(self.probe_count, len(self.images))
        embeddings_by_comparator = {name: reader.read_embeddings(name, row_indices) for name in reader.run.comparators}
        for pair_kind, right_indices in ((PROBE_PROBE, probes), (PROBE_REFERENCE, references)):
            for comparator, embeddings in embeddings_by_comparator.items():
                mated = score_mated_pairs(embeddings, subjects, probes, right_indices)
                non_mated = score_non_mated_pairs(embeddings, self.persons, probes, right_indices, seed)
                yield PairSet(pair_kind, comparator, mated, non_mated, self.persons[mated.left_indices])


def _describe_sample(scan: SubjectScan, reference_count: int, seed: int) -> list[str]:
    """Return a note on each sample that is smaller than its population."""
    probes = scan.probes.rows
    notes = []
    if len(probes) < scan.probes.candidate_count:
        subject_count = len(probes["_subject"].unique())
        notes.append(
            f"Evaluated on a sample (seed {seed}) of {subject_count:,} subjects "
            f"with {len(probes):,} of {scan.probes.candidate_count:,} probes."
        )
    if max(len(probes), reference_count) > pairs.MAX_NON_MATED_IMAGES:
        notes.append(
            f"Non-mated pairs come from a seeded sample of {pairs.MAX_NON_MATED_IMAGES:,} images on either side."
        )
    return notes


def _describe_aliases(subjects: np.ndarray, persons: np.ndarray) -> list[str]:
    """Return a note on the persons who have several subjects, if there are any."""
    _, first_indices = np.unique(subjects, return_index=True)
    _, subject_counts = np.unique(persons[first_indices], return_counts=True)
    alias_counts = subject_counts[subject_counts > 1]
    if len(alias_counts) == 0:
        return []
    person_count = format_count(len(alias_counts), "person")
    return [
        f"{alias_counts.sum():,} subjects flagged duplicate_subject show {person_count}; the pairs between one "
        "person's subjects are left out, and count as neither mated nor non-mated."
    ]
