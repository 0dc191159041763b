"""A job, and the units of work that it is divided into. None contains pixels or embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal

from faceworth.schemas.hardware import Hardware
from faceworth.schemas.options import JobOptions, Options, SerFiq
from faceworth.schemas.preprocessing import Preprocessing

NumberFormat = Literal["float32", "bfloat16", "float16", "int8"]
EMBEDDINGS_KIND = "embeddings"  # The `Input.kind` of a manifest that gives embeddings instead of images
FACE_TABLE = "_faces"  # The stored detections. No comparator's name starts with an underscore.
QUALITY_PREFIX = "quality_"  # Of a quality model's column. Its ModelSpec and its stored table have the same name.


@dataclass(frozen=True)
class Input:
    """One INPUT argument, after its format is detected. The field names are keys of run.json."""

    dataset: str
    path: str
    kind: str  # The `kind` of its Reader. Other code asks that class (readers/registry.py), and never tests this.
    layout: str = "folders"
    selects_references: bool = False
    repeats_keys: bool = False  # In its shards, whose names then begin each sample_id
    strips_enclosing_directory: bool = False  # From the names of an archive's members

    @property
    def has_images(self) -> bool:
        """False if the input gives embeddings instead."""
        return self.kind != EMBEDDINGS_KIND


@dataclass(frozen=True)
class ModelSpec:
    """All that a worker needs to load a detector, a comparator, a quality model or an on-top model.

    `kind` selects the model's handler in `faceworth.models.handlers`. A kind without a file has an empty `path`.
    """

    name: str
    kind: str
    path: str = ""
    sha256: str = ""
    dropout: float = 0.0
    preprocessing: Preprocessing | None = None  # Only if it is not the default of `kind`
    has_last_layer: bool = True  # Whether it ends in a linear layer, as SER-FIQ requires
    source_path: str = ""  # The user's file, if `path` is a conversion or a copy of it

    @property
    def file_name(self) -> str:
        """The path that messages name."""
        return self.source_path or self.path

    @property
    def identity(self) -> str:
        """What two runs compare to decide that they use one model: its hash, or its kind if it has no file."""
        return self.sha256 or self.kind

    @property
    def cache_key(self) -> list[str | bool]:
        """All that determines the network."""
        return [self.kind, self.sha256, str(self.preprocessing), self.has_last_layer]


NO_DETECTOR = ModelSpec("detector", "none")


@dataclass(frozen=True)
class ModelSet:
    """The models that run on images."""

    detector: ModelSpec
    comparators: Sequence[ModelSpec] = ()
    quality_models: Sequence[ModelSpec] = ()

    @property
    def has_detector(self) -> bool:
        """Whether faces are detected. Otherwise every image is an aligned crop or has given landmarks."""
        return self.detector != NO_DETECTOR

    @property
    def crop_models(self) -> list[ModelSpec]:
        """The models that take a face's crop: the comparators, and then the quality models."""
        return [*self.comparators, *self.quality_models]

    @property
    def networks(self) -> list[ModelSpec]:
        """The models that have a file, which a backend compiles."""
        return [spec for spec in (self.detector, *self.crop_models) if spec.path]


@dataclass(frozen=True)
class InferenceConfig:
    """How the models are to be run. `precision` is that of the comparators that are not in `int8_comparators`."""

    device: Literal["cpu", "cuda"]
    precision: NumberFormat
    serfiq: SerFiq = "sampled"
    seed: int = 0
    int8_comparators: frozenset[str] = frozenset()

    def get_precision(self, comparator_name: str) -> NumberFormat:
        """Return the planned precision of a comparator."""
        return "int8" if comparator_name in self.int8_comparators else self.precision


@dataclass(frozen=True)
class Runtime:
    """The backend and precision that a model actually ran in."""

    backend: str
    precision: str


