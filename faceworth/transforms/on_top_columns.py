"""The columns `serfiq_on_top_<c>`, which the models of `--on-top` compute from stored embeddings."""

from collections.abc import Mapping

import numpy as np

from faceworth.models.weights_staging import fetch_staged_weights
from faceworth.schemas.job import Job, ModelSpec
from faceworth.scoring.embeddings import has_embedding, split_by_comparator


def compute_on_top_columns(job: Job, embeddings: np.ndarray, dimensions: Mapping[str, int]) -> dict[str, np.ndarray]:
    """Return the SER-FIQ of each model of `--on-top`."""
    views = split_by_comparator(embeddings, dimensions)
    return {
        f"serfiq_on_top_{spec.name}": _compute_on_top_serfiq(spec, views[spec.name], job.options.seed)
        for spec in job.on_top
    }


def _compute_on_top_serfiq(spec: ModelSpec, embeddings: np.ndarray, seed: int) -> np.ndarray:
    from faceworth.models.on_top import OnTopModel  # Imports torch

    model = OnTopModel.load(fetch_staged_weights(spec).path)
    model.validate_dimension(spec.name, embeddings.shape[1])
    return np.where(has_embedding(embeddings), model.compute_serfiq(embeddings, seed), np.nan)
