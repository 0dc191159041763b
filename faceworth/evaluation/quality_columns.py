"""The columns of a run that are quality measures."""

from faceworth.schemas.columns import STORED_QUALITIES
from faceworth.schemas.job import QUALITY_PREFIX
from faceworth.schemas.options import FUSIONS
from faceworth.schemas.run import Run

UTILITY_PREFIX = "utility_"  # Of the qualities that need the subject's references
SERFIQ_PREFIX = "serfiq_"
# These are computed from the scores of the very pairs that a quality is ranked on.
CIRCULAR_COLUMNS = ("pooled_label", "subject_similarity")


def list_quality_columns(run: Run) -> list[str]:
    """Return the run's columns that an evaluation ranks. Some may be null."""
    columns = []
    if run.has_labels:
        columns += [f"{UTILITY_PREFIX}{comparator}" for comparator in run.comparators]
        columns += [f"{UTILITY_PREFIX}score_{fusion}" for fusion in FUSIONS]
    stored_qualities = STORED_QUALITIES if run.format_version > 1 else ("serfiq",)
    for quality in stored_qualities:
        columns += [f"{quality}_{comparator}" for comparator in run.comparators]
    columns += [f"{SERFIQ_PREFIX}on_top_{comparator}" for comparator in run.on_top]
    columns += [f"{QUALITY_PREFIX}{model}" for model in run.models]
    return columns
