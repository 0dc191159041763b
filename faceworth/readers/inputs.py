"""Detecting the format of each INPUT, and dividing it into splits."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from braceexpand import braceexpand

from faceworth import filesystem
from faceworth.filesystem.directories import walk_files
from faceworth.readers import recordio
from faceworth.readers.directory import create_skip_counter, list_image_files, select_samples
from faceworth.readers.enclosing_directory import can_strip_enclosing_directory
from faceworth.readers.exported_labels import EXPORT_LAYOUT
from faceworth.readers.layouts import detect_layout, is_image_name
from faceworth.readers.manifest import list_exported_datasets, read_first_rows
from faceworth.readers.manifest_shards import find_dataset_directories, has_repeated_ids, spans_directories
from faceworth.readers.samples import match_subjects
from faceworth.readers.webdataset import has_repeated_keys, match_tar_suffix
from faceworth.schemas.columns import EMBEDDING_PREFIX, is_embedding_column, normalize_column_name, normalize_text
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import Input, InputSplit, Job, PathRange
from faceworth.schemas.options import JobOptions, Options, parse_name_value_pairs
from faceworth.schemas.skipped_files import SkippedFiles, SkipReason

_SHARD_RANGE = re.compile(r"\{\d+\.\.\d+\}")
_match_parquet_suffix = re.compile(r"(?i)\.parquet$").search
_MANIFEST_KINDS = ("manifest", "embeddings")
_LAYOUT_SAMPLE_SIZE = 500


def detect_inputs(options: JobOptions) -> tuple[Input, ...]:
    """Return the format and data set name of each of `options.inputs`. An export gives one for each data set."""
    arguments = list(map(_parse_argument, options.inputs))
    sources = [_detect_input(name, path, options) for name, path in arguments]
    unnamed_sources = [source for (name, _), source in zip(arguments, sources, strict=True) if not name]
    manifest_directories = find_dataset_directories(s.path for s in unnamed_sources if s.kind in _MANIFEST_KINDS)
    inputs: list[Input] = []
    # Inputs may share a data set if the user named them alike, or if they are shards in one directory.
    origins_by_dataset: dict[str, str] = {}
    for index, ((name, _), source) in enumerate(zip(arguments, sources, strict=True)):
        if name:
            origin = ""
        elif source.path in manifest_directories:
            origin = manifest_directories[source.path]
            siblings = [path for path, directory in manifest_directories.items() if directory == origin]
            source = replace(source, dataset=posixpath.basename(origin), repeats_keys=spans_directories(siblings))
        else:
            origin = posixpath.dirname(source.path) if match_tar_suffix(source.path) else str(index)
        for part in _split_export(source, name, options):
            dataset = normalize_text(part.dataset)
            if origins_by_dataset.setdefault(dataset, origin) != origin:
                raise FaceworthError(f"two inputs are both named {dataset}; name them as NAME=INPUT")
            inputs.append(replace(part, dataset=dataset))
    if len({source.kind == "embeddings" for source in inputs}) > 1:
        raise FaceworthError("images and manifests of embeddings cannot be mixed: their scores are not comparable")
    return _mark_repeated_keys(inputs, options)


def describe_manifest(dataset: str, path: str, columns: Collection[str], options: JobOptions) -> Input:
    """Return the input for a manifest with these normalised `columns`: one of images, or one of embeddings."""
    requested = parse_name_value_pairs(options.comparators, "--comparator")
    covers_comparators = all(
        EMBEDDING_PREFIX + normalize_column_name(name) in columns and not file for name, file in requested.items()
    )
    has_embeddings = any(map(is_embedding_column, columns))
    if has_embeddings and ("uri" not in columns or (covers_comparators and not options.needs_images)):
        return Input(dataset, path, "embeddings", "", selects_references=False)
    return Input(dataset, path, "manifest", "", _selects_references(options) and "role" not in columns)


def read_manifest_columns(source: Input, options: JobOptions) -> list[str]:
    """Return the normalised names of the columns of a manifest's first file."""
    return list(map(normalize_column_name, read_first_rows(list_shards(source)[0], options).column_names))


