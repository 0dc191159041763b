"""faceworth score"""

from collections.abc import Sequence
from typing import Any

from faceworth.commands.keywords import parse_score_options
from faceworth.commands.label import run_job
from faceworth.evaluation.training_digest import read_model_digest, write_scored_digest
from faceworth.models.quality_models import resolve_quality_models
from faceworth.schemas.options import PathLike, ScoreOptions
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
    run = run_score_job(parse_score_options(inputs, out, options), beam_options, show_progress)
    return run or read_run(out)


def run_score_job(options: ScoreOptions, beam_options: Sequence[str], show_progress: bool) -> Run | None:
    """Run the graph of `score` to its end. Return None if Beam's own --dry_run prevented its submission."""
    run = run_job(options, beam_options, show_progress)
    if run is not None:
        _store_training_digests(options)
    return run


def _store_training_digests(options: ScoreOptions) -> None:
    """Copy each model's digest of its training subjects into the output, for `evaluate --quality`."""
    for spec in resolve_quality_models(options.quality_model_files):
        digest = read_model_digest(spec)
        if digest:
            write_scored_digest(options.out, spec.sha256, digest)