@dataclass(frozen=True)
class Job:
    """One run's options, with its inputs detected and its models resolved.

    A job that reads a PCollection has one input, whose `path` is the base directory of relative URIs. Its
    `comparators` stay empty until the PCollection's columns are known, unless the options name a model.
    """

    id: str
    work_directory: str
    options: JobOptions
    inputs: tuple[Input, ...]
    reference_list_path: str | None = None  # Readable by the workers
    detector: ModelSpec = NO_DETECTOR
    comparators: tuple[ModelSpec, ...] = ()
    quality_models: tuple[ModelSpec, ...] = ()
    on_top: tuple[ModelSpec, ...] = ()
    corrections_path: str | None = None  # Readable by the workers

    @property
    def has_labels(self) -> bool:
        """Whether this is a job of `label`, and not of `score`."""
        return isinstance(self.options, Options)

    @property
    def label_options(self) -> Options:
        """The options, for the steps that only `label` runs."""
        assert isinstance(self.options, Options)
        return self.options

    @property
    def writes_report(self) -> bool:
        """Whether the output includes report.html."""
        return self.has_labels and self.label_options.report

    @property
    def calibration_directory(self) -> str | None:
        """The output directory of the run that `--calibration` names."""
        return self.label_options.calibration if self.has_labels else None

    @property
    def output_directory(self) -> str:
        """The directory of `--out`."""
        return self.options.out

    @property
    def accelerator(self) -> str | None:
        """The resource hint of the steps that run networks, if the Dataflow runner has made `--gpu` one."""
        return Hardware(self.options.device, self.options.gpu).accelerator

    @property
    def models(self) -> ModelSet:
        """The models that run on the images."""
        return ModelSet(self.detector, self.comparators, self.quality_models)

    @property
    def has_detector(self) -> bool:
        """Whether faces are detected."""
        return self.models.has_detector

    @property
    def comparator_names(self) -> list[str]:
        """The comparators, in the order of their concatenated embeddings."""
        return [spec.name for spec in self.comparators]

    @property
    def quality_model_names(self) -> list[str]:
        """The quality models, each named as its column and its stored table are."""
        return [spec.name for spec in self.quality_models]

    @property
    def has_images(self) -> bool:
        """False if the inputs give embeddings instead. All inputs of a job agree in this."""
        return self.inputs[0].has_images

    @property
    def reads_pcollection(self) -> bool:
        """Whether the samples come from a PCollection of the user's own pipeline."""
        return not self.options.inputs


@dataclass(frozen=True)
class InputSplit:
    """A directory, manifest or tar file, or a range of a RecordIO file. No partition spans two splits."""

    index: int
    source: Input
    path: str
    first_record: int = 0


@dataclass(frozen=True)
class PathRange:
    """The files below a directory from the subdirectory `start` up to `stop`, in listing order. Empty is unbounded."""

    start: str = ""
    stop: str = ""


class PartitionKind(StrEnum):
    """What the rows of a partition and of its blocks are. The value begins the name of each stored block."""

    IMAGES = ""  # The listed images
    VARIANTS = "variants-"  # Degraded variants of the probes of another partition
    OTHER_FACES = "other-"  # The faces of group photos besides the primary one

    def format_block_name(self, fingerprint: str) -> str:
        """Return the name under which a block of this kind is stored."""
        return self.value + fingerprint

    def has_block_name(self, block_name: str) -> bool:
        """Return whether a stored block, of which only the name is known, is of this kind."""
        return block_name[: block_name.find("-") + 1] == self.value


@dataclass(frozen=True)
class Block:
    """Consecutive samples of one partition that are embedded and stored together: a few hundred images."""

    name: str  # A fingerprint that changes when any of its images does
    partition_name: str
    offset: int
    row_count: int
    reusable_blocks: tuple[str, ...] = ()  # Stale blocks that contain some of its samples
    other_faces: str = ""  # The name of a block with the other faces of its group photos, if any were tried
    replaced_rows: tuple[tuple[int, int], ...] = ()  # (row, the row of `other_faces` that shows its subject)
    kind: PartitionKind = PartitionKind.IMAGES


@dataclass(frozen=True)
class Partition:
    """Up to 16,384 consecutive samples: the unit of scoring, and one file of labels."""

    name: str
    row_count: int
    blocks: tuple[Block, ...] = ()
    source_name: str = ""  # Of the partition whose probes it has variants of, if any
    kind: PartitionKind = PartitionKind.IMAGES

    @classmethod
    def from_block_sizes(
        cls, name: str, block_sizes: list[tuple[Any, ...]], kind: PartitionKind = PartitionKind.IMAGES
    ) -> "Partition":
        """Create a partition from each block's name and row count, and optionally its fields on other faces."""
        blocks = []
        offset = 0
        for block_name, row_count, *other_fields in block_sizes:
            other_faces, replaced_rows = other_fields or ("", ())
            blocks.append(Block(block_name, name, offset, row_count, (), other_faces, replaced_rows, kind))
            offset += row_count
        return cls(name, offset, tuple(blocks), kind=kind)
