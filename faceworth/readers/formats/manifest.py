"""Manifests: CSV files, Parquet files and lists that name images, contain them, or give their embeddings."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from faceworth.readers.manifests import files
from faceworth.readers.manifests.columns import has_embeddings
from faceworth.readers.manifests.exported_labels import EXPORT_LAYOUT
from faceworth.readers.manifests.shards import find_dataset_directories, has_conflicting_ids, spans_directories
from faceworth.readers.parquet_images import ParquetFormat
from faceworth.readers.reader import InputArgument, Reader, Shard, SubjectOrigin, selects_references
from faceworth.readers.shard_paths import contains_shards, is_shard_range, list_shards
from faceworth.schemas.columns import EMBEDDING_PREFIX, normalize_column_name
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import EMBEDDINGS_KIND, Input, InputSplit, Job, PathRange
from faceworth.schemas.options import JobOptions, parse_name_value_pairs
from faceworth.schemas.skipped_files import SkippedFiles

_PARQUET_SUFFIX = re.compile(r"(?i)\.parquet$")


class _TableReader(Reader):
    """What manifests of images and of embeddings share. Each is one file, or a range or directory of Parquet files."""

    subject_origin = SubjectOrigin.FIELD

    @classmethod
    def find_shards(cls, sources: Sequence[Input]) -> dict[str, Shard]:
        """Return the manifests whose names show that they are parts of a data set, named after its directory."""
        directories_by_path = find_dataset_directories(source.path for source in sources)
        paths_by_directory = defaultdict(list)
        for path, directory in directories_by_path.items():
            paths_by_directory[directory].append(path)
        shards = {}
        for source in sources:
            if source.path not in directories_by_path:
                continue
            directory = directories_by_path[source.path]
            may_repeat_ids = spans_directories(paths_by_directory[directory])
            renamed_source = replace(source, dataset=posixpath.basename(directory), repeats_keys=may_repeat_ids)
            shards[source.path] = Shard(renamed_source, directory)
        return shards

    @classmethod
    def has_repeated_ids(cls, sources: Sequence[Input], options: JobOptions) -> bool:
        """Return whether the first rows of two files conflict. The ids of a run's output are already unique."""
        paths = []
        for source in sources:
            if source.layout != EXPORT_LAYOUT:
                paths.extend(cls(source, options).list_files())
        return has_conflicting_ids(paths, options)

    def list_files(self) -> list[str]:
        """Return the paths of the manifest's files."""
        return list_shards(self.source.path, _PARQUET_SUFFIX)

    def list_rows(
        self, job: Job, split: InputSplit, path_range: PathRange, skipped: SkippedFiles
    ) -> Iterator[pa.Table]:
        """Yield the samples of one file."""
        return files.list_manifest(split, job, skipped)

    def read_first_rows(self) -> pa.Table:
        """Return the first rows of the first file."""
        return files.read_first_rows(self.list_files()[0], self.options)

    def describe_columns(self) -> list[str]:
        """Return notes on the columns of the first file."""
        return files.describe_columns(self.list_files()[0], self.options)


class ManifestReader(_TableReader):
    """Reads a manifest of images. It also detects manifests of embeddings, which differ only in their columns."""

    kind = "manifest"
    archive_format = ParquetFormat(suffixes=(".parquet",))
    has_external_uris = True

    @classmethod
    def detect_file(cls, argument: InputArgument) -> Input | None:
        """Return the input for a range of Parquet files or for any file. Raises FaceworthError if it is no manifest."""
        if is_shard_range(argument.path) and _PARQUET_SUFFIX.search(argument.path):
            return cls._detect_columns(argument, argument.parent_name)
        if argument.is_file:
            return cls._detect_columns(argument, argument.stem)
        return None

    @classmethod
    def detect_directory(cls, argument: InputArgument) -> Input | None:
        """Return the input if the directory contains a Parquet file at any depth."""
        if not contains_shards(argument.path, _PARQUET_SUFFIX):
            return None
        return cls._detect_columns(argument, argument.file_name)

    def split_by_dataset(self, given_name: str) -> list[Input]:
        """Return one input for each data set of a run's output. Any other manifest is one data set.

        Raises:
            FaceworthError: If `given_name` would merge several data sets.
        """
        datasets = files.list_exported_datasets(self.list_files(), self.options)
        if given_name and len(datasets) > 1:
            raise FaceworthError(
                f"{self.source.path} has the data sets {', '.join(datasets)}; pass it without {given_name}="
            )
        if given_name or not datasets:
            return [self.source]
        return [replace(self.source, dataset=name, layout=EXPORT_LAYOUT, repeats_keys=False) for name in datasets]

    @classmethod
    def _detect_columns(cls, argument: InputArgument, default_name: str) -> Input:
        source = argument.create_input(cls.kind, default_name)
        first_rows = cls(source, argument.options).read_first_rows()
        columns = [normalize_column_name(name) for name in first_rows.column_names]
        return describe_manifest(source.dataset, source.path, columns, argument.options)


class EmbeddingsReader(_TableReader):
    """Reads a manifest whose `embedding_<name>` columns replace the images."""

    kind = EMBEDDINGS_KIND


def describe_manifest(dataset: str, path: str, columns: Collection[str], options: JobOptions) -> Input:
    """Return the input for a manifest with these normalised `columns`: one of images, or one of embeddings."""
    if _uses_embeddings(columns, options):
        return Input(dataset, path, EmbeddingsReader.kind, layout="", selects_references=False)
    needs_selection = selects_references(options) and "role" not in columns
    return Input(dataset, path, ManifestReader.kind, layout="", selects_references=needs_selection)


def _uses_embeddings(columns: Collection[str], options: JobOptions) -> bool:
    """Return whether a manifest has embeddings, and either no images or no option that requires them."""
    comparator_files = parse_name_value_pairs(options.comparators, "--comparator")
    if not has_embeddings(columns):
        return False
    if "uri" not in columns:
        return True
    for name, model_file in comparator_files.items():
        if model_file or EMBEDDING_PREFIX + normalize_column_name(name) not in columns:
            return False
    return not options.needs_images