def list_shards(source: Input) -> list[str]:
    """Return the files of a manifest or a WebDataset, which may be a directory or a range of shards."""
    if _is_shard_range(source.path):
        return list(braceexpand(source.path))
    if filesystem.is_file(source.path):
        return [source.path]
    shards = walk_files(source.path, match_tar_suffix if source.kind == "webdataset" else _match_parquet_suffix)
    return [f"{source.path}/{shard}" for shard, _ in shards] or [source.path]


def split_inputs(job: Job) -> list[InputSplit]:
    """Return the splits of all inputs, in order."""
    splits = ((source, *location) for source in job.inputs for location in _split_input(source))
    return [InputSplit(index, *split) for index, split in enumerate(splits)]


def count_unread_files(job: Job) -> dict[str, SkippedFiles]:
    """Return, by data set, the other files of each directory that was passed for its shards or its train.rec."""
    unread_files: dict[str, SkippedFiles] = defaultdict(SkippedFiles)
    arguments = {_parse_argument(argument)[1] for argument in job.options.inputs}
    for source in job.inputs:
        directory = source.path if source.path in arguments else posixpath.dirname(source.path)
        if source.kind == "folder" or directory not in arguments or _is_shard_range(directory):
            continue
        if not filesystem.is_file(directory):
            read_paths = {*list_shards(source), f"{directory}/train.idx"}
            count_file = create_skip_counter(directory, job.output_directory, unread_files[source.dataset])
            for name, _ in walk_files(directory, on_skip=count_file):
                if f"{directory}/{name}" not in read_paths:
                    count_file(SkipReason.NOT_A_SHARD, name)
    return unread_files


def _split_export(source: Input, name: str, options: JobOptions) -> list[Input]:
    """Return an input for each data set of a run's output, unless the user gave it a `name`; or else `source`."""
    datasets = list_exported_datasets(list_shards(source), options) if source.kind == "manifest" else []
    if name and len(datasets) > 1:
        raise FaceworthError(f"{source.path} has the data sets {', '.join(datasets)}; pass it without {name}=")
    if name or not datasets:
        return [source]
    return [replace(source, dataset=dataset, layout=EXPORT_LAYOUT, repeats_keys=False) for dataset in datasets]


def _mark_repeated_keys(inputs: list[Input], options: JobOptions) -> tuple[Input, ...]:
    """Set `repeats_keys` in the inputs of each data set whose shards repeat each other's ids."""
    tar_paths: dict[str, list[str]] = defaultdict(list)
    manifest_paths: dict[str, list[str]] = defaultdict(list)
    for source in inputs:
        if source.kind == "webdataset":
            tar_paths[source.dataset] += list_shards(source)
        elif source.kind in _MANIFEST_KINDS and source.layout != EXPORT_LAYOUT:
            manifest_paths[source.dataset] += list_shards(source)
    datasets = {dataset for dataset, paths in tar_paths.items() if has_repeated_keys(paths)}
    datasets |= {dataset for dataset, paths in manifest_paths.items() if has_repeated_ids(paths, options)}
    return tuple(replace(source, repeats_keys=True) if source.dataset in datasets else source for source in inputs)


def _parse_argument(argument: str) -> tuple[str, str]:
    """Return the name, which may be empty, and the normalised path of `[NAME=]INPUT`."""
    match = re.fullmatch(r"([\w.-]+)=(.+)", argument)
    if match and not os.path.exists(argument):
        return match[1], filesystem.normalize_path(match[2])
    return "", filesystem.normalize_path(argument)


def _is_shard_range(path: str) -> bool:
    return bool(_SHARD_RANGE.search(path)) and not os.path.isfile(path)


def _selects_references(options: JobOptions) -> bool:
    return not (isinstance(options, Options) and (options.references or options.reference_list))


