"""Evaluating quality measures by how well they predict recognition errors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from faceworth.evaluation import edc
from faceworth.evaluation.bootstrap import SubjectBootstrap
from faceworth.evaluation.edc import Curve
from faceworth.evaluation.external_scores import ExternalScores
from faceworth.evaluation.pairs import ScoredPairs, sample_images, score_pairs
from faceworth.evaluation.protocols import Protocol
from faceworth.schemas.columns import STORED_QUALITIES
from faceworth.schemas.job import QUALITY_PREFIX
from faceworth.schemas.options import FUSIONS
from faceworth.schemas.run import Run
from faceworth.scoring.identity import group_duplicates
from faceworth.storage.labels import has_value
from faceworth.storage.run_reader import RunReader, hash_subjects

type QualityFunction = Callable[[pa.Table], np.ndarray]  # Rows of labels -> their scores

_CROP_COLUMNS = ("sample_id", "uri", "box", "landmarks")


@dataclass(frozen=True)
class PartialAuc:
    """The pAUC of one quality measure; lower is better. The field names are the keys of `evaluate --json`.

    If there are too few pairs, `note` says so and the numbers are None.
    """

    quality: str
    comparator: str
    pairs: str
    operating_point: str
    pauc: float | None = None
    pauc_normalised: float | None = None
    pauc_normalised_low: float | None = None  # The 95% interval, from a bootstrap over subjects
    pauc_normalised_high: float | None = None
    pauc_random: float | None = None
    pauc_best: float | None = None
    starting_fnmr: float | None = None
    threshold: float | None = None
    note: str | None = None

    def format_value(self) -> str:
        if self.pauc_normalised_low is None:
            return "-" if self.note else f"{self.pauc_normalised:.3f}"
        return f"{self.pauc_normalised:.3f} [{self.pauc_normalised_low:.2f}, {self.pauc_normalised_high:.2f}]"


@dataclass
class Evaluation:
    """The result of `faceworth.evaluate`.

    Attributes:
        qualities: The names of the quality measures.
        comparators: The names of the comparators whose errors they predict.
        notes: Remarks on unmatched ids and on sampling.
        edc: One entry for each quality, comparator, kind of pair and operating point.
        curves: (kind of pair, comparator, metric) -> quality -> curve. A metric is `FNMR at <operating point>`,
            `FMR at <operating point>`, `d′` or `EER`.
        scores: (kind of pair, comparator) -> the mated and the non-mated scores.
    """

    qualities: list[str]
    comparators: list[str]
    notes: list[str] = field(default_factory=list)
    edc: list[PartialAuc] = field(default_factory=list)
    curves: dict[tuple[str, str, str], dict[str, Curve]] = field(default_factory=dict)
    scores: dict[tuple[str, str], tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)

    @property
    def pair_kinds(self) -> list[str]:
        """Those of `protocol`, `probe-probe` and `probe-reference` that were evaluated."""
        return list(dict.fromkeys(kind for kind, _ in self.scores))

    def get_pauc_table(self, pair_kind: str) -> dict[str, list[PartialAuc]]:
        """Return each quality's entries for one of `pair_kinds`, with the best quality first."""
        entries = [entry for entry in self.edc if entry.pairs == pair_kind]
        rows = {
            name: [entry for entry in entries if entry.quality == name]
            for name in dict.fromkeys(entry.quality for entry in entries)
        }
        return dict(sorted(rows.items(), key=lambda row: sum(entry.pauc_normalised or 0 for entry in row[1])))


def list_quality_columns(run: Run) -> list[str]:
    """Return the run's columns that are quality measures. Some may be null."""
    utilities = [*(f"utility_{name}" for name in run.comparators), *(f"utility_score_{name}" for name in FUSIONS)]
    stored_qualities = STORED_QUALITIES if run.format_version > 1 else STORED_QUALITIES[:1]
    return [
        *(utilities if run.has_labels else ()),
        *(f"{quality}_{name}" for quality in stored_qualities for name in run.comparators),
        *(f"serfiq_on_top_{name}" for name in run.on_top),
        *(QUALITY_PREFIX + name for name in run.models),
    ]


