"""Utility labels for training face image quality assessment (FIQA) models."""

import logging
from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Without the gcp extra, importing Beam warns about BigQuery, which faceworth does not use.
logging.root.addFilter(lambda record: not str(record.msg).startswith("apitools not found"))

# Imported on first use, so that reading labels imports neither Beam nor torch.
_EXPORT_MODULES = {
    "FaceworthError": "schemas.errors",
    "Options": "schemas.options",
    "read_labels": "storage.labels",
    "read_run": "storage.labels",
    "FaceDataset": "training.dataset",
    "QualityScorer": "inference.scorer",
    "ScoredFace": "inference.scorer",
    "FaceAligner": "inference.aligner",
    "AlignedFace": "inference.aligner",
    "LabelFaces": "pipelines.label",
    "ReadLabels": "transforms.read",
    "label": "commands.label",
    "score": "commands.score",
    "train": "commands.train",
    "open_job": "commands.job",
    "evaluate": "commands.evaluate",
    "review": "commands.review",
    "export": "commands.export",
    "train_on_top": "commands.train_on_top",
}
__all__ = list(_EXPORT_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'faceworth' has no attribute {name!r}")
    return getattr(import_module(f"faceworth.{_EXPORT_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
