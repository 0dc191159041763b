"""The interface that every input format implements."""

import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from functools import cached_property
from typing import ClassVar, NamedTuple

import pyarrow as pa

from faceworth import filesystem
from faceworth.readers.archives import ArchiveFormat
from faceworth.schemas.job import Input, InputSplit, Job, PathRange
from faceworth.schemas.options import JobOptions, Options
from faceworth.schemas.skipped_files import SkippedFiles

NO_SUBJECT_LABELS = ("-1", "-1.0")  # Hugging Face's label of an unlabelled row, and scikit-learn's of noise


@dataclass(frozen=True)
class InputArgument:
    """One `[NAME=]INPUT` argument whose format is to be detected."""

    name: str  # Empty unless the user has given one
    path: str
    options: JobOptions
    can_strip_enclosing_directory: Callable[[str], bool]  # Receives the name of a data set

    @cached_property
    def is_file(self) -> bool:
        """Whether `path` is an existing file. Test the suffix first, because this may send a request."""
        return filesystem.is_file(self.path)

    @property
    def file_name(self) -> str:
        """The last component of `path`."""
        return posixpath.basename(self.path)

    @property
    def stem(self) -> str:
        """`file_name` without its last suffix."""
        return posixpath.splitext(self.file_name)[0]

    @property
    def parent_name(self) -> str:
        """The name of the directory that contains `path`."""
        return posixpath.basename(posixpath.dirname(self.path))

    def is_file_with_suffix(self, suffix: str) -> bool:
        """Return whether `path` is an existing file that ends in the lower-case `suffix`, in any letter case."""
        return self.path.lower().endswith(suffix) and self.is_file

    def create_input(self, kind: str, default_name: str) -> Input:
        """Return this argument as an input of `kind`. Its data set is `default_name`, unless the user has named it."""
        dataset = self.name or default_name
        return Input(dataset, self.path, kind, layout="", selects_references=selects_references(self.options))


class SubjectOrigin(Flag):
    """Where a format takes its subjects from, unless `--subject` is set."""

    DIRECTORY = auto()  # The image's path
    FIELD = auto()  # A named column or field, which `--subject-field` can select
    RECORD = auto()  # A value that the format defines


class Shard(NamedTuple):
    """An input that shares its data set with the other shards of `dataset_directory`."""

    source: Input
    dataset_directory: str


class SplitStart(NamedTuple):
    """Where an `InputSplit` begins."""

    path: str
    first_record: int = 0


class Reader(ABC):
    """Lists the samples of one input.

    A format sets `kind`, and implements `list_rows` and one of the two `detect_` methods. The other members have
    defaults that suit a single file. `list_rows` is called from several threads at once.
    """

    kind: ClassVar[str]  # Identifies the format in `Input.kind` and in run.json, so it must never change.
    archive_format: ClassVar[ArchiveFormat | None] = None  # Reads the images that are inside the format's files
    subject_origin: ClassVar[SubjectOrigin] = SubjectOrigin.RECORD
    is_directory: ClassVar[bool] = False  # Whether each sample is the file `<Input.path>/<sample_id>`
    has_external_uris: ClassVar[bool] = False  # Whether the user writes the URIs, which may then be on any storage
    has_pairs: ClassVar[bool] = False  # Whether consecutive samples are the pairs of a verification protocol
    stores_crops: ClassVar[bool] = False  # Whether it needs no detector, if `sample_crop_uris` have the aligned size

    def __init__(self, source: Input, options: JobOptions) -> None:
        self.source = source
        self.options = options

    @classmethod
    def detect_file(cls, argument: InputArgument) -> Input | None:
        """Return the input if `argument` names a file or a range of shards in this format, or else None."""
        return None

    @classmethod
    def detect_directory(cls, argument: InputArgument) -> Input | None:
        """Return the input if the directory `argument` contains this format, or else None."""
        return None

    @classmethod
    def find_shards(cls, sources: Sequence[Input]) -> dict[str, Shard]:
        """Return, by path, those of the unnamed `sources` that may share a data set with others."""
        return {}

    @classmethod
    def has_repeated_ids(cls, sources: Sequence[Input], options: JobOptions) -> bool:
        """Return whether the files of one data set's `sources` give different samples the same id."""
        return False

    @abstractmethod
    def list_rows(
        self, job: Job, split: InputSplit, path_range: PathRange, skipped: SkippedFiles
    ) -> Iterator[pa.Table]:
        """Yield the samples of `split` within `path_range`, and count in `skipped` what becomes no sample.

        A table has `sample_id`, `uri` and `subject`. It may have `change_token`, `error`, `box`, `landmarks`,
        `is_reference` and `is_candidate` (see SAMPLE_SCHEMA), and pass-through columns with EXTRA_PREFIX.
        """

    def split_by_dataset(self, given_name: str) -> list[Input]:
        """Return one input for each data set in this one. `given_name` is the user's NAME, or empty."""
        return [self.source]

    def list_files(self) -> list[str]:
        """Return the paths from which the samples are listed, in order."""
        return [self.source.path]

    def list_auxiliary_files(self) -> list[str]:
        """Return the other files that belong to the input, such as an index."""
        return []

    def list_split_starts(self) -> list[SplitStart]:
        """Return the start of each split, in order. No partition spans two splits."""
        return [SplitStart(path) for path in self.list_files()]

    @classmethod
    def list_path_ranges(cls, split: InputSplit) -> list[PathRange]:
        """Return the parts of `split` that can be listed in parallel, in order."""
        return [PathRange()]

    def read_first_rows(self) -> pa.Table | None:
        """Return the first rows of the user's table under the standard column names, or None if there is no table."""
        return None

    def describe_columns(self) -> list[str]:
        """Return notes on how the user's columns are interpreted."""
        return []

    def sample_crop_uris(self) -> list[str]:
        """Return the images whose size confirms `stores_crops`. It is empty if the format has nothing but crops."""
        return []


def selects_references(options: JobOptions) -> bool:
    """Return whether references are selected automatically, because no option names them."""
    if not isinstance(options, Options):
        return True
    return not options.references and not options.reference_list
