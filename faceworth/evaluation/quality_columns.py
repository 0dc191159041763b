"""The columns of a run that are quality measures."""

from faceworth.schemas.columns import STORED_QUALITIES
from faceworth.schemas.job import QUALITY_PREFIX
from faceworth.schemas.options import FUSIONS
from faceworth.schemas.run import Run

# These are computed from the scores of the very pairs that a quality is ranked on.
CIRCULAR_COLUMNS = ("pooled_label", "subject_similarity")


def list_quality_columns(run: Run) -> list[str]:
    """Return the run's columns that an evaluation ranks. Some may be null."""
    utilities = [*(f"utility_{name}" for name in run.comparators), *(f"utility_score_{name}" for name in FUSIONS)]
    stored_qualities = STORED_QUALITIES if run.format_version > 1 else STORED_QUALITIES[:1]
    return [
        *(utilities if run.has_labels else ()),
        *(f"{quality}_{name}" for quality in stored_qualities for name in run.comparators),
        *(f"serfiq_on_top_{name}" for name in run.on_top),
        *(QUALITY_PREFIX + name for name in run.models),
    ]
