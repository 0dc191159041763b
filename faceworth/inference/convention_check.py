"""Comparing input conventions by how well a comparator then separates mated from non-mated faces."""

from dataclasses import dataclass, replace
from functools import cache

import cv2
import numpy as np

from faceworth.inference.backends import onnx_graph
from faceworth.inference.backends.onnxruntime_network import load_onnxruntime_network
from faceworth.inference.serfiq import l2_normalize
from faceworth.schemas.job import ModelSpec
from faceworth.schemas.preprocessing import IMAGENET, RAW_PIXELS, UNIT_RANGE, Preprocessing

_MIN_SIDE = 64  # A smaller input is not a face recognition model's.
_MIN_MARGIN = 0.2  # Of cosine scores. With less, the subjects are wrong or the network is untrained.
_MIN_GAIN, _MIN_T_STATISTIC = 0.015, 2  # The gain is relative to the margin.
_RELIABLE_IMAGE_COUNT = 30  # With 12 images, one sample in 200 would pass those limits by chance.


@dataclass(frozen=True)
class ConventionResult:
    """A margin is the mean mated score minus the mean non-mated score."""

    margin: float
    best: Preprocessing
    best_margin: float
    is_clearly_better: bool

    @property
    def is_conclusive(self) -> bool:
        return self.best_margin > _MIN_MARGIN


def compare_conventions(spec: ModelSpec, crops: np.ndarray, subjects: np.ndarray) -> ConventionResult:
    """Try the usual ranges, and then the other channel order. Each of `subjects` must have two `crops` or more."""
    graph, current = onnx_graph.load_complete_comparator(spec)[0], spec.preprocessing or Preprocessing()
    if graph.side < _MIN_SIDE:
        return ConventionResult(0, current, 0, False)
    crops = np.stack([cv2.resize(crop, (graph.side, graph.side)) for crop in crops])

    @cache
    def compute_margins(preprocessing: Preprocessing) -> np.ndarray:
        """Return one for each subject."""
        (embeddings,) = load_onnxruntime_network(onnx_graph.apply_preprocessing(graph, preprocessing)).run(crops)
        embeddings, is_mated = l2_normalize(np.nan_to_num(embeddings.astype(np.float64))), subjects[:, None] == subjects
        scores, is_other = embeddings @ embeddings.T, ~np.eye(len(crops), dtype=bool)
        margins = scores.mean(axis=1, where=is_mated & is_other) - scores.mean(axis=1, where=~is_mated)
        return np.array([margins[subjects == subject].mean() for subject in np.unique(subjects)])

    best = max((current, Preprocessing(), UNIT_RANGE, RAW_PIXELS, IMAGENET), key=lambda p: compute_margins(p).mean())
    best = max(best, replace(best, channels="bgr"), key=lambda p: compute_margins(p).mean())
    margins, best_margins = compute_margins(current), compute_margins(best)
    return ConventionResult(
        float(margins.mean()), best, float(best_margins.mean()), is_clearly_better(best_margins, margins, len(crops))
    )


def is_clearly_better(margins: np.ndarray, baseline_margins: np.ndarray, image_count: int) -> bool:
    """Whether `margins` exceed `baseline_margins` by more than chance. Both have one value for each subject."""
    gains = margins - baseline_margins
    standard_error = gains.std(ddof=1) / len(gains) ** 0.5
    min_relative_gain = _MIN_GAIN * max(_RELIABLE_IMAGE_COUNT / image_count, 1) ** 2
    min_gain = max(min_relative_gain * baseline_margins.mean(), _MIN_T_STATISTIC * standard_error)
    return bool(gains.mean() > min_gain and margins.mean() > _MIN_MARGIN)