def _detect_input(name: str, path: str, options: JobOptions) -> Input:
    directory, file_name = posixpath.split(path)
    directory_name = posixpath.basename(directory)
    selects_references = _selects_references(options)
    if _is_shard_range(path) and _match_parquet_suffix(path):
        return _detect_manifest(name or directory_name, path, options)
    suffix = match_tar_suffix(file_name)
    if suffix and not os.path.isdir(path):
        stem = file_name[: suffix.start()]
        is_numbered = re.search(r"[\d}]$", stem)
        shard = Input(name or (directory_name if is_numbered else stem), path, "webdataset", "", selects_references)
        return shard if is_numbered else _describe_whole_archive(shard, options)
    if not filesystem.is_file(path):
        return _detect_directory(name or file_name, path, options)
    if path.lower().endswith(".rec"):
        recordio.sample_records(path)
        default_name = directory_name if file_name == "train.rec" else file_name[:-4]
        return Input(name or default_name, path, "recordio", "", selects_references)
    if is_image_name(path):
        raise FaceworthError(f"{path} is a single image; pass a directory of images")
    dataset = name or posixpath.splitext(file_name)[0]
    if path.lower().endswith(".bin"):
        return Input(dataset, path, "pairs", "", selects_references)
    if not path.lower().endswith(".zip"):
        return _detect_manifest(dataset, path, options)
    if source := _detect_layout(_describe_whole_archive(Input(dataset, path, "zip"), options), options):
        return source
    raise FaceworthError(f"{path} contains no images; if it has other archives or a manifest, extract it")


def _describe_whole_archive(source: Input, options: JobOptions) -> Input:
    return replace(source, strips_enclosing_directory=can_strip_enclosing_directory(source.dataset, options.out))


def _detect_manifest(dataset: str, path: str, options: JobOptions) -> Input:
    return describe_manifest(dataset, path, read_manifest_columns(Input(dataset, path, "manifest"), options), options)


def _detect_directory(name: str, path: str, options: JobOptions) -> Input:
    if filesystem.is_file(f"{path}/train.rec"):
        return _detect_input(name, f"{path}/train.rec", options)
    if source := _detect_layout(Input(name, path, "folder"), options):
        return source
    if any(walk_files(path, match_tar_suffix)):
        return Input(name, path, "webdataset", "", _selects_references(options))
    if any(walk_files(path, _match_parquet_suffix)):
        return _detect_manifest(name, path, options)
    if example := next((name for name, _ in walk_files(path)), None):
        raise FaceworthError(f"{path} contains no images; to read a file such as {example}, pass that file")
    is_missing = not filesystem.is_remote(path) and not os.path.exists(path)
    raise FaceworthError(f"{path}: no such file or directory" if is_missing else f"{path} contains no images")


def _detect_layout(source: Input, options: JobOptions) -> Input | None:
    """Return the directory or zip archive `source` with its layout, or None if it has no images."""
    tables = list_image_files(source, PathRange(), options.out, SkippedFiles())
    images = next(filter(len, tables), None)
    if images is None:
        return None
    images = images.slice(0, _LAYOUT_SAMPLE_SIZE)
    layout = options.layout if options.layout != "auto" else detect_layout(images["sample_id"].to_pylist())
    source = replace(source, layout=layout, selects_references=_selects_references(options))
    if options.subject:  # Fail before a job is submitted, and name the same image each time.
        sample_ids = select_samples(images, source, SkippedFiles())["sample_id"].to_pylist()
        match_subjects(options.subject, list(map(normalize_text, sample_ids)), source)
    return source


def _split_input(source: Input) -> list[tuple[str, int]]:
    """Return the path and first record of each split."""
    if source.kind == "recordio":
        record_count = len(recordio.read_index(source.path)[0])
        return [(source.path, start) for start in range(0, record_count, recordio.RECORDS_PER_SPLIT)]
    return [(source.path, 0)] if source.kind == "folder" else [(path, 0) for path in list_shards(source)]
