"""faceworth score"""

from collections.abc import Sequence
from typing import Any

from faceworth.commands.job import parse_options
from faceworth.commands.label import run_job
from faceworth.evaluation.training_digest import read_model_digest, write_scored_digest
from faceworth.models.quality_models import resolve_quality_models
from faceworth.schemas.options import Options, PathLike, parse_name_value_pairs
from faceworth.schemas.run import Run
from faceworth.storage.labels import read_run


def score(
    inputs: Any, out: PathLike, *, beam_options: Sequence[str] = (), show_progress: bool = True, **options: Any
) -> Run:
    """Compute the qualities that need no subjects and no references. `read_labels(out)` returns them.

    Args:
        inputs: As for `label`. A directory may be flat, and a manifest needs no subjects.
        out: The output directory.
        beam_options: Beam's own command-line options.
        show_progress: Whether to show a progress bar on stderr.
        **options: The model and runner options of `label`, and `models`: names, and quality models.

    Returns:
        The run's run.json.

    Raises:
        FaceworthError: If an option or an input is invalid, or the job fails. Earlier results in `out` remain.
    """
    parsed_options = parse_options(inputs, out, options | {"command": "score", "report": False})
    run = run_job(parsed_options, beam_options, show_progress)
    if run is None:
        return read_run(out)
    store_training_digests(parsed_options)
    return run


def store_training_digests(options: Options) -> None:
    """Copy each model's digest of its training subjects into the output, for `evaluate --quality`."""
    for spec in resolve_quality_models(parse_name_value_pairs(options.models, "--model")):
        digest = read_model_digest(spec)
        if digest:
            write_scored_digest(options.out, spec.sha256, digest)
