"""Converting the keywords of `label`, `score` and `open_job` to their options."""

import os
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from faceworth import filesystem
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.options import JobOptions, Options, PathLike, ScoreOptions

_REPEATABLE_OPTIONS = ("inputs", "references", "comparators", "preprocess", "dropout", "on_top", "models", "slices")
_PATH_OPTIONS = ("out", "reference_list", "calibration", "corrections")


def parse_options(inputs: Any, output_directory: PathLike, keywords: Mapping[str, Any]) -> Options:
    """Return the options of `label`. A repeatable option is one value, a list, or a mapping from names."""
    return _create_options(Options, {**keywords, "inputs": inputs, "out": output_directory})


def parse_score_options(inputs: Any, output_directory: PathLike, keywords: Mapping[str, Any]) -> ScoreOptions:
    """Return the options of `score`. A repeatable option is one value, a list, or a mapping from names."""
    return _create_options(ScoreOptions, {**keywords, "inputs": inputs, "out": output_directory})


def _create_options[T: JobOptions](options_type: type[T], keywords: Mapping[str, Any]) -> T:
    known_names = {field.name for field in fields(options_type) if field.init}
    unknown_names = keywords.keys() - known_names
    if unknown_names:
        raise FaceworthError(f"{min(unknown_names)} is not among the options {', '.join(sorted(known_names))}")
    return options_type(**{name: _convert_value(name, value) for name, value in keywords.items()})


def _convert_value(name: str, value: Any) -> Any:
    if name in _REPEATABLE_OPTIONS:
        return _list_arguments(value)
    if name in _PATH_OPTIONS and value is not None:
        return filesystem.normalize_path(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value


def _list_arguments(value: Any) -> list[str]:
    """Return `value` as the arguments of a repeated command-line option."""
    if isinstance(value, Mapping):
        return [f"{name}={item}" if item else name for name, item in value.items()]
    if isinstance(value, str | os.PathLike):
        return [str(value)]
    return [str(item) for item in value or []]
