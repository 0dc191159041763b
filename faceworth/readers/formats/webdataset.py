"""WebDataset shards, read without extraction: tar files of <key>.jpg, with the subject in <key>.cls or <key>.json."""

import json
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import IntEnum
from itertools import batched, islice
from typing import Any

import pyarrow as pa

from faceworth import filesystem
from faceworth.readers.archives import format_member_uri
from faceworth.readers.column_aliases import CLASS_ALIASES
from faceworth.readers.enclosing_directory import create_archive_input, find_enclosing_directory
from faceworth.readers.layouts import is_image_name
from faceworth.readers.manifests.columns import find_subject_name
from faceworth.readers.reader import InputArgument, Reader, Shard, SubjectOrigin
from faceworth.readers.shard_paths import contains_shards, list_shards
from faceworth.readers.tables import BATCH_ROWS
from faceworth.readers.tar_files import TarFormat, TarMember, list_tar_members
from faceworth.schemas.columns import normalize_column_name
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import Input, InputSplit, Job, PathRange
from faceworth.schemas.options import JobOptions
from faceworth.schemas.skipped_files import SkippedFiles

_TAR_SUFFIX = re.compile(r"(?i)\.(?:tar|tar\.gz|tgz)$")
_NUMBERED_STEM = re.compile(r"[\d}]$")  # Ends in a number, or in a range of numbers
_COMPARED_MEMBER_COUNT = 2000  # Keys that restart in each shard repeat at its start, so the rest is not read.
_ROW_SCHEMA = pa.schema(dict.fromkeys(("sample_id", "uri", "subject", "change_token"), pa.string()))


class _LabelSource(IntEnum):
    """Where a shard states its subjects. The lowest value that occurs in the shard is used."""

    SUBJECT_FIELD = 0  # Of the .json member. With it, .cls is another label, such as the quality that `export` writes.
    CLASS_MEMBER = 1
    CLASS_FIELD = 2  # Of the .json member


