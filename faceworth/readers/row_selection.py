"""Which rows of labels a trainer or an export receives."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.schemas.columns import IDENTITY_ERROR_FLAGS, UNTRAINABLE_FLAGS
from faceworth.schemas.errors import FaceworthError
from faceworth.storage.labels import find_variants, has_flag, has_value, validate_split

_MAX_LABEL = 100


@dataclass(frozen=True)
class RowSelection:
    """The options of `export` and `FaceDataset` that select rows. Raises FaceworthError if one is invalid."""

    split: str | None = None
    keep_wrong_subject: bool = False
    no_face_as_zero: bool = False
    min_label: float | None = None

    def __post_init__(self) -> None:
        validate_split(self.split)
        if self.min_label is not None and not 0 <= self.min_label <= _MAX_LABEL:
            raise FaceworthError(f"--min-label must be between 0 and {_MAX_LABEL}, not {self.min_label:g}")

    def apply_min_label(self, labels: pa.Table) -> pa.Table:
        """Return the rows that reach `min_label`, and the references, which have no label."""
        if self.min_label is None:
            return labels
        reaches_minimum = labels["label"].to_numpy() >= self.min_label  # False for a null, which becomes NaN
        is_reference = has_value(labels, "role", "reference") & has_value(labels, "status", "ok")
        return labels.filter(reaches_minimum | is_reference)

    def select_quality_rows(self, labels: pa.Table) -> pa.Table:
        """Return the labelled probes that a quality model is trained on."""
        if self.no_face_as_zero:
            labels = _label_faceless_probes(labels)
        excluded_flags = set(UNTRAINABLE_FLAGS)
        if self.keep_wrong_subject:
            excluded_flags -= set(IDENTITY_ERROR_FLAGS)
        has_label = np.asarray(labels["label"].is_valid())
        is_flagged = has_flag(labels, *excluded_flags)
        return self._select_rows(labels, has_label & ~is_flagged)

    def select_recognition_rows(self, labels: pa.Table) -> pa.Table:
        """Return the photos that a recognition model is trained on. It needs a face and a subject, but no label."""
        excluded_flags = {*UNTRAINABLE_FLAGS, "weak_reference"}
        if self.keep_wrong_subject:
            excluded_flags -= {*IDENTITY_ERROR_FLAGS, "weak_reference"}
        has_usable_face = has_value(labels, "status", "ok") | has_value(labels, "status", "no_reference")
        has_subject = np.asarray(labels["subject"].is_valid())
        is_photo = ~find_variants(labels)
        is_flagged = has_flag(labels, *excluded_flags)
        return self._select_rows(labels, has_usable_face & has_subject & is_photo & ~is_flagged)

    def _select_rows(self, labels: pa.Table, mask: np.ndarray) -> pa.Table:
        if self.split:
            mask = mask & has_value(labels, "split", self.split)
        return self.apply_min_label(labels.filter(mask))


def _label_faceless_probes(labels: pa.Table) -> pa.Table:
    """Return `labels` with the label 0 for each probe without a detected face."""
    is_faceless_probe = has_value(labels, "status", "no_face") & has_value(labels, "role", "probe")
    values = pc.if_else(is_faceless_probe, pa.scalar(0, pa.int32()), labels["label"])
    return labels.set_column(labels.column_names.index("label"), "label", values)
