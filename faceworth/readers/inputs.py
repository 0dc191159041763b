"""Detecting the format of each INPUT, and dividing it into splits."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from faceworth import filesystem
from faceworth.filesystem.directories import walk_files
from faceworth.readers import registry
from faceworth.readers.formats.directory import create_skip_counter
from faceworth.readers.reader import InputArgument, Reader, Shard
from faceworth.readers.shard_paths import is_shard_range
from faceworth.schemas.columns import normalize_column_name, normalize_text
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import Input, InputSplit, Job
from faceworth.schemas.options import JobOptions
from faceworth.schemas.skipped_files import SkippedFiles, SkipReason
from faceworth.storage.labels import find_run

_NAMED_INPUT = re.compile(r"([\w.-]+)=(.+)")


def detect_inputs(options: JobOptions) -> tuple[Input, ...]:
    """Return the format and the data set name of each of `options.inputs`.

    An exported table gives one input for each of its data sets.

    Raises:
        FaceworthError: If an input has no supported format, if unrelated inputs have the same default name, or if
            images are mixed with embeddings.
    """
    arguments = [_parse_argument(text, options) for text in options.inputs]
    detected_sources = [_detect_input(argument) for argument in arguments]
    sources = _assign_datasets(arguments, detected_sources, options)
    if len({source.has_images for source in sources}) > 1:
        raise FaceworthError("images and manifests of embeddings cannot be mixed: their scores are not comparable")
    return _mark_repeated_keys(sources, options)


def split_inputs(job: Job) -> list[InputSplit]:
    """Return the splits of all inputs, in order."""
    splits: list[InputSplit] = []
    for source in job.inputs:
        reader = registry.create_reader(source, job.options)
        for start in reader.list_split_starts():
            splits.append(InputSplit(len(splits), source, start.path, start.first_record))
    return splits


def read_manifest_columns(source: Input, options: JobOptions) -> list[str]:
    """Return the normalised column names of a manifest's first file. Any other input has none."""
    first_rows = registry.create_reader(source, options).read_first_rows()
    if first_rows is None:
        return []
    return [normalize_column_name(name) for name in first_rows.column_names]


def count_unread_files(job: Job) -> dict[str, SkippedFiles]:
    """Return, by data set, the other files of each directory that was passed for its shards or its train.rec."""
    unread_files: dict[str, SkippedFiles] = defaultdict(SkippedFiles)
    argument_paths = {_parse_argument(text, job.options).path for text in job.options.inputs}
    for source in job.inputs:
        reader = registry.create_reader(source, job.options)
        if reader.is_directory:  # Its listing counts all of its files.
            continue
        directory = _find_passed_directory(source, argument_paths)
        if directory is None:
            continue
        read_paths = {*reader.list_files(), *reader.list_auxiliary_files()}
        count_file = create_skip_counter(directory, job.output_directory, unread_files[source.dataset])
        for name, _ in walk_files(directory, on_skip=count_file):
            if f"{directory}/{name}" not in read_paths:
                count_file(SkipReason.NOT_A_SHARD, name)
    return unread_files


def can_strip_enclosing_directory(output_directory: str, dataset: str) -> bool:
    """Return False if the run in `output_directory` has ids of `dataset` that include an archive's enclosing directory.

    With other ids, a rerun would lose that run's embeddings and splits.
    """
    run = find_run(output_directory)
    if run is None:
        return True
    for source in run.sources:
        if source.dataset != normalize_text(dataset):
            continue
        if not source.strips_enclosing_directory and not registry.get_reader_type(source).is_directory:
            return False
    return True


def _parse_argument(text: str, options: JobOptions) -> InputArgument:
    """Split `[NAME=]INPUT`, unless all of `text` is an existing path."""
    name = ""
    path = text
    match = _NAMED_INPUT.fullmatch(text)
    if match and not os.path.exists(text):
        name, path = match.groups()
    can_strip = partial(can_strip_enclosing_directory, options.out)
    return InputArgument(name, filesystem.normalize_path(path), options, can_strip)


def _detect_input(argument: InputArgument) -> Input:
    """Return the input of the first reader that recognises `argument`."""
    for reader_type in registry.READER_TYPES:
        source = reader_type.detect_file(argument)
        if source is not None:
            return source
    for reader_type in registry.READER_TYPES:
        source = reader_type.detect_directory(argument)
        if source is not None:
            return source
    raise _create_no_images_error(argument.path)


def _create_no_images_error(path: str) -> FaceworthError:
    first_file = next(walk_files(path), None)
    if first_file is not None:
        file_name, _ = first_file
        return FaceworthError(f"{path} contains no images; to read a file such as {file_name}, pass that file")
    if not filesystem.is_remote(path) and not os.path.exists(path):
        return FaceworthError(f"{path}: no such file or directory")
    return FaceworthError(f"{path} contains no images")


def _assign_datasets(arguments: Sequence[InputArgument], sources: Sequence[Input], options: JobOptions) -> list[Input]:
    """Return the inputs with their final data set names.

    Inputs may share a data set only if they are in one group: all that the user has named, or the shards of one
    directory. Any other input is a group of its own.
    """
    unnamed_sources = [source for argument, source in zip(arguments, sources, strict=True) if not argument.name]
    shards = _find_shards(unnamed_sources)
    assigned_sources = []
    groups_by_dataset: dict[str, str] = {}
    for index, (argument, source) in enumerate(zip(arguments, sources, strict=True)):
        if argument.name:
            group = "named"
        elif source.path in shards:
            source, group = shards[source.path]
        else:
            group = f"argument {index}"
        for part in registry.create_reader(source, options).split_by_dataset(argument.name):
            dataset = normalize_text(part.dataset)
            first_group = groups_by_dataset.setdefault(dataset, group)
            if first_group != group:
                raise FaceworthError(f"two inputs are both named {dataset}; name them as NAME=INPUT")
            assigned_sources.append(replace(part, dataset=dataset))
    return assigned_sources


def _find_shards(sources: Iterable[Input]) -> dict[str, Shard]:
    shards = {}
    for reader_type, format_sources in _group_by_format(sources).items():
        shards.update(reader_type.find_shards(format_sources))
    return shards


def _group_by_format(sources: Iterable[Input]) -> dict[type[Reader], list[Input]]:
    groups = defaultdict(list)
    for source in sources:
        groups[registry.get_reader_type(source)].append(source)
    return groups


def _mark_repeated_keys(sources: Sequence[Input], options: JobOptions) -> tuple[Input, ...]:
    """Set `repeats_keys` in the inputs of each data set whose shards repeat each other's ids."""
    sources_by_dataset = defaultdict(list)
    for source in sources:
        sources_by_dataset[source.dataset].append(source)
    repeating_datasets = set()
    for dataset, dataset_sources in sources_by_dataset.items():
        for reader_type, format_sources in _group_by_format(dataset_sources).items():
            if reader_type.has_repeated_ids(format_sources, options):
                repeating_datasets.add(dataset)
    marked_sources = []
    for source in sources:
        if source.dataset in repeating_datasets:
            source = replace(source, repeats_keys=True)
        marked_sources.append(source)
    return tuple(marked_sources)


def _find_passed_directory(source: Input, argument_paths: set[str]) -> str | None:
    """Return the directory among `argument_paths` in which `source` was detected, or None if it was passed itself."""
    path = source.path
    if path not in argument_paths:
        path = posixpath.dirname(path)
    if path not in argument_paths or is_shard_range(path) or filesystem.is_file(path):
        return None
    return path
