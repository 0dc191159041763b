"""Example faces: of each band, and with several qualities as in the SER-FIQ paper's figure 5.

They are biometric data, so only `--thumbnails` and the contact sheet show them.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from faceworth.evaluation.edc import rank_qualities
from faceworth.evaluation.results import Evaluation
from faceworth.readers.crops import encode_crop, read_crops
from faceworth.report.label_files import read_rows
from faceworth.schemas.columns import BANDS
from faceworth.storage.labels import has_value
from faceworth.storage.run_reader import RunReader

_EXAMPLE_COUNT = 8  # One row of the report
_MEDIAN_PERCENTILE = 0.5


@dataclass(frozen=True)
class Face:
    """A row of the labels, and its aligned crop."""

    row: dict[str, Any]
    crop: np.ndarray

    def encode_jpeg(self) -> bytes:
        """Return the crop as a JPEG file."""
        return encode_crop(self.crop, "JPEG")


@dataclass(frozen=True)
class ScoredFace(Face):
    """A face with its formatted score under each quality's title."""

    scores: dict[str, str]


def read_faces(labels: pa.Table) -> list[Face]:
    """Return the face of each row. Raises ChangedImageError."""
    return [Face(row, crop) for row, crop in zip(labels.to_pylist(), read_crops(labels), strict=True)]


def read_band_examples(probes: pa.Table) -> dict[str, list[Face]]:
    """Return faces of each band that has any, from its lowest label to its highest."""
    examples = {}
    for band in BANDS:
        band_probes = probes.filter(has_value(probes, "band", band)).sort_by("label")
        if len(band_probes) > 0:
            indices = select_evenly_spaced_indices(len(band_probes), _EXAMPLE_COUNT)
            examples[band] = read_faces(band_probes.take(indices))
    return examples


def read_scored_examples(reader: RunReader, evaluation: Evaluation, titles: Mapping[str, str]) -> list[ScoredFace]:
    """Return evaluated faces from the lowest to the highest mean rank under the qualities in `titles`."""
    scores_by_title = {}
    for quality, title in titles.items():
        if quality in evaluation.image_qualities:
            scores_by_title[title] = evaluation.image_qualities[quality]
    if not scores_by_title or len(evaluation.images) == 0:
        return []

    mean_percentiles = _compute_mean_percentiles(scores_by_title.values())
    order = np.argsort(mean_percentiles, kind="stable")
    image_indices = order[select_evenly_spaced_indices(len(order), _EXAMPLE_COUNT)]
    row_indices = evaluation.images["_row"].take(image_indices).to_pylist()
    faces = read_faces(read_rows(reader, row_indices))
    examples = []
    for image_index, face in zip(image_indices, faces, strict=True):
        scores = {title: _format_score(values[image_index]) for title, values in scores_by_title.items()}
        examples.append(ScoredFace(face.row, face.crop, scores))
    return examples


def select_evenly_spaced_indices(length: int, max_count: int) -> np.ndarray:
    """Return evenly spaced indices of a sequence, with its first and its last."""
    return np.linspace(0, length - 1, min(max_count, length)).round().astype(int)


def _compute_mean_percentiles(scores: Iterable[np.ndarray]) -> np.ndarray:
    """Return each image's mean relative rank. A missing score counts as the median."""
    percentiles = []
    for values in scores:
        ranks = rank_qualities(values)
        percentiles.append(np.where(np.isnan(values), _MEDIAN_PERCENTILE, ranks / max(ranks.max(), 1)))
    return np.mean(percentiles, axis=0)


def _format_score(score: float) -> str:
    """Return four significant digits, because SER-FIQ's values often share the first two."""
    return "–" if math.isnan(score) else f"{score:.4g}"
