"""faceworth score"""

from collections.abc import Sequence
from typing import Any

from faceworth.commands.label import label
from faceworth.schemas.options import PathLike
from faceworth.schemas.run import Run


def score(
    inputs: Any, out: PathLike, *, beam_options: Sequence[str] = (), show_progress: bool = True, **options: Any
) -> Run:
    """Compute the qualities that need no subjects and no references. `read_labels(out)` returns them.

    Args:
        inputs: As for `label`. A directory may be flat, and a manifest needs no subjects.
        out: The output directory.
        beam_options: Beam's own command-line options.
        show_progress: Whether to show a progress bar on stderr.
        **options: The model and runner options of `label`, and `models`: names, and files from `train`.

    Returns:
        The run's run.json.

    Raises:
        FaceworthError: If an option or an input is invalid, or the job fails. Earlier results in `out` remain.
    """
    return label(
        inputs, out, beam_options=beam_options, show_progress=show_progress, **options, command="score", report=False
    )
