"""Beam's own options, which follow `--` on the command line."""

from collections.abc import Sequence
from typing import Any

from apache_beam.options.pipeline_options import PipelineOptions

from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.options import RunnerName

_SECRET_OPTIONS = frozenset({"s3_secret_access_key", "s3_session_token", "azure_connection_string"})


def parse_beam_options(arguments: Sequence[str], runner_name: RunnerName) -> PipelineOptions:
    """Return the options in `arguments`. Raises FaceworthError for one that is unknown or does not suit the runner."""
    options = PipelineOptions(list(arguments))
    values = options.get_all_options(drop_default=True, retain_unknown_options=True)
    known_names = set(PipelineOptions([]).get_all_options())
    unknown_names = set(values) - known_names
    if unknown_names and runner_name != "flink":  # Flink's runner has Java options that Python does not declare.
        raise FaceworthError(f"Beam has no option --{min(unknown_names)}; faceworth's own options must precede --")
    if "runner" in values:
        raise FaceworthError("choose the runner before --, with --runner direct, flink or dataflow")
    if values.get("streaming"):
        raise FaceworthError("faceworth runs only batch jobs; remove --streaming")
    secret_names = _SECRET_OPTIONS.intersection(values)
    if secret_names and runner_name != "direct":
        raise FaceworthError(f"the runner would log --{min(secret_names)}; set credentials in the environment")
    return options


def set_defaults(view: PipelineOptions, **defaults: Any) -> None:
    """Set those options of `view` that the user has not set, not even to Beam's default."""
    user_flags = {flag.partition("=")[0] for flag in view._flags}
    changed_values = view.get_all_options(drop_default=True)
    for name, value in defaults.items():
        if name not in changed_values and f"--{name}" not in user_flags:
            setattr(view, name, value)