class WebDatasetReader(Reader):
    """Reads one tar file, a range of them, or all in a directory."""

    kind = "webdataset"
    archive_format = TarFormat(suffixes=(".tar", ".tar.gz", ".tgz"), has_aligned_crops=True)
    subject_origin = SubjectOrigin.FIELD | SubjectOrigin.DIRECTORY

    @classmethod
    def detect_file(cls, argument: InputArgument) -> Input | None:
        """Return the input for a tar file or a range. A numbered file is named after its directory."""
        suffix = _TAR_SUFFIX.search(argument.file_name)
        if suffix is None or os.path.isdir(argument.path):
            return None
        stem = argument.file_name[: suffix.start()]
        if _NUMBERED_STEM.search(stem):
            return argument.create_input(cls.kind, argument.parent_name)
        return create_archive_input(argument, cls.kind, stem)

    @classmethod
    def detect_directory(cls, argument: InputArgument) -> Input | None:
        """Return the input if the directory contains a tar file at any depth."""
        if not contains_shards(argument.path, _TAR_SUFFIX):
            return None
        return argument.create_input(cls.kind, argument.file_name)

    @classmethod
    def find_shards(cls, sources: Sequence[Input]) -> dict[str, Shard]:
        """Return the tar files among `sources`. Those of one directory may share a data set."""
        shards = {}
        for source in sources:
            if _TAR_SUFFIX.search(source.path):
                shards[source.path] = Shard(source, posixpath.dirname(source.path))
        return shards

    @classmethod
    def has_repeated_ids(cls, sources: Sequence[Input], options: JobOptions) -> bool:
        """Return whether the first two shards begin with images of the same names."""
        paths = []
        for source in sources:
            paths.extend(cls(source, options).list_files())
        if len(paths) < 2:
            return False
        common_names = _list_first_names(paths[0]) & _list_first_names(paths[1])
        return any(is_image_name(name) for name in common_names)

    def list_files(self) -> list[str]:
        """Return the paths of the shards."""
        return list_shards(self.source.path, _TAR_SUFFIX)

    def list_rows(
        self, job: Job, split: InputSplit, path_range: PathRange, skipped: SkippedFiles
    ) -> Iterator[pa.Table]:
        """Yield the samples of one shard, and count the members that are neither images nor labels."""
        for batch in batched(self._list_samples(split.path, skipped), BATCH_ROWS):
            yield pa.Table.from_pylist(batch, _ROW_SCHEMA)

    def _list_samples(self, path: str, skipped: SkippedFiles) -> Iterator[dict[str, str | None]]:
        """Yield a row for each image. In a shard without any label, its subject is its directory."""
        images, subjects_by_key = self._read_images_and_subjects(path, skipped)
        has_labels = bool(subjects_by_key or self.options.subject_field)
        enclosing_directory = ""
        if not has_labels:
            enclosing_directory = find_enclosing_directory(self.source, [image.name for image in images])
        id_prefix = f"{self._get_shard_name(path)}/" if self.source.repeats_keys else ""
        change_token = filesystem.get_change_token(path)
        for image in images:
            name = image.name.removeprefix(enclosing_directory)
            subject = _find_subject(name, subjects_by_key) if has_labels else posixpath.dirname(name)
            if not subject and self.options.needs_subject_column:
                field_names = self.options.subject_field or "subject, identity or label"
                raise FaceworthError(
                    f"{image.name} in {path} has no subject: no .cls member, and no .json member with the field "
                    f"{field_names}. Pass --subject-field or --subject"
                )
            yield {
                "sample_id": id_prefix + name,
                "uri": format_member_uri(path, image.offset, image.size),
                "subject": subject or None,
                "change_token": change_token,
            }

    def _read_images_and_subjects(self, path: str, skipped: SkippedFiles) -> tuple[list[TarMember], dict[str, str]]:
        """Return the images, and the subject of each key that has one. A label need not be beside its image."""
        images = []
        subjects_by_source: dict[_LabelSource, dict[str, str]] = defaultdict(dict)
        for member in list_tar_members(path, skipped):
            if member.label_data is None:
                images.append(member)
            elif self.options.needs_subject_column:
                label_source, subject = _parse_label(path, member.name, member.label_data, self.options)
                if subject:
                    key = posixpath.splitext(member.name)[0]
                    subjects_by_source[label_source][key] = subject
        if not subjects_by_source:
            return images, {}
        preferred_source = min(subjects_by_source)
        return images, subjects_by_source[preferred_source]

    def _get_shard_name(self, path: str) -> str:
        """Return the path of a shard relative to an input directory, or else its file name."""
        directory_prefix = f"{self.source.path}/"
        if path.startswith(directory_prefix):
            return path.removeprefix(directory_prefix)
        return posixpath.basename(path)


def _list_first_names(path: str) -> set[str]:
    members = list_tar_members(path, SkippedFiles())
    return {member.name for member in islice(members, _COMPARED_MEMBER_COUNT)}


def _find_subject(image_name: str, subjects_by_key: dict[str, str]) -> str | None:
    """Return the subject of an image, whose key ends at the last dot of its file name or else at the first."""
    directory, file_name = posixpath.split(image_name)
    long_key = posixpath.splitext(image_name)[0]
    short_key = posixpath.join(directory, file_name.partition(".")[0])  # WebDataset's definition
    return subjects_by_key.get(long_key) or subjects_by_key.get(short_key)


def _parse_label(path: str, name: str, data: bytes, options: JobOptions) -> tuple[_LabelSource, str | None]:
    """Return where the .cls or .json member `name` states a subject, and that subject or None."""
    text = data.decode("utf-8-sig", "replace").strip()
    if name.lower().endswith(".cls"):
        if options.subject_field in (None, "cls"):
            return _LabelSource.CLASS_MEMBER, text
        return _LabelSource.CLASS_MEMBER, None
    fields = _parse_json_fields(text)
    field_name = find_subject_name(f"{name} in {path}", fields, options)
    if field_name is None:
        return _LabelSource.SUBJECT_FIELD, None
    label_source = _LabelSource.CLASS_FIELD if field_name in CLASS_ALIASES else _LabelSource.SUBJECT_FIELD
    return label_source, _format_subject(fields[field_name])


def _parse_json_fields(text: str) -> dict[str, Any]:
    """Return the fields of a JSON object under normalised names. Any other text has none."""
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    if not isinstance(fields, dict):
        return {}
    return {normalize_column_name(name): value for name, value in fields.items()}


def _format_subject(value: Any) -> str | None:
    """Return a JSON string or whole number as a subject, or None for any other value."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, str | int):
        return str(value).strip()
    return None
