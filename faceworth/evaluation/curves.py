"""Computing every quality's curves and areas on one comparator's scores of one kind of pairs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from faceworth.evaluation import edc
from faceworth.evaluation.bootstrap import SubjectBootstrap, compute_interval
from faceworth.evaluation.edc import Comparisons, Curve
from faceworth.evaluation.image_discard import compute_image_curves
from faceworth.evaluation.pairs import PairSet, ScoredPairs
from faceworth.evaluation.results import ORACLE_CURVE, RANDOM_CURVE, CurveKey, Evaluation, PartialAuc


@dataclass(frozen=True)
class _Estimate:
    """An area, and the deviation of the normalised pAUC from it in each resample."""

    entry: PartialAuc
    deviations: np.ndarray = field(default_factory=lambda: np.zeros(0))


class PairAnalysis:
    """Adds the results of one comparator on one kind of pairs to an evaluation."""

    def __init__(self, evaluation: Evaluation, pair_set: PairSet, seed: int) -> None:
        self._evaluation = evaluation
        self._pair_set = pair_set
        self._bootstrap = SubjectBootstrap(pair_set.mated_subjects, seed)
        self._thresholds: dict[str, float] = {}
        self._notes: dict[str, str] = {}  # Why each other operating point has no threshold
        for point in edc.OPERATING_POINTS:
            try:
                self._thresholds[point] = edc.compute_threshold(
                    point, mated=pair_set.mated.scores, non_mated=pair_set.non_mated.scores
                )
            except edc.InsufficientPairsError as error:
                self._notes[point] = str(error)

    def add_results(self, ranks_by_quality: Mapping[str, np.ndarray], discarded_images: np.ndarray | None) -> None:
        """Add each quality's curves and areas.

        Args:
            ranks_by_quality: The rank of each image under each quality.
            discarded_images: The indices of the images that the image curves discard from. None omits those curves.
        """
        evaluation = self._evaluation
        pair_set = self._pair_set
        evaluation.qualities += [name for name in ranks_by_quality if name not in evaluation.qualities]
        evaluation.scores[pair_set.kind, pair_set.comparator] = (pair_set.mated.scores, pair_set.non_mated.scores)
        estimates = []
        for quality, ranks in ranks_by_quality.items():
            mated = _rank_pairs(pair_set.mated, ranks)
            non_mated = _rank_pairs(pair_set.non_mated, ranks)
            for point in edc.OPERATING_POINTS:
                estimates.append(self._evaluate_point(quality, point, mated, non_mated))
            if edc.EER_POINT in self._thresholds:
                self._get_curves("d′")[quality] = edc.compute_d_prime_curve(mated=mated, non_mated=non_mated)
                self._get_curves("EER")[quality] = edc.compute_eer_curve(mated=mated, non_mated=non_mated)
            if discarded_images is not None:
                self._add_image_curves(quality, mated, non_mated, ranks[discarded_images])
        evaluation.edc += [_compare_with_best(estimate, estimates) for estimate in estimates]

    def _evaluate_point(self, quality: str, point: str, mated: Comparisons, non_mated: Comparisons) -> _Estimate:
        """Add the curves at one operating point, and return the area."""
        entry = PartialAuc(quality, self._pair_set.comparator, self._pair_set.kind, point)
        if point in self._notes:
            return _Estimate(replace(entry, note=self._notes[point]))
        threshold = self._thresholds[point]
        is_error = mated.scores < threshold
        starting_fnmr = float(is_error.mean())
        curve = edc.compute_error_curve(mated.ranks, is_error)
        oracle_curve = edc.compute_oracle_curve(is_error)

        fnmr_curves = self._get_curves(f"FNMR at {point}")
        fnmr_curves[quality] = curve.downsample_for_plot()
        fnmr_curves[RANDOM_CURVE] = Curve(np.zeros(1), np.array([starting_fnmr]))
        fnmr_curves[ORACLE_CURVE] = oracle_curve.downsample_for_plot()
        if len(non_mated.scores) > 0:
            fmr_curve = edc.compute_error_curve(non_mated.ranks, non_mated.scores >= threshold)
            self._get_curves(f"FMR at {point}")[quality] = fmr_curve.downsample_for_plot()

        area = curve.compute_area()
        random_area = starting_fnmr * edc.DISCARD_LIMIT
        entry = replace(
            entry,
            pauc=area,
            pauc_random=random_area,
            pauc_best=oracle_curve.compute_area(),
            starting_fnmr=starting_fnmr,
            threshold=threshold,
        )
        if starting_fnmr == 0:
            return _Estimate(replace(entry, note="no false non-match to discard"))
        normalised = area / random_area
        deviations = self._bootstrap.resample_deviations(mated.ranks, is_error)
        clipped_deviations = np.maximum(deviations, -normalised)  # An area is not negative.
        low, high = compute_interval(normalised, clipped_deviations)
        entry = replace(entry, pauc_normalised=normalised, pauc_normalised_low=low, pauc_normalised_high=high)
        return _Estimate(entry, deviations)

    def _add_image_curves(self, quality: str, mated: Comparisons, non_mated: Comparisons, ranks: np.ndarray) -> None:
        curves = compute_image_curves(mated=mated, non_mated=non_mated, image_ranks=ranks, thresholds=self._thresholds)
        for metric, curve in curves.items():
            curves_by_quality = self._evaluation.image_curves.setdefault(self._get_curve_key(metric), {})
            curves_by_quality[quality] = curve

    def _get_curves(self, metric: str) -> dict[str, Curve]:
        return self._evaluation.curves.setdefault(self._get_curve_key(metric), {})

    def _get_curve_key(self, metric: str) -> CurveKey:
        return self._pair_set.kind, self._pair_set.comparator, metric


def _rank_pairs(pairs: ScoredPairs, image_ranks: np.ndarray) -> Comparisons:
    """Return the scores of `pairs`, each with the lower rank of its two images."""
    pair_ranks = np.minimum(image_ranks[pairs.left_indices], image_ranks[pairs.right_indices])
    return Comparisons(pairs.scores, pair_ranks)


def _compare_with_best(estimate: _Estimate, estimates: Sequence[_Estimate]) -> PartialAuc:
    """Return the entry of `estimate`, with its difference from the lowest of `estimates` at its operating point."""
    entry = estimate.entry
    if entry.pauc_normalised is None:
        return entry
    comparable_estimates = [other for other in estimates if other.entry.operating_point == entry.operating_point]
    best = min(comparable_estimates, key=lambda other: other.entry.pauc_normalised or 0)
    difference = entry.pauc_normalised - (best.entry.pauc_normalised or 0)
    low, high = compute_interval(difference, estimate.deviations - best.deviations)
    return replace(
        entry,
        best_quality=best.entry.quality,
        pauc_difference=difference,
        pauc_difference_low=low,
        pauc_difference_high=high,
    )
