"""Which rows of several runs a quality model is fitted to and tested on, and what it predicts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from faceworth.schemas.columns import UNTRAINABLE_FLAGS
from faceworth.schemas.errors import FaceworthError
from faceworth.storage.labels import find_excluded_rows, find_variants, has_flag, has_value
from faceworth.storage.run_reader import RunReader, hash_subjects
from faceworth.training.quality_graph import MAX_QUALITY
from faceworth.training.shared_persons import SUBJECT_HASH_SEED, find_leaking_subjects

_FIRST_FORMAT_WITH_POOLED_LABEL = 3


@dataclass(frozen=True, eq=False)
class RowSelector:
    """Selects one run's rows for training and for testing.

    Attributes:
        target: The column that the model predicts.
        leaking_subjects: The hashes of the subjects whose person is in a test split under another subject.
    """

    target: str
    leaking_subjects: np.ndarray

    @property
    def columns(self) -> list[str]:
        """The columns of the labels that the methods read."""
        return ["dataset", "subject", "split", "status", "error", "flags", "source_sample_id", self.target]

    def get_targets(self, labels: pa.Table) -> np.ndarray:
        """Return each row's target as float64, or NaN."""
        return labels[self.target].cast(pa.float64()).to_numpy()

    def find_training_rows(self, labels: pa.Table) -> np.ndarray:
        """Return a mask of the rows to fit: photos and variants of the splits `train` and `validation`."""
        return self._find_training_candidates(labels) & ~self._is_leaking(labels)

    def find_leaking_rows(self, labels: pa.Table) -> np.ndarray:
        """Return a mask of the rows that are not fitted only because their person is tested on."""
        return self._find_training_candidates(labels) & self._is_leaking(labels)

    def find_test_rows(self, labels: pa.Table) -> np.ndarray:
        """Return a mask of the photos on which the model's error is measured."""
        return self._find_usable_rows(labels) & has_value(labels, "split", "test") & ~find_variants(labels)

    def _find_training_candidates(self, labels: pa.Table) -> np.ndarray:
        is_in_split = has_value(labels, "split", "train") | has_value(labels, "split", "validation")
        return self._find_usable_rows(labels) & is_in_split

    def _find_usable_rows(self, labels: pa.Table) -> np.ndarray:
        has_target = np.asarray(labels[self.target].is_valid())
        # A manifest's column may have a value for an image that is unreadable or was dropped.
        has_face = np.asarray(labels["error"].is_null())
        is_rejected = find_excluded_rows(labels) | has_flag(labels, *UNTRAINABLE_FLAGS)
        return has_target & has_face & ~is_rejected

    def _is_leaking(self, labels: pa.Table) -> np.ndarray:
        return np.isin(hash_subjects(labels, SUBJECT_HASH_SEED), self.leaking_subjects)


def create_row_selectors(readers: Sequence[RunReader], target: str | None) -> list[RowSelector]:
    """Return each run's selector. `target` is the value of `--target`.

    Raises:
        FaceworthError: If a run has no labels or no images, or `target` is not a column that a model can predict.
    """
    for reader in readers:
        if not reader.run.has_labels:
            raise FaceworthError(f"{reader.output_directory} is the output of `faceworth score`, which has no labels")
        if not reader.run.has_images:
            raise FaceworthError(f"{reader.output_directory} was labelled from embeddings, so it has no crops")
        if target:
            _validate_target(reader, target)
    selectors = []
    for reader, leaking_subjects in zip(readers, find_leaking_subjects(readers), strict=True):
        selectors.append(RowSelector(target or _select_default_target(reader), leaking_subjects))
    return selectors


def _select_default_target(reader: RunReader) -> str:
    if reader.run.format_version >= _FIRST_FORMAT_WITH_POOLED_LABEL:
        return "pooled_label"
    return "label"


def _validate_target(reader: RunReader, target: str) -> None:
    """Raise FaceworthError unless `target` is a numeric column of the labels whose values a model can return."""
    first_labels = next(reader.iter_tables()).drop_columns("_row")
    numeric_names = []
    for column in first_labels.schema:
        if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
            numeric_names.append(column.name)
    if target not in numeric_names:
        examples = [name for name in numeric_names if name.endswith("label") or name.startswith("utility_score_")]
        raise FaceworthError(
            f"--target {target} is not a numeric column of {reader.output_directory}, as {', '.join(examples)} are"
        )
    for labels in reader.iter_tables([target]):
        values = labels[target].drop_null().to_numpy()
        is_in_range = (values >= 0) & (values <= MAX_QUALITY)
        invalid_values = values[~is_in_range]
        if len(invalid_values) > 0:
            raise FaceworthError(
                f"--target {target} has the value {invalid_values[0]:g}, and a model returns 0 to {MAX_QUALITY}"
            )
