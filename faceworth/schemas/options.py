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
ExportFormat = Literal["sdd-fiqa", "webdataset", "imagefolder", "csv"]
type PathLike = str | os.PathLike[str]

SPLITS = ("train", "validation", "test")
FUSIONS = ("min", "max", "mean")

_MAX_REFERENCES_PER_SUBJECT = 100  # More would hardly change a mean, and multiply the size of the gallery.
_MAX_VARIANTS_PER_PROBE = 32  # Near the number of distinct pairs of a degradation and a severity


@dataclass(frozen=True)
class JobOptions:
    """The options that `faceworth label` and `faceworth score` share. docs/commands.md describes them.

    Raises:
        FaceworthError: If a value is invalid.
    """

    inputs: list[str]
    out: str

    layout: LayoutName = "auto"
    subject: str | None = None
    subject_field: str | None = None

    detector: str | None = None
    aligned: Aligned = "auto"
    comparators: list[str] = field(default_factory=list)
    preprocess: list[str] = field(default_factory=list)
    dropout: list[str] = field(default_factory=list)
    serfiq: SerFiq = "sampled"
    seed: int = 0
    device: Device = "auto"
    precision: Precision = "auto"

    allow_removal: bool = False
    runner: RunnerName = "direct"
    gpu: str | None = None

    def __post_init__(self) -> None:
        validate_choice("--layout", self.layout, get_args(LayoutName))
        validate_choice("--aligned", self.aligned, get_args(Aligned))
        validate_choice("--serfiq", self.serfiq, get_args(SerFiq))
        validate_choice("--precision", self.precision, get_args(Precision))
        validate_runner(self.runner, self.gpu)
        validate_device(self.device)
        validate_seed(self.seed)
        if self.subject is not None:
            _validate_subject_pattern(self.subject)
        if self.detector == "none" and self.aligned == "no":
            raise FaceworthError("--aligned no needs a detector; remove --detector none")

    @property
    def needs_subject_column(self) -> bool:
        """Whether a manifest or a shard must state each sample's subject."""
        return False

    @property
    def needs_images(self) -> bool:
        """Whether an option requires pixels, so that a manifest's embeddings cannot replace them."""
        return False

    @property
    def quality_model_files(self) -> dict[str, str]:
        """The name and the file of each quality model to run."""
        return {}


@dataclass(frozen=True)
class Options(JobOptions):
    """The options of `faceworth label`, under the same names. docs/commands.md describes them.

    Raises:
        FaceworthError: If a value is invalid.
    """

    references: list[str] = field(default_factory=list)
    reference_list: str | None = None
    references_per_subject: int = 3
    allow_copies: bool = False
    corrections: str | None = None

    on_top: list[str] = field(default_factory=list)
    fusion: str = "mean"
    scale: Scale = "anchored"
    min_separation: float = 1.0
    calibration: str | None = None
    augment: int = 0

    write_scores: bool = False
    report: bool = True
    thumbnails: bool = False
    slices: list[str] = field(default_factory=list)

    command: str = field(default="label", init=False)  # A key of run.json

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_choice("--scale", self.scale, get_args(Scale))
        _validate_range("--references-per-subject", self.references_per_subject, 1, _MAX_REFERENCES_PER_SUBJECT)
        _validate_range("--augment", self.augment, 0, _MAX_VARIANTS_PER_PROBE)
        if not math.isfinite(self.min_separation):
            raise FaceworthError("--min-separation must be a finite number")

    @property
    def needs_subject_column(self) -> bool:
        """True, unless `subject` extracts each subject from the sample's id."""
        return not self.subject

    @property
    def needs_images(self) -> bool:
        """Whether degraded variants are requested."""
        return self.augment > 0


@dataclass(frozen=True)
class ScoreOptions(JobOptions):
    """The options of `faceworth score`, under the same names. docs/commands.md describes them.

    Raises:
        FaceworthError: If a value is invalid.
    """

    models: list[str] = field(default_factory=list)

    command: str = field(default="score", init=False)  # A key of run.json

    @property
    def needs_images(self) -> bool:
        """Whether a quality model is requested."""
        return len(self.models) > 0

    @property
    def quality_model_files(self) -> dict[str, str]:
        """The name and the file of each `--model`."""
        return parse_name_value_pairs(self.models, "--model")


def validate_seed(seed: int) -> None:
    """Raise FaceworthError unless every random generator and hash function accepts `seed`."""
    if not (isinstance(seed, numbers.Integral) and 0 <= seed < 2**63):
        raise FaceworthError("--seed must be between 0 and 2^63 - 1")


def validate_device(device: str) -> None:
    """Raise FaceworthError unless `device` is a choice of `--device`."""
    validate_choice("--device", device, get_args(Device))


def validate_runner(runner: str, gpu: str | None = None) -> None:
    """Raise FaceworthError unless `runner` is a choice of `--runner` that supports `gpu`."""
    validate_choice("--runner", runner, get_args(RunnerName))
    if gpu and runner != "dataflow":
        raise FaceworthError("--gpu requires --runner dataflow; on other runners, use --device cuda")


def validate_choice(option: str, value: object, choices: Collection[str]) -> None:
    """Raise FaceworthError unless `value` is among the `choices` of `option`."""
    if value not in choices:
        raise FaceworthError(f"{option} must be one of {', '.join(choices)}, not {value!r}")


def parse_name_value_pairs(values: list[str], option: str) -> dict[str, str]:
    """Split the repeated NAME[=VALUE] arguments of `option`. A bare name has an empty value."""
    pairs = {}
    for text in values:
        name, _, value = text.partition("=")
        if name in pairs:
            raise FaceworthError(f"{option} has the same name twice: {', '.join(values)}")
        pairs[name] = value
    return pairs


def _validate_range(option: str, value: object, minimum: int, maximum: int) -> None:
    if not (isinstance(value, int) and minimum <= value <= maximum):
        raise FaceworthError(f"{option} must be an integer from {minimum} to {maximum}, not {value}")


def _validate_subject_pattern(pattern: str) -> None:
    try:
        group_count = re.compile(pattern).groups
    except re.error as error:
        raise FaceworthError(f"--subject '{pattern}' is invalid: {error}") from None
    if group_count == 0:
        raise FaceworthError(f"--subject '{pattern}' is invalid: it has no group to capture the subject")