@dataclass(frozen=True)
class Evaluator:
    """Evaluates a run's quality columns, the `external` scores and the `models`, all on the same pairs."""

    reader: RunReader
    external: Mapping[str, ExternalScores] = field(default_factory=dict)
    models: Mapping[str, QualityFunction] = field(default_factory=dict)
    split: str | None = None
    seed: int = 0

    def evaluate_subjects(self, evaluation: Evaluation | None = None) -> Evaluation:
        """Evaluate on the pairs of probes, and of probes and references. The results are added to `evaluation`."""
        sample = sample_images(self.reader, self._list_columns(), self.external, self.split, self.seed)
        names = list(dict.fromkeys(["_row", "_subject", *self._list_columns()]))
        images = pa.concat_tables(table.select(names) for table in (sample.probes, sample.references))
        probes, references = np.split(np.arange(len(images)), [len(sample.probes)])
        ranks, subjects = (
            self._rank_images(images, lambda is_null: is_null[probes].any()),
            images["_subject"].to_numpy(),
        )
        evaluation = evaluation or Evaluation([], list(self.reader.run.comparators))
        evaluation.notes += sample.notes
        embeddings = {
            name: self.reader.read_embeddings(name, images["_row"].to_numpy()) for name in evaluation.comparators
        }
        for pair_kind, right_indices in (("probe-probe", probes), ("probe-reference", references)):
            for comparator in evaluation.comparators:
                mated, non_mated = score_pairs(embeddings[comparator], subjects, probes, right_indices, self.seed)
                bootstrap = SubjectBootstrap(subjects[mated.left_indices], self.seed)
                _add_curves(evaluation, pair_kind, comparator, mated, non_mated, ranks, bootstrap)
        return evaluation

    def evaluate_protocol(self, protocol: Protocol) -> Evaluation:
        """Evaluate on those of the protocol's pairs whose images have a face, are in the split and have every score."""
        listed_rows, columns = np.unique(protocol.rows), ["dataset", "subject", "error", *["split"] * bool(self.split)]
        tables = self.reader.iter_tables([*columns, *self._list_columns()])
        images = pa.concat_tables(table.filter(np.isin(table["_row"], listed_rows)) for table in tables)
        is_usable = np.asarray(images["error"].is_null()) & (
            has_value(images, "split", self.split) if self.split else True
        )
        for external in self.external.values():
            is_usable &= ~np.isnan(external.values[images["_row"]])
        images = images.filter(is_usable)
        is_kept = np.asarray(np.isin(protocol.rows, rows := images["_row"].to_numpy()).all(axis=1))
        pairs, is_mated = np.searchsorted(rows, protocol.rows[is_kept]), protocol.is_mated[is_kept]

        subjects = hash_subjects(images, self.seed)
        if images["subject"].null_count:  # Then the images that mated pairs connect are one subject.
            subjects = group_duplicates(len(images), pairs[is_mated].tolist())[1]
        note = f"{len(pairs):,} of the protocol's {len(is_kept):,} pairs are evaluated; {is_mated.sum():,} are mated."
        evaluation = Evaluation([], list(self.reader.run.comparators), [note])
        ranks, bootstrap = self._rank_images(images, np.all), SubjectBootstrap(subjects[pairs[is_mated, 0]], self.seed)
        for comparator in evaluation.comparators:
            embeddings = self.reader.read_embeddings(comparator, rows)
            scores = np.concatenate(
                [np.einsum("ij,ij->i", *embeddings[batch.T]) for batch in np.array_split(pairs, 1 + len(pairs) // 4096)]
            )
            mated, non_mated = (ScoredPairs(scores[mask], *pairs[mask].T) for mask in (is_mated, ~is_mated))
            _add_curves(evaluation, "protocol", comparator, mated, non_mated, ranks, bootstrap)
        return evaluation

    def _list_columns(self) -> list[str]:
        crop_columns = [*_CROP_COLUMNS, *["image_digest"] * (self.reader.run.format_version > 1)]
        return [*list_quality_columns(self.reader.run), *(crop_columns if self.models else ())]

    def _rank_images(self, images: pa.Table, is_incomplete: Callable[[np.ndarray], object]) -> dict[str, np.ndarray]:
        """Return the ranks under each quality, unless `is_incomplete` holds for the mask of its nulls."""
        qualities = {name: images[name].to_numpy() for name in list_quality_columns(self.reader.run)}
        qualities |= {name: scores.values[images["_row"]] for name, scores in self.external.items()}
        qualities |= {name: predict(images) for name, predict in self.models.items()}
        return {
            name: edc.rank_qualities(values)
            for name, values in qualities.items()
            if not (len(values) and is_incomplete(np.isnan(values)))
        }


def _add_curves(
    evaluation: Evaluation,
    pair_kind: str,
    comparator: str,
    mated_pairs: ScoredPairs,
    non_mated_pairs: ScoredPairs,
    ranks_by_quality: dict[str, np.ndarray],
    bootstrap: SubjectBootstrap,
) -> None:
    evaluation.qualities += [name for name in ranks_by_quality if name not in evaluation.qualities]
    evaluation.scores[pair_kind, comparator] = mated_pairs.scores, non_mated_pairs.scores

    def get_curves(metric: str) -> dict[str, Curve]:
        return evaluation.curves.setdefault((pair_kind, comparator, metric), {})

    thresholds, notes = {}, {}
    for point in edc.OPERATING_POINTS:
        try:
            thresholds[point] = edc.compute_threshold(point, mated=mated_pairs.scores, non_mated=non_mated_pairs.scores)
        except edc.InsufficientPairsError as error:
            notes[point] = str(error)

    for quality, ranks in ranks_by_quality.items():
        mated, non_mated = (
            edc.Comparisons(pairs.scores, np.minimum(ranks[pairs.left_indices], ranks[pairs.right_indices]))
            for pairs in (mated_pairs, non_mated_pairs)
        )
        for point in edc.OPERATING_POINTS:
            if point in notes:
                evaluation.edc.append(PartialAuc(quality, comparator, pair_kind, point, note=notes[point]))
                continue
            is_false_non_match = mated.scores < thresholds[point]
            curve = edc.compute_error_curve(mated.ranks, is_false_non_match)
            oracle, starting_fnmr = edc.compute_oracle_curve(is_false_non_match), float(is_false_non_match.mean())
            random_area = starting_fnmr * edc.DISCARD_LIMIT
            normalised = curve.compute_area() / random_area if starting_fnmr else None
            interval = (
                None if normalised is None else bootstrap.compute_interval(mated.ranks, is_false_non_match, normalised)
            )
            evaluation.edc.append(
                PartialAuc(
                    *(quality, comparator, pair_kind, point),
                    pauc=curve.compute_area(),
                    pauc_normalised=normalised,
                    pauc_normalised_low=interval and interval[0],
                    pauc_normalised_high=interval and interval[1],
                    pauc_random=random_area,
                    pauc_best=oracle.compute_area(),
                    starting_fnmr=starting_fnmr,
                    threshold=thresholds[point],
                    note=None if starting_fnmr else "no false non-match to discard",
                )
            )
            get_curves(f"FNMR at {point}").update(
                {quality: curve.downsample_for_plot()},
                _random=Curve(np.zeros(1), np.array([starting_fnmr])),
                _best=oracle.downsample_for_plot(),
            )
            if len(non_mated.scores):
                fmr_curve = edc.compute_error_curve(non_mated.ranks, non_mated.scores >= thresholds[point])
                get_curves(f"FMR at {point}")[quality] = fmr_curve.downsample_for_plot()
        if "eer" in thresholds:
            get_curves("d′")[quality] = edc.compute_d_prime_curve(mated=mated, non_mated=non_mated)
            get_curves("EER")[quality] = edc.compute_eer_curve(mated=mated, non_mated=non_mated)
