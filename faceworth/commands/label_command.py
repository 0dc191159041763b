"""Formatting options as a `faceworth label` command line, for the commands that tell the user what to run next."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from faceworth.schemas.options import Options

# Every other option is its field's name with hyphens.
_IRREGULAR_OPTIONS = {"comparators": "--comparator", "slices": "--slice", "report": "--no-report"}


def format_label_command(options: Mapping[str, Any], beam_options: Sequence[str] = ()) -> str:
    """Return the shell command for `options`, without those that have their default value.

    Args:
        options: Values of the fields of `Options`, with at least `inputs` and `out`. Other keys are ignored.
        beam_options: The arguments that follow `--`.
    """
    arguments = ["faceworth", "label"]
    for path in options["inputs"]:
        arguments.append(f"./{path}" if path.startswith("-") else path)
    for name, default in asdict(Options(inputs=[], out="")).items():
        value = options.get(name, default)
        if name != "inputs" and value != default:
            arguments += _format_option(name, value)
    if beam_options:
        arguments += ["--", *beam_options]
    return shlex.join(arguments)


def _format_option(name: str, value: Any) -> list[str]:
    option = _IRREGULAR_OPTIONS.get(name, "--" + name.replace("_", "-"))
    if isinstance(value, bool):
        return [option]
    values = value if isinstance(value, list) else [value]
    arguments = []
    for text in map(str, values):
        if text.startswith("-"):  # As a separate argument, it would be parsed as an option.
            arguments.append(f"{option}={text}")
        else:
            arguments += [option, text]
    return arguments
