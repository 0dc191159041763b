"""Deciding which comparators lose nothing that matters in int8."""

import logging
from collections.abc import Sequence

import numpy as np

from faceworth.inference.backends.openvino_runtime import openvino
from faceworth.inference.cpu_loading import load_cpu_network
from faceworth.inference.int8_samples import crop_check_faces
from faceworth.models.cache import Arrays, load_cached_arrays
from faceworth.models.network import Network
from faceworth.schemas.job import ModelSpec
from faceworth.scoring.embeddings import l2_normalize

# In points of the utility score, for 99% of the probes
MAX_DRIFT, MAX_FUSED_DRIFT = 2.0, 1.0
MAX_BIAS = 0.2

_logger = logging.getLogger(__name__)


def select_int8_comparators(comparators: Sequence[ModelSpec]) -> frozenset[str]:
    """Return the names of the comparators that pass the check, both alone and in the mean of all `comparators`."""
    drifts = {spec.name: measure_int8_drift(spec) for spec in comparators if spec.path}
    names = [name for name, drift in drifts.items() if _is_within(drift, MAX_DRIFT)]
    names.sort(key=lambda name: drifts[name].std())
    while names and not _is_within(
        np.sum([drifts[name] for name in names], axis=0) / len(comparators), MAX_FUSED_DRIFT
    ):
        names.pop()
    return frozenset(names)


def _is_within(drift: np.ndarray, limit: float) -> bool:
    return bool(np.quantile(np.abs(drift), 0.99) <= limit and abs(drift.mean()) < MAX_BIAS)


def measure_int8_drift(spec: ModelSpec) -> np.ndarray:
    """Return int8's utility scores minus float32's, or NaN if the model cannot run in int8. Cached for each model."""

    def compute_drift() -> Arrays:
        _logger.warning("Checking %s in int8 against float32, once. This takes up to a minute.", spec.name)
        quantized = load_cpu_network(spec, "int8")
        if quantized.runtime.precision != "int8":
            return {"drift": np.array([np.nan])}
        crops, subjects = crop_check_faces(spec, quantized.side)
        actual, expected = (
            _compute_utility_scores(network, crops, subjects)
            for network in (quantized, load_cpu_network(spec, "float32"))
        )
        return {"drift": actual - expected}

    return load_cached_arrays("int8-drift", [*spec.cache_key, openvino.__version__], compute_drift)["drift"]


def _compute_utility_scores(network: Network, crops: np.ndarray, subjects: np.ndarray) -> np.ndarray:
    """Return the anchored score, unclipped, of each crop with each other crop of its subject as the reference."""
    (embeddings,) = network.run(crops)
    if layer := network.last_layer:
        embeddings = embeddings @ layer.weight + layer.bias
    embeddings = l2_normalize(embeddings.astype(np.float64))
    scores, is_mated = embeddings @ embeddings.T, subjects[:, None] == subjects
    non_mated_means = scores.mean(axis=1, where=~is_mated, keepdims=True)
    utility_scores = 100 * (scores - non_mated_means) / max(1 - non_mated_means.mean(), 1e-9)
    return utility_scores[is_mated & ~np.eye(len(scores), dtype=bool)]
