"""A job, and the units of work that it is divided into. None contains pixels or embeddings."""

from dataclasses import dataclass
from typing import Any, Literal

from faceworth.schemas.options import JobOptions, Options, SerFiq
from faceworth.schemas.preprocessing import Preprocessing

NumberFormat = Literal["float32", "bfloat16", "float16", "int8"]
FACE_TABLE = "_faces"  # The stored detections. No comparator's name starts with an underscore.
# Of the names of blocks that are not listed images
OTHER_FACES_PREFIX = "other-"
VARIANTS_PREFIX = "variants-"
QUALITY_PREFIX = "quality_"  # Of the name under which a quality model runs among the comparators


@dataclass(frozen=True)
class Input:
    """One INPUT argument, after its format is detected. The field names are keys of run.json."""

    dataset: str
    path: str
    kind: Literal["folder", "manifest", "embeddings", "recordio", "webdataset", "zip", "pairs"]
    layout: str = "folders"
    selects_references: bool = False
    repeats_keys: bool = False  # In its shards, whose names then begin each sample_id
    strips_enclosing_directory: bool = False  # From the names of an archive's members


@dataclass(frozen=True)
class ModelSpec:
    """A detector, comparator, on-top model or quality model. Some kinds have no file."""

    name: str
    kind: Literal["scrfd", "mtcnn", "none", "onnx", "facenet", "lbp", "hog", "given", "on_top", "quality"]
    path: str = ""
    sha256: str = ""
    dropout: float = 0.0
    preprocessing: Preprocessing | None = None  # Only if it is not the default of `kind`
    has_last_layer: bool = True  # Whether it ends in a linear layer, as SER-FIQ requires
    source_path: str = ""  # The user's file, if `path` is a conversion or a copy of it

    @property
    def file_name(self) -> str:
        return self.source_path or self.path

    @property
    def cache_key(self) -> list[str | bool]:
        """All that determines the network."""
        return [self.kind, self.sha256, str(self.preprocessing), self.has_last_layer]


NO_DETECTOR = ModelSpec("detector", "none")


@dataclass(frozen=True)
class InferenceConfig:
    """How the models are to be run. `precision` is that of the comparators that are not in `int8_comparators`."""

    device: Literal["cpu", "cuda"]
    precision: NumberFormat
    serfiq: SerFiq = "sampled"
    seed: int = 0
    int8_comparators: frozenset[str] = frozenset()

    def get_precision(self, comparator_name: str) -> NumberFormat:
        if comparator_name.startswith(QUALITY_PREFIX):  # Its drift in fewer bits is unknown.
            return "float32"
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
        return self.options.out

    @property
    def accelerator(self) -> str | None:
        """The resource hint of the steps that run networks, if the Dataflow runner has made `--gpu` one."""
        return self.options.gpu if (self.options.gpu or "").startswith("type:") else None

    @property
    def comparator_names(self) -> list[str]:
        return [comparator.name for comparator in self.comparators]

    @property
    def has_images(self) -> bool:
        return self.inputs[0].kind != "embeddings"

    @property
    def reads_pcollection(self) -> bool:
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


@dataclass(frozen=True)
class Partition:
    """Up to 16,384 consecutive samples: the unit of scoring, and one file of labels."""

    name: str
    row_count: int
    blocks: tuple[Block, ...] = ()
    source_name: str = ""  # Of the partition whose probes it has variants of, if any

    @classmethod
    def from_block_sizes(cls, name: str, block_sizes: list[tuple[Any, ...]]) -> "Partition":
        """Create a partition from each block's name and row count, and optionally its last two fields."""
        blocks = []
        offset = 0
        for block_name, row_count, *other_fields in block_sizes:
            blocks.append(Block(block_name, name, offset, row_count, (), *other_fields))
            offset += row_count
        return cls(name, offset, tuple(blocks))
