"""The user's options for a run."""

import math
import numbers
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal, get_args

from faceworth.schemas.errors import FaceworthError

Scale = Literal["anchored", "sigmoid", "minmax"]
Device = Literal["auto", "cpu", "cuda"]
Precision = Literal["auto", "float32", "int8"]
SerFiq = Literal["sampled", "expected"]
RunnerName = Literal["direct", "flink", "dataflow"]
LayoutName = Literal["auto", "folders", "feret", "frgc", "meds", "multipie", "vggface2"]
Aligned = Literal["auto", "yes", "no"]
ExportFormat = Literal["sdd-fiqa", "webdataset", "csv"]
type PathLike = str | os.PathLike[str]

FUSIONS = ("min", "max", "mean")

_RANGES = {"references_per_subject": (1, 100), "augment": (0, 32)}
_CHOICES = {
    "scale": Scale,
    "device": Device,
    "precision": Precision,
    "serfiq": SerFiq,
    "runner": RunnerName,
    "layout": LayoutName,
    "aligned": Aligned,
}


@dataclass(frozen=True)
class Options:
    """The options of `faceworth label` and `faceworth score`, under the same names. docs/commands.md describes them.

    Raises:
        FaceworthError: If a value is invalid.
    """

    inputs: list[str]
    out: str

    layout: LayoutName = "auto"
    subject: str | None = None
    subject_field: str | None = None
    references: list[str] = field(default_factory=list)
    reference_list: str | None = None
    references_per_subject: int = 3
    allow_copies: bool = False

    detector: str | None = None
    aligned: Aligned = "auto"
    comparators: list[str] = field(default_factory=list)
    preprocess: list[str] = field(default_factory=list)
    dropout: list[str] = field(default_factory=list)
    on_top: list[str] = field(default_factory=list)
    models: list[str] = field(default_factory=list)
    serfiq: SerFiq = "sampled"
    seed: int = 0
    device: Device = "auto"
    precision: Precision = "auto"

    fusion: str = "mean"
    scale: Scale = "anchored"
    min_separation: float = 1.0
    calibration: str | None = None
    augment: int = 0

    write_scores: bool = False
    report: bool = True
    thumbnails: bool = False
    slices: list[str] = field(default_factory=list)
    allow_removal: bool = False
    runner: RunnerName = "direct"
    gpu: str | None = None
    command: Literal["label", "score"] = "label"

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            validate_choice(f"--{name}", getattr(self, name), get_args(choices))
        if self.gpu and self.runner != "dataflow":
            raise FaceworthError("--gpu requires --runner dataflow; on other runners, use --device cuda")
        if self.detector == "none" and self.aligned == "no":
            raise FaceworthError("--aligned no needs a detector; remove --detector none")
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if not (isinstance(value, int) and low <= value <= high):
                raise FaceworthError(f"--{name.replace('_', '-')} must be an integer from {low} to {high}, not {value}")
        if self.command == "label" and self.models:
            raise FaceworthError("--model is an option of `faceworth score`, `evaluate` and `report`")
        validate_seed(self.seed)
        if not math.isfinite(self.min_separation):
            raise FaceworthError("--min-separation must be a finite number")
        try:
            if self.subject is not None and not re.compile(self.subject).groups:
                raise re.error("it has no group to capture the subject")
        except re.error as error:
            raise FaceworthError(f"--subject '{self.subject}' is invalid: {error}") from None

    @property
    def needs_subject_column(self) -> bool:
        """Whether a manifest or a shard must state each sample's subject."""
        return self.command == "label" and not self.subject


def validate_seed(seed: int) -> None:
    """Raise FaceworthError unless every random generator and hash function accepts `seed`."""
    if not (isinstance(seed, numbers.Integral) and 0 <= seed < 2**63):
        raise FaceworthError("--seed must be between 0 and 2^63 - 1")


def validate_device(device: str) -> None:
    """Raise FaceworthError unless `device` is a choice of `--device`."""
    validate_choice("--device", device, get_args(Device))


def validate_choice(option: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise FaceworthError(f"{option} must be one of {', '.join(choices)}, not {value!r}")


def parse_name_value_pairs(values: list[str], option: str) -> dict[str, str]:
    """Split the repeated NAME[=VALUE] arguments of `option`. A bare name has an empty value."""
    pairs = {name: value for name, _, value in (text.partition("=") for text in values)}
    if len(pairs) < len(values):
        raise FaceworthError(f"{option} has the same name twice: {', '.join(values)}")
    return pairs
