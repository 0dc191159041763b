"""Confidence intervals of the normalised pAUC, from resampling subjects: one subject's pairs are not independent."""

import numpy as np

from faceworth.evaluation.edc import DISCARD_LIMIT

_RESAMPLE_COUNT, _MAX_GROUPS, _MAX_STEPS = 400, 512, 160


class SubjectBootstrap:
    """One set of resamples of the subjects of some mated pairs. Beyond 512 subjects, random groups are resampled."""

    def __init__(self, pair_subjects: np.ndarray, seed: int) -> None:
        random, (subjects, indices) = np.random.default_rng(seed), np.unique(pair_subjects, return_inverse=True)
        group_count = max(min(len(subjects), _MAX_GROUPS), 1)
        self._groups = random.permutation(len(subjects))[indices] % group_count
        resamples = random.multinomial(group_count, np.full(group_count, 1 / group_count), _RESAMPLE_COUNT)
        self._weights = np.vstack([np.ones(group_count), resamples]).astype(np.float32)  # The first row is the sample.

    def compute_interval(self, ranks: np.ndarray, is_error: np.ndarray, estimate: float) -> tuple[float, float] | None:
        """Return the 95% percentile interval at a fixed threshold, or None if there is only one subject.

        The curves are computed on a grid of ranks, whose error on the sample itself is subtracted.
        """
        if self._weights.shape[1] < 2:
            return None
        fractions_below = (np.cumsum(counts := np.bincount(ranks)) - counts) / len(ranks)
        steps = np.minimum(fractions_below * _MAX_STEPS / (2 * DISCARD_LIMIT), _MAX_STEPS).astype(int)[ranks]
        cells, shape = self._groups * (_MAX_STEPS + 1) + steps, (self._weights.shape[1], _MAX_STEPS + 1)
        pair_counts, error_counts = (
            (self._weights @ np.bincount(indices, minlength=shape[0] * shape[1]).reshape(shape).astype(np.float32))[
                :, ::-1
            ].cumsum(axis=1)[:, ::-1]
            for indices in (cells, cells[is_error])
        )
        with np.errstate(divide="ignore", invalid="ignore"):  # A resample may have no error.
            discards = np.minimum(1 - pair_counts / pair_counts[:, :1], DISCARD_LIMIT)
            rates = error_counts / np.maximum(pair_counts, 1)
            areas = (np.diff(discards, append=DISCARD_LIMIT) * rates).sum(axis=1) / (rates[:, 0] * DISCARD_LIMIT)
        low, high = np.nanquantile(areas[1:] - areas[0] + estimate, [0.025, 0.975]).tolist()
        return max(min(low, estimate), 0), max(high, estimate)
