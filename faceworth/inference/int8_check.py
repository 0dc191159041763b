"""Selecting the comparators whose utility scores in int8 stay close to those in float32."""

import logging
from collections.abc import Sequence
from functools import partial

import numpy as np

from faceworth.inference.backends.openvino_runtime import openvino
from faceworth.inference.cpu_loading import load_cpu_network
from faceworth.inference.int8_samples import crop_check_faces
from faceworth.models.cache import Arrays, load_cached_arrays
from faceworth.models.network import Network
from faceworth.schemas.job import ModelSpec
from faceworth.scoring.embeddings import l2_normalize

# In points of the utility score. Labels are integers, so the fused score may move a label by at most one.
MAX_DRIFT = 2.0
MAX_FUSED_DRIFT = 1.0
MAX_BIAS = 0.2
_DRIFT_QUANTILE = 0.99  # The limits of the drift apply to this fraction of the probes.
_MIN_SCORE_RANGE = 1e-9  # Avoids a division by zero if all embeddings are equal

_logger = logging.getLogger(__name__)


def select_int8_comparators(comparators: Sequence[ModelSpec]) -> frozenset[str]:
    """Return the names of the comparators that pass the check, both alone and in the mean of all `comparators`."""
    drifts = {spec.name: measure_int8_drift(spec) for spec in comparators if spec.path}
    names = [name for name, drift in drifts.items() if _is_within_limits(drift, MAX_DRIFT)]
    names.sort(key=lambda name: drifts[name].std())
    while names:
        fused_drift = np.sum([drifts[name] for name in names], axis=0) / len(comparators)
        if _is_within_limits(fused_drift, MAX_FUSED_DRIFT):
            break
        names.pop()  # The one that drifts most
    return frozenset(names)


def measure_int8_drift(spec: ModelSpec) -> np.ndarray:
    """Return int8's utility scores minus float32's, or NaN if the model cannot run in int8. Cached for each model."""
    key = [*spec.cache_key, openvino.__version__]
    return load_cached_arrays("int8-drift", key, partial(_compute_drift, spec))["drift"]


def _is_within_limits(drift: np.ndarray, max_drift: float) -> bool:
    has_small_drift = np.quantile(np.abs(drift), _DRIFT_QUANTILE) <= max_drift
    has_small_bias = abs(drift.mean()) < MAX_BIAS
    return bool(has_small_drift and has_small_bias)


def _compute_drift(spec: ModelSpec) -> Arrays:
    _logger.warning("Checking %s in int8 against float32, once. This takes up to a minute.", spec.name)
    int8_network = load_cpu_network(spec, "int8")
    if int8_network.runtime.precision != "int8":
        return {"drift": np.array([np.nan])}
    crops, subjects = crop_check_faces(spec, int8_network.side)
    actual = _compute_utility_scores(int8_network, crops, subjects)
    expected = _compute_utility_scores(load_cpu_network(spec, "float32"), crops, subjects)
    return {"drift": actual - expected}


def _compute_utility_scores(network: Network, crops: np.ndarray, subjects: np.ndarray) -> np.ndarray:
    """Return the anchored score, unclipped, of each crop with each other crop of its subject as the reference."""
    (embeddings,) = network.run(crops)
    layer = network.last_layer
    if layer is not None:
        embeddings = embeddings @ layer.weight + layer.bias
    embeddings = l2_normalize(embeddings).astype(np.float64)
    scores = embeddings @ embeddings.T
    is_same_subject = subjects[:, None] == subjects
    is_mated = is_same_subject & ~np.eye(len(scores), dtype=bool)
    non_mated_means = scores.mean(axis=1, where=~is_same_subject, keepdims=True)
    score_range = max(1 - non_mated_means.mean(), _MIN_SCORE_RANGE)
    utility_scores = 100 * (scores - non_mated_means) / score_range
    return utility_scores[is_mated]
