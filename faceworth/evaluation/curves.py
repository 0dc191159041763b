"""Computing every quality's curves and areas on one comparator's scores of one kind of pairs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from faceworth.evaluation import edc
from faceworth.evaluation.bootstrap import SubjectBootstrap, compute_interval
from faceworth.evaluation.edc import Comparisons, Curve
from faceworth.evaluation.image_discard import compute_image_curves
from faceworth.evaluation.pairs import ScoredPairs
from faceworth.evaluation.results import Evaluation, PartialAuc


@dataclass(frozen=True)
class _Estimate:
    entry: PartialAuc
    deviations: np.ndarray  # Of the normalised pAUC in each resample


class PairAnalysis:
    """Adds the results of one comparator on one kind of pairs to an evaluation."""

    def __init__(
        self,
        evaluation: Evaluation,
        pair_kind: str,
        comparator: str,
        *,
        mated: ScoredPairs,
        non_mated: ScoredPairs,
        bootstrap: SubjectBootstrap,
    ) -> None:
        self._evaluation = evaluation
        self._pair_kind = pair_kind
        self._comparator = comparator
        self._mated = mated
        self._non_mated = non_mated
        self._bootstrap = bootstrap
        self._thresholds: dict[str, float] = {}
        self._notes: dict[str, str] = {}  # Of the operating points that have no threshold
        for point in edc.OPERATING_POINTS:
            try:
                self._thresholds[point] = edc.compute_threshold(point, mated=mated.scores, non_mated=non_mated.scores)
            except edc.InsufficientPairsError as error:
                self._notes[point] = str(error)

    def add_results(self, ranks_by_quality: Mapping[str, np.ndarray], discarded_images: np.ndarray | None) -> None:
        """Add each quality's curves and areas.

        Args:
            ranks_by_quality: The rank of each image under each quality.
            discarded_images: The indices of the images that the image curves discard from. None omits those curves.
        """
        evaluation = self._evaluation
        evaluation.qualities += [name for name in ranks_by_quality if name not in evaluation.qualities]
        evaluation.scores[self._pair_kind, self._comparator] = self._mated.scores, self._non_mated.scores
        estimates = []
        for quality, ranks in ranks_by_quality.items():
            mated = _rank_pairs(self._mated, ranks)
            non_mated = _rank_pairs(self._non_mated, ranks)
            estimates += [self._evaluate_point(quality, point, mated, non_mated) for point in edc.OPERATING_POINTS]
            if "eer" in self._thresholds:
                self._get_curves("d′")[quality] = edc.compute_d_prime_curve(mated=mated, non_mated=non_mated)
                self._get_curves("EER")[quality] = edc.compute_eer_curve(mated=mated, non_mated=non_mated)
            if discarded_images is not None:
                self._add_image_curves(quality, mated, non_mated, ranks[discarded_images])
        evaluation.edc += [_compare_with_best(estimate, estimates) for estimate in estimates]

    def _evaluate_point(self, quality: str, point: str, mated: Comparisons, non_mated: Comparisons) -> _Estimate:
        """Add the curves at one operating point, and return the area."""
        entry = PartialAuc(quality, self._comparator, self._pair_kind, point)
        if point in self._notes:
            return _Estimate(replace(entry, note=self._notes[point]), np.zeros(0))
        threshold = self._thresholds[point]
        is_error = mated.scores < threshold
        starting_fnmr = float(is_error.mean())
        curve = edc.compute_error_curve(mated.ranks, is_error)
        oracle = edc.compute_oracle_curve(is_error)
        self._get_curves(f"FNMR at {point}").update(
            {quality: curve.downsample_for_plot()},
            _random=Curve(np.zeros(1), np.array([starting_fnmr])),
            _best=oracle.downsample_for_plot(),
        )
        if len(non_mated.scores):
            fmr_curve = edc.compute_error_curve(non_mated.ranks, non_mated.scores >= threshold)
            self._get_curves(f"FMR at {point}")[quality] = fmr_curve.downsample_for_plot()

        random_area = starting_fnmr * edc.DISCARD_LIMIT
        entry = replace(
            entry,
            pauc=curve.compute_area(),
            pauc_random=random_area,
            pauc_best=oracle.compute_area(),
            starting_fnmr=starting_fnmr,
            threshold=threshold,
        )
        if starting_fnmr == 0:
            return _Estimate(replace(entry, note="no false non-match to discard"), np.zeros(0))
        normalised = curve.compute_area() / random_area
        deviations = self._bootstrap.resample_deviations(mated.ranks, is_error)
        low, high = compute_interval(normalised, np.maximum(deviations, -normalised))  # An area is not negative.
        entry = replace(entry, pauc_normalised=normalised, pauc_normalised_low=low, pauc_normalised_high=high)
        return _Estimate(entry, deviations)

    def _add_image_curves(self, quality: str, mated: Comparisons, non_mated: Comparisons, ranks: np.ndarray) -> None:
        curves = compute_image_curves(mated=mated, non_mated=non_mated, image_ranks=ranks, thresholds=self._thresholds)
        for metric, curve in curves.items():
            self._evaluation.image_curves.setdefault((self._pair_kind, self._comparator, metric), {})[quality] = curve

    def _get_curves(self, metric: str) -> dict[str, Curve]:
        return self._evaluation.curves.setdefault((self._pair_kind, self._comparator, metric), {})


def _rank_pairs(pairs: ScoredPairs, image_ranks: np.ndarray) -> Comparisons:
    return Comparisons(pairs.scores, np.minimum(image_ranks[pairs.left_indices], image_ranks[pairs.right_indices]))


def _compare_with_best(estimate: _Estimate, estimates: list[_Estimate]) -> PartialAuc:
    """Return the entry of `estimate`, with its difference from the lowest of `estimates` at its operating point."""
    entry = estimate.entry
    if entry.pauc_normalised is None:
        return entry
    rivals = [other for other in estimates if other.entry.operating_point == entry.operating_point]
    best = min(rivals, key=lambda other: other.entry.pauc_normalised or 0)
    difference = entry.pauc_normalised - (best.entry.pauc_normalised or 0)
    low, high = compute_interval(difference, estimate.deviations - best.deviations)
    return replace(
        entry,
        best_quality=best.entry.quality,
        pauc_difference=difference,
        pauc_difference_low=low,
        pauc_difference_high=high,
    )
