"""Evaluating quality measures by how well they predict recognition errors."""

import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, reduce

import numpy as np
import pyarrow as pa

from faceworth.evaluation import edc, sampling
from faceworth.evaluation.bootstrap import SubjectBootstrap
from faceworth.evaluation.curves import PairAnalysis
from faceworth.evaluation.pairs import (
    MAX_NON_MATED_IMAGES,
    score_listed_pairs,
    score_mated_pairs,
    score_non_mated_pairs,
)
from faceworth.evaluation.persons import identify_persons
from faceworth.evaluation.protocol_selection import select_protocol_pairs
from faceworth.evaluation.protocols import PairProtocol, load_protocol
from faceworth.evaluation.quality_columns import list_quality_columns
from faceworth.evaluation.results import PROBE_PROBE, PROBE_REFERENCE, PROTOCOL, Evaluation
from faceworth.evaluation.sampling import SubjectScan
from faceworth.evaluation.selection import RowSelection, describe_exclusions, find_training_subjects, format_count
from faceworth.evaluation.sources import ExternalScores, ModelScores, QualitySource
from faceworth.evaluation.training_digest import TrainingDigest
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.options import PathLike
from faceworth.storage.run_reader import RunReader, hash_subjects

_CROP_COLUMNS = ("sample_id", "uri", "box", "landmarks")


