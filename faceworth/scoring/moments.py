"""Mergeable statistics of scores."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Moments:
    """The count, mean and variance of a set of scores. `+` merges two sets; only the rounding depends on the order."""

    count: int = 0
    mean: float = 0.0
    sum_squared_deviations: float = 0.0

    @classmethod
    def from_sums(cls, count: int, total: float, sum_of_squares: float) -> "Moments":
        """Return the moments of `count` scores with this sum and sum of squares."""
        if not count:
            return cls()
        sum_squared_deviations = float(sum_of_squares - total * total / count)
        return cls(int(count), float(total / count), max(0.0, sum_squared_deviations))

    @property
    def variance(self) -> float:
        """The population variance."""
        return self.sum_squared_deviations / self.count

    def __add__(self, other: "Moments") -> "Moments":
        count = self.count + other.count
        if not count:
            return self
        delta = other.mean - self.mean
        fraction = other.count / count
        deviations = self.sum_squared_deviations + other.sum_squared_deviations + delta**2 * self.count * fraction
        return Moments(count, self.mean + delta * fraction, deviations)


@dataclass(frozen=True)
class ScoreStatistics:
    """What one comparator's calibration needs from a set of probes.

    A probe's mean difference is its mated mean minus its non-mated mean.
    """

    mated: Moments = Moments()
    non_mated: Moments = Moments()
    min_mean_difference: float = math.inf
    max_mean_difference: float = -math.inf

    @classmethod
    def from_differences(cls, mated: Moments, non_mated: Moments, differences: np.ndarray) -> "ScoreStatistics":
        """Return the statistics of probes with these moments and mean `differences`."""
        min_difference = float(differences.min(initial=math.inf))
        max_difference = float(differences.max(initial=-math.inf))
        return cls(mated, non_mated, min_difference, max_difference)

    def __add__(self, other: "ScoreStatistics") -> "ScoreStatistics":
        return ScoreStatistics(
            self.mated + other.mated,
            self.non_mated + other.non_mated,
            min(self.min_mean_difference, other.min_mean_difference),
            max(self.max_mean_difference, other.max_mean_difference),
        )
