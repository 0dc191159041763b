"""Evaluating quality measures by how well they predict recognition errors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa

from faceworth.evaluation import edc
from faceworth.evaluation.curves import PairAnalysis
from faceworth.evaluation.image_selection import ImageSelection
from faceworth.evaluation.image_selector import ImageSelector
from faceworth.evaluation.pairs import PairSet
from faceworth.evaluation.quality_columns import list_quality_columns
from faceworth.evaluation.results import PROBE_REFERENCE, Evaluation
from faceworth.evaluation.sampling import SubjectScan
from faceworth.evaluation.selection import describe_exclusions
from faceworth.evaluation.sources import ExternalScores, ModelScores, QualitySource, list_crop_columns
from faceworth.evaluation.thresholds import compute_thresholds
from faceworth.schemas.options import PathLike
from faceworth.storage.run_reader import RunReader


@dataclass(frozen=True)
class Evaluator:
    """Evaluates a run's quality columns, the `external` scores and the `models`, all on the same pairs.

    `ImageSelector` describes the other attributes.
    """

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
        selections = self._selector.select_images(pairs, scan)
        return evaluate_selections(self.reader, selections, self._sources, self.seed)

    def scan_labels(self, labels: pa.Table) -> SubjectScan:
        """Select and sample the rows of one file of labels with `_row`."""
        return self._selector.scan_labels(labels)

    @property
    def _sources(self) -> dict[str, QualitySource]:
        return {**self.external, **self.models}

    @cached_property
    def _selector(self) -> ImageSelector:
        digests = [source.training_digest for source in self._sources.values() if source.training_digest]
        return ImageSelector(
            self.reader,
            split=self.split,
            seed=self.seed,
            keep_flagged=self.keep_flagged,
            keep_trained=self.keep_trained,
            training_digests=digests,
            external=list(self.external.values()),
            extra_columns=list_crop_columns(self.reader.run) if self.models else (),
        )


def evaluate_selections(
    reader: RunReader, selections: Sequence[ImageSelection], sources: Mapping[str, QualitySource], seed: int
) -> Evaluation:
    """Evaluate the run's quality columns and the `sources` on the pairs of each of `selections`."""
    evaluation = Evaluation([], list(reader.run.comparators), source_names=list(sources))
    for name, source in sources.items():
        evaluation.notes += [f"{name}: {note}" for note in source.notes]

    for selection in selections:
        all_qualities = _compute_qualities(reader, selection.images, sources)
        qualities, quality_notes = selection.select_qualities(all_qualities)
        evaluation.notes += selection.notes
        evaluation.notes += quality_notes
        evaluation.exclusions += selection.exclusions
        evaluation.reference_pair_count += selection.reference_pair_count
        gated_indices = selection.gated_indices
        if selection is selections[0]:
            evaluation.images = selection.images.select(["_row", "dataset"]).take(gated_indices)
            evaluation.image_qualities = {name: values[gated_indices] for name, values in qualities.items()}

        ranks = {name: edc.rank_qualities(values) for name, values in qualities.items()}
        for pair_set in selection.score_pairs(reader, seed):
            discarded_images = None if pair_set.kind == PROBE_REFERENCE else gated_indices
            PairAnalysis(evaluation, pair_set, seed).add_results(ranks, discarded_images)
            _add_thresholds(evaluation, pair_set, qualities, gated_indices)

    # The sort is stable, so the comparators stay in order.
    evaluation.thresholds.sort(key=lambda entry: (evaluation.qualities.index(entry.quality), entry.min_quality))
    evaluation.notes += describe_exclusions(evaluation.exclusions)
    return evaluation


def _compute_qualities(
    reader: RunReader, images: pa.Table, sources: Mapping[str, QualitySource]
) -> dict[str, np.ndarray]:
    """Return each quality's value for each of `images`, or NaN."""
    qualities = {name: images[name].to_numpy() for name in list_quality_columns(reader.run)}
    for name, source in sources.items():
        qualities[name] = source.compute_qualities(images)
    return qualities


def _add_thresholds(
    evaluation: Evaluation, pair_set: PairSet, qualities: Mapping[str, np.ndarray], gated_indices: np.ndarray
) -> None:
    """Add each quality's thresholds, unless an earlier kind of pairs had enough pairs to provide them."""
    if evaluation.thresholds and evaluation.thresholds[0].pairs != pair_set.kind:
        return
    for name, values in qualities.items():
        gated_values = np.full(len(values), np.nan)
        gated_values[gated_indices] = values[gated_indices]
        evaluation.thresholds += compute_thresholds(name, gated_values, pair_set)