@dataclass(frozen=True)
class Evaluator:
    """Evaluates a run's quality columns, the `external` scores and the `models`, all on the same pairs."""

    reader: RunReader
    external: Mapping[str, ExternalScores] = field(default_factory=dict)
    models: Mapping[str, ModelScores] = field(default_factory=dict)
    split: str | None = None
    seed: int = 0
    keep_flagged: bool = False
    keep_trained: bool = False

    def evaluate(self, pairs: PathLike | None = None, scan: SubjectScan | None = None) -> Evaluation:
        """Evaluate on the list `pairs`, or else on the pairs of the run's .bin inputs and of its subjects.

        Args:
            pairs: The path of a protocol.
            scan: The sum of `scan_labels` over all files of labels, if the caller has computed it.

        Raises:
            FaceworthError: If the protocol is invalid, or the run has no pairs.
        """
        run = self.reader.run
        protocol = load_protocol(self.reader, pairs)
        if protocol is None and not run.has_labels:
            raise FaceworthError(
                f"{self.reader.output_directory} is the output of `faceworth score`, which knows no mated pairs; "
                "pass --pairs"
            )
        notes = [f"{name}: {note}" for name, source in self._sources.items() for note in source.notes]
        evaluation = Evaluation([], list(run.comparators), notes)
        if protocol is not None:
            self._evaluate_protocol(evaluation, protocol)
        if run.has_labels and not pairs:
            self._evaluate_subjects(evaluation, scan or self._scan_tables(self._read_scanned_tables()))
        evaluation.notes += describe_exclusions(evaluation.exclusions)
        return evaluation

    def scan_labels(self, labels: pa.Table) -> SubjectScan:
        """Select and sample the rows of one file of labels with `_row`."""
        return sampling.scan_labels(labels, self.reader.run, self._selection, self._columns, self.seed)

    @property
    def _sources(self) -> dict[str, QualitySource]:
        return {**self.external, **self.models}

    @property
    def _training_digests(self) -> list[TrainingDigest]:
        return [source.training_digest for source in self._sources.values() if source.training_digest]

    @cached_property
    def _selection(self) -> RowSelection:
        digests = [] if self.keep_trained else self._training_digests
        training_subjects = find_training_subjects(self.reader, digests, self.seed)
        return RowSelection(self.split, self.keep_flagged, training_subjects, list(self.external.values()))

    @property
    def _columns(self) -> list[str]:
        """The columns that the qualities are computed from."""
        columns = ["dataset", *list_quality_columns(self.reader.run)]
        if self.models:
            columns += _CROP_COLUMNS
        if self.models and self.reader.run.format_version > 1:
            columns.append("image_digest")
        return columns

    def _read_scanned_tables(self) -> Iterable[pa.Table]:
        return self.reader.iter_tables([*sampling.list_scanned_columns(self.reader.run), *self._columns])

    def _scan_tables(self, tables: Iterable[pa.Table]) -> SubjectScan:
        return reduce(operator.add, map(self.scan_labels, tables))

    def _evaluate_subjects(self, evaluation: Evaluation, scan: SubjectScan) -> None:
        evaluation.exclusions += scan.exclusions
        reference_rows = self._select_references(evaluation, scan)
        images = pa.concat_tables([scan.probes.rows, reference_rows])
        probes, references = np.split(np.arange(len(images)), [len(scan.probes.rows)])
        subjects = images["_subject"].to_numpy()
        persons = identify_persons(subjects, scan.alias_links)
        evaluation.notes += self._describe_sample(scan, len(references))
        evaluation.notes += _describe_aliases(subjects, persons)

        qualities = self._compute_qualities(images)
        for name, values in list(qualities.items()):
            missing_count = np.isnan(values[probes]).sum()
            if missing_count > 0:
                del qualities[name]
            if 0 < missing_count < len(probes):
                evaluation.notes.append(f"{name} is not ranked: it is null for {format_count(missing_count, 'probe')}.")
        if not evaluation.scores:
            evaluation.images = scan.probes.rows.select(["_row", "dataset"])
            evaluation.image_qualities = {name: values[probes] for name, values in qualities.items()}

        ranks = {name: edc.rank_qualities(values) for name, values in qualities.items()}
        rows = images["_row"].to_numpy()
        embeddings = {name: self.reader.read_embeddings(name, rows) for name in evaluation.comparators}
        for pair_kind, right in ((PROBE_PROBE, probes), (PROBE_REFERENCE, references)):
            for comparator in evaluation.comparators:
                mated = score_mated_pairs(embeddings[comparator], subjects, probes, right)
                analysis = PairAnalysis(
                    evaluation,
                    pair_kind,
                    comparator,
                    mated=mated,
                    non_mated=score_non_mated_pairs(embeddings[comparator], persons, probes, right, self.seed),
                    bootstrap=SubjectBootstrap(persons[mated.left_indices], self.seed),
                )
                analysis.add_results(ranks, probes if pair_kind == PROBE_PROBE else None)

    def _select_references(self, evaluation: Evaluation, scan: SubjectScan) -> pa.Table:
        """Return the references that the sampled probes are compared with, and count those of flagged subjects."""
        references = scan.references.rows
        subjects = np.unique(scan.probes.rows["_subject"].to_numpy())
        if self.external and len(references) == scan.references.max_rows:
            # The scored subjects may be a small part of a large run, whose sampled references are then of others.
            tables = self._read_scanned_tables()
            tables = (table.filter(np.isin(hash_subjects(table, self.seed), subjects)) for table in tables)
            references = self._scan_tables(tables).references.rows
        if self.split or self.external or len(scan.probes.rows) < scan.probes.candidate_count:
            references = references.filter(np.isin(references["_subject"].to_numpy(), subjects))
        if self.keep_flagged:
            return references
        flagged_subjects = np.array(list(scan.subjects_with_wrong_reference), np.uint64)
        is_flagged = np.isin(references["_subject"].to_numpy(), flagged_subjects)
        if is_flagged.any():
            evaluation.exclusions["reference", "wrong_reference"] += int(is_flagged.sum())
        return references.filter(~is_flagged)

    def _describe_sample(self, scan: SubjectScan, reference_count: int) -> list[str]:
        probes = scan.probes.rows
        notes = []
        if len(probes) < scan.probes.candidate_count:
            notes.append(
                f"Evaluated on a sample (seed {self.seed}) of {len(probes['_subject'].unique()):,} subjects "
                f"with {len(probes):,} of {scan.probes.candidate_count:,} probes."
            )
        if max(len(probes), reference_count) > MAX_NON_MATED_IMAGES:
            notes.append(
                f"Non-mated pairs come from a seeded sample of {MAX_NON_MATED_IMAGES:,} images on either side."
            )
        return notes

    def _evaluate_protocol(self, evaluation: Evaluation, protocol: PairProtocol) -> None:
        selected = select_protocol_pairs(
            self.reader,
            protocol,
            columns=self._columns,
            split=self.split,
            external=list(self.external.values()),
            training_digests=self._training_digests,
            seed=self.seed,
        )
        evaluation.notes += selected.notes
        evaluation.exclusions += selected.exclusions
        evaluation.reference_pair_count = selected.reference_pair_count
        evaluation.images = selected.images.select(["_row", "dataset"])
        for name, values in self._compute_qualities(selected.images).items():
            if len(values) == 0 or not np.isnan(values).all():
                evaluation.image_qualities[name] = values

        ranks = {name: edc.rank_qualities(values) for name, values in evaluation.image_qualities.items()}
        bootstrap = SubjectBootstrap(selected.subjects[selected.mated_pairs[:, 0]], self.seed)
        for comparator in evaluation.comparators:
            embeddings = self.reader.read_embeddings(comparator, selected.images["_row"].to_numpy())
            analysis = PairAnalysis(
                evaluation,
                PROTOCOL,
                comparator,
                mated=score_listed_pairs(embeddings, selected.mated_pairs),
                non_mated=score_listed_pairs(embeddings, selected.non_mated_pairs),
                bootstrap=bootstrap,
            )
            analysis.add_results(ranks, np.arange(len(embeddings)))

    def _compute_qualities(self, images: pa.Table) -> dict[str, np.ndarray]:
        qualities = {name: images[name].to_numpy() for name in list_quality_columns(self.reader.run)}
        return qualities | {name: source.compute_qualities(images) for name, source in self._sources.items()}


def _describe_aliases(subjects: np.ndarray, persons: np.ndarray) -> list[str]:
    first_indices = np.unique(subjects, return_index=True)[1]
    subject_counts = np.unique(persons[first_indices], return_counts=True)[1]
    subject_counts = subject_counts[subject_counts > 1]
    if len(subject_counts) == 0:
        return []
    person_count = format_count(len(subject_counts), "person")
    return [
        f"{subject_counts.sum():,} subjects flagged duplicate_subject show {person_count}; the pairs between one "
        "person's subjects are left out, and count as neither mated nor non-mated."
    ]
