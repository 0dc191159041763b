"""Choosing the recognition network that a quality model is built on."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from faceworth import filesystem
from faceworth.models.files import hash_file
from faceworth.models.handlers import get_comparator_handler
from faceworth.models.specs import resolve_comparator
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import ModelSpec
from faceworth.schemas.options import PathLike, parse_name_value_pairs
from faceworth.schemas.run import Run


@dataclass(frozen=True)
class _Candidate:
    """A run's comparator that can be a backbone."""

    name: str
    path: str  # Empty for the default weights
    sha256: str
    convention: str | None  # Its input convention in that run


def resolve_backbone(file: PathLike | None, runs: Sequence[Run]) -> ModelSpec:
    """Return the network in `file`, or else the first ONNX comparator of `runs`.

    A comparator of the runs keeps the input convention that it had there.

    Raises:
        FaceworthError: If there is no such network, or its file is missing or has changed since the run.
    """
    candidates = _list_candidates(runs)
    if file:
        _, sha256 = hash_file(file)
        conventions = {candidate.sha256: candidate.convention for candidate in candidates}
        return resolve_comparator("backbone", os.fspath(file), None, conventions.get(sha256))
    if not candidates:
        raise FaceworthError("the runs have no ONNX comparator to build on; pass --backbone FILE.onnx")
    first = candidates[0]
    if first.path and not filesystem.is_file(filesystem.normalize_path(first.path)):
        raise FaceworthError(
            f"{first.path}, the comparator {first.name} of the run, is missing; pass it as --backbone FILE"
        )
    spec = resolve_comparator(first.name, first.path, None, first.convention)
    if spec.sha256 != first.sha256:
        raise FaceworthError(f"{spec.file_name} has changed since the run; to use it anyway, pass it as --backbone")
    return spec


def _list_candidates(runs: Sequence[Run]) -> list[_Candidate]:
    candidates = []
    for run in runs:
        paths = parse_name_value_pairs(run.options["comparators"], "--comparator")
        for name, comparator in run.comparators.items():
            if get_comparator_handler(comparator["kind"]).can_be_backbone:
                path = paths.get(name, "")
                candidates.append(_Candidate(name, path, comparator["sha256"], comparator.get("preprocess")))
    return candidates
