"""Comparing input conventions by how well a comparator then separates mated from non-mated faces.

benchmarks/convention_check.py measures the error rates that the thresholds here give.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import cv2
import numpy as np

from faceworth.models import onnx_graph
from faceworth.models.handlers import load_complete_comparator
from faceworth.models.network import Network
from faceworth.models.onnxruntime_network import load_onnxruntime_network
from faceworth.schemas.job import ModelSpec
from faceworth.schemas.preprocessing import IMAGENET, RAW_PIXELS, UNIT_RANGE, Preprocessing
from faceworth.scoring.embeddings import l2_normalize

_MIN_SIDE = 64  # A smaller input is not a face recognition model's.
_MIN_SUBJECTS = 4  # Fewer give no usable standard error.
_MIN_MARGIN = 0.2  # Of cosine scores. With less, the subjects are wrong or the network is untrained.
_MIN_RELATIVE_GAIN = 0.015  # The wrong channel order costs 2% of the margin on easy photos.
_MIN_T_STATISTIC = 2
_RELIABLE_IMAGE_COUNT = 30  # With 12 images, one sample in 200 would pass those limits by chance.
# The pilot sample ends the check for most right conventions, at under a third of the cost.
_PILOT_SUBJECTS = 6
_PILOT_IMAGES_PER_SUBJECT = 3
_MAX_PILOT_T_STATISTIC = -1  # Of the best other convention's gain
_MIN_PILOT_MARGIN = _MIN_MARGIN / 2
# From the eyebrows to the mouth of an aligned crop, and the channels' average statistics there, as measured on LFW
_FACE_REGION = np.s_[:, 28:100, 24:88]
_TYPICAL_MEAN = 124
_TYPICAL_STD = 38
_MIN_STD = 1  # Grey levels. A uniform crop has no contrast to restore.


@dataclass(frozen=True)
class EmbeddedSample:
    """Some crops, two or more of each subject."""

    subjects: np.ndarray  # Of each crop
    embed: Callable[[Preprocessing], np.ndarray]  # Returns the crops' embeddings under a convention


@dataclass(frozen=True)
class Comparison:
    """The assumed convention against its best alternative.

    A margin is a subject's mean mated score minus its mean non-mated score.
    """

    margins: np.ndarray
    alternative: Preprocessing
    alternative_margins: np.ndarray


def load_unscaled_network(spec: ModelSpec) -> Network | None:
    """Return the comparator without its preprocessing, or None if its input is too small for faces."""
    graph, _ = load_complete_comparator(spec)
    if graph.side < _MIN_SIDE:
        return None
    return load_onnxruntime_network(onnx_graph.apply_preprocessing(graph, RAW_PIXELS))


def normalize_exposure(crops: np.ndarray) -> np.ndarray:
    """Give each aligned crop a typical face's brightness and contrast.

    Otherwise a wrong convention that happens to brighten or stretch unusual photos would beat the right one. All
    channels are changed alike, because their differences are the evidence of the channel order.
    """
    faces = crops[_FACE_REGION]
    mean = faces.mean(axis=(1, 2, 3), keepdims=True)
    channel_stds = faces.std(axis=(1, 2), keepdims=True)
    std = np.maximum(channel_stds.mean(axis=3, keepdims=True), _MIN_STD)
    normalized_crops = (crops - mean) / std * _TYPICAL_STD + _TYPICAL_MEAN
    return np.clip(normalized_crops, 0, 255).astype(np.float32)


def preprocess_crops(crops: np.ndarray, convention: Preprocessing) -> np.ndarray:
    """Return RGB `crops` as the input of a network with `convention`, with the channels last."""
    ordered_crops = crops if convention.channels == "rgb" else crops[..., ::-1]
    return (ordered_crops - convention.mean) / convention.std


def embed_sample(network: Network, crops: np.ndarray, subjects: np.ndarray) -> EmbeddedSample:
    """Return aligned `crops` as a sample that runs `network`, from `load_unscaled_network`, on demand."""

    def embed(convention: Preprocessing) -> np.ndarray:
        size = (network.side, network.side)
        resized_crops = np.stack([cv2.resize(crop, size) for crop in normalize_exposure(crops)])
        (embeddings,) = network.run(preprocess_crops(resized_crops, convention))
        return embeddings

    return EmbeddedSample(subjects, embed)


def find_better_convention(
    assumed: Preprocessing, subjects: np.ndarray, load_sample: Callable[[np.ndarray], EmbeddedSample]
) -> Comparison | None:
    """Return the comparison with a convention that is clearly better than `assumed`, if there is one.

    Args:
        assumed: The convention that the run would use.
        subjects: The subject of each available image.
        load_sample: Receives indices of those images, and returns the usable ones among them.
    """
    if len(np.unique(subjects)) > _PILOT_SUBJECTS:
        pilot_sample = load_sample(_select_pilot_indices(subjects))
        pilot = _compare_conventions(assumed, pilot_sample)
        if pilot is not None and _rules_out_alternatives(pilot):
            return None
    sample = load_sample(np.arange(len(subjects)))
    comparison = _compare_conventions(assumed, sample)
    if comparison is None:
        return None
    if is_clearly_better(comparison.alternative_margins, comparison.margins, len(sample.subjects)):
        return comparison
    return None


def is_clearly_better(margins: np.ndarray, baseline_margins: np.ndarray, image_count: int) -> bool:
    """Return whether `margins` exceed `baseline_margins` by more than chance. Both have one value for each subject."""
    gains = margins - baseline_margins
    small_sample_factor = max(_RELIABLE_IMAGE_COUNT / image_count, 1) ** 2
    min_relative_gain = _MIN_RELATIVE_GAIN * small_sample_factor
    min_gain = max(min_relative_gain * baseline_margins.mean(), _MIN_T_STATISTIC * _compute_standard_error(gains))
    return bool(gains.mean() > min_gain and margins.mean() > _MIN_MARGIN)


def _select_pilot_indices(subjects: np.ndarray) -> np.ndarray:
    pilot_subjects = np.unique(subjects)[:_PILOT_SUBJECTS]
    indices = [np.flatnonzero(subjects == subject)[:_PILOT_IMAGES_PER_SUBJECT] for subject in pilot_subjects]
    return np.concatenate(indices)


def _rules_out_alternatives(pilot: Comparison) -> bool:
    gains = pilot.alternative_margins - pilot.margins
    is_worse = gains.mean() < _MAX_PILOT_T_STATISTIC * _compute_standard_error(gains)
    return bool(is_worse or pilot.alternative_margins.mean() < _MIN_PILOT_MARGIN)


def _compare_conventions(assumed: Preprocessing, sample: EmbeddedSample) -> Comparison | None:
    """Try the usual ranges, and then the best one in BGR order. Return None if there are too few subjects."""
    if len(np.unique(sample.subjects)) < _MIN_SUBJECTS:
        return None

    @cache
    def get_margins(convention: Preprocessing) -> np.ndarray:
        return _compute_margins(sample.embed(convention), sample.subjects)

    def select_best(conventions: list[Preprocessing]) -> Preprocessing:
        return max(conventions, key=lambda convention: get_margins(convention).mean())

    candidates = [assumed, Preprocessing(), UNIT_RANGE, RAW_PIXELS, IMAGENET]
    best_range = select_best(candidates)
    candidates.append(replace(best_range, channels="bgr"))
    alternative = select_best([convention for convention in candidates if convention != assumed])
    return Comparison(get_margins(assumed), alternative, get_margins(alternative))


def _compute_margins(embeddings: np.ndarray, subjects: np.ndarray) -> np.ndarray:
    """Return each subject's mean mated score minus its mean non-mated score."""
    finite_embeddings = np.nan_to_num(embeddings.astype(np.float64))  # A wrong convention can overflow the network.
    embeddings = l2_normalize(finite_embeddings).astype(np.float64)
    scores = embeddings @ embeddings.T
    is_same_subject = subjects[:, None] == subjects
    is_mated = is_same_subject & ~np.eye(len(subjects), dtype=bool)
    margins = scores.mean(axis=1, where=is_mated) - scores.mean(axis=1, where=~is_same_subject)
    return np.array([margins[subjects == subject].mean() for subject in np.unique(subjects)])


def _compute_standard_error(values: np.ndarray) -> float:
    return values.std(ddof=1) / len(values) ** 0.5
