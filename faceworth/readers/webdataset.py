"""WebDataset shards, read without extraction: tar files of <key>.jpg, with the subject in <key>.cls or <key>.json."""

import errno
import gzip
import json
import posixpath
import re
import tarfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from itertools import batched, islice
from typing import NamedTuple

import pyarrow as pa

from faceworth import filesystem
from faceworth.filesystem.directories import is_hidden
from faceworth.readers.enclosing_directory import find_enclosing_directory
from faceworth.readers.layouts import is_image_name
from faceworth.readers.manifest_columns import find_subject_name
from faceworth.readers.tables import BATCH_ROWS
from faceworth.schemas.columns import normalize_column_name
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import Input
from faceworth.schemas.options import JobOptions
from faceworth.schemas.skipped_files import SkippedFiles, SkipReason

match_tar_suffix = re.compile(r"(?i)\.(?:tar|tar\.gz|tgz)$").search
_CLASS_FIELD_NAMES = ("label", "class", "class_id", "cls")  # They may name a subject, or any other class.
_MAX_LABEL_BYTES = 1 << 20
_COMPARED_MEMBER_COUNT = 2000


class _Member(NamedTuple):
    name: str
    offset: int
    size: int
    contents: bytes | None  # Of a .cls or .json member


class _LabelSource(IntEnum):
    """Where a shard states its subjects. The lowest that it has is used."""

    SUBJECT_FIELD = 0  # Of the .json member. With it, .cls is another label, such as the quality that `export` writes.
    CLASS_MEMBER = 1
    CLASS_FIELD = 2  # Of the .json member


def list_shard(path: str, source: Input, options: JobOptions, skipped: SkippedFiles) -> Iterator[pa.Table]:
    """List the samples of the shard at `path`, and count the members that are neither images nor their labels."""
    schema = pa.schema(dict.fromkeys(("sample_id", "uri", "subject", "change_token"), pa.string()))
    for batch in batched(_list_samples(path, source, options, skipped), BATCH_ROWS):
        yield pa.Table.from_pylist(batch, schema)


def has_repeated_keys(paths: Sequence[str]) -> bool:
    """Return whether the first two shards begin with images of the same names."""
    if len(paths) < 2:
        return False
    first_names, second_names = (
        {member.name for member in islice(_list_members(path, SkippedFiles()), _COMPARED_MEMBER_COUNT)}
        for path in paths[:2]
    )
    return any(map(is_image_name, first_names & second_names))


def _list_samples(
    path: str, source: Input, options: JobOptions, skipped: SkippedFiles
) -> Iterator[dict[str, str | None]]:
    """Members are grouped by key, wherever they are in the shard. Without any label, the subject is the directory."""
    images, subjects_by_key = _split_members(path, _list_members(path, skipped), options)
    has_labels = bool(subjects_by_key or options.subject_field)
    enclosing_directory = "" if has_labels else find_enclosing_directory(source, [image.name for image in images])
    change_token = filesystem.get_change_token(path)
    shard_name = _get_shard_name(path, source)
    for image in images:
        name = image.name.removeprefix(enclosing_directory)
        subject = _find_subject(name, subjects_by_key) if has_labels else posixpath.dirname(name)
        if not subject and options.needs_subject_column:
            raise FaceworthError(
                f"{image.name} in {path} has no subject: no .cls member, and no .json member with the field "
                f"{options.subject_field or 'subject, identity or label'}. Pass --subject-field or --subject"
            )
        yield {
            "sample_id": f"{shard_name}/{name}" if source.repeats_keys else name,
            "uri": f"{path}#{image.offset}:{image.size}",
            "subject": subject or None,
            "change_token": change_token,
        }


def _get_shard_name(path: str, source: Input) -> str:
    """Return the path of a shard relative to an input directory, or else its file name."""
    relative_path = path.removeprefix(f"{source.path}/")
    return posixpath.basename(path) if relative_path == path else relative_path


def _split_members(path: str, members: Iterable[_Member], options: JobOptions) -> tuple[list[_Member], dict[str, str]]:
    """Return the images, and the subject of each key that has one."""
    images = []
    subjects: dict[_LabelSource, dict[str, str]] = {}
    for member in members:
        if member.contents is None:
            images.append(member)
        elif options.needs_subject_column:
            label_source, subject = _parse_subject(path, member, options)
            if subject:
                subjects.setdefault(label_source, {})[posixpath.splitext(member.name)[0]] = subject
    return images, subjects[min(subjects)] if subjects else {}


def _find_subject(image_name: str, subjects_by_key: dict[str, str]) -> str | None:
    """A key ends at the last dot of the file name or, as WebDataset defines it, at the first."""
    directory, file_name = posixpath.split(image_name)
    long_key = posixpath.splitext(image_name)[0]
    short_key = posixpath.join(directory, file_name.partition(".")[0])
    return subjects_by_key.get(long_key) or subjects_by_key.get(short_key)


def _parse_subject(path: str, member: _Member, options: JobOptions) -> tuple[_LabelSource, str | None]:
    text = (member.contents or b"").decode("utf-8-sig", "replace").strip()
    if member.name.lower().endswith(".cls"):
        return _LabelSource.CLASS_MEMBER, text if options.subject_field in (None, "cls") else None
    try:
        fields = {normalize_column_name(name): value for name, value in json.loads(text).items()}
    except (ValueError, AttributeError, RecursionError):
        fields = {}
    field_name = find_subject_name(f"{member.name} in {path}", fields, options) or ""
    label_source = _LabelSource.CLASS_FIELD if field_name in _CLASS_FIELD_NAMES else _LabelSource.SUBJECT_FIELD
    value = fields.get(field_name)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return label_source, str(value).strip() if isinstance(value, str | int) else None


def _list_members(path: str, skipped: SkippedFiles) -> Iterator[_Member]:
    """Yield the images and the labels, and count the other files."""
    try:
        with (
            filesystem.open_file(path) as file,
            tarfile.open(fileobj=file, mode="r:*", errors="backslashreplace") as archive,
        ):
            if not path.lower().endswith("gz") and archive.fileobj is not file:
                raise FaceworthError(f"{path} is compressed; decompress it, or name it .tar.gz if it is a gzip file")
            for member in iter(archive.next, None):
                archive.members.clear()  # type: ignore[attr-defined]
                name = member.name.removeprefix("./")
                if member.isdir():
                    continue
                skip_reason = _find_skip_reason(name, member)
                if skip_reason:
                    skipped.add(skip_reason, name)
                    continue
                label_file = None if is_image_name(name) else archive.extractfile(member)
                contents = label_file.read(_MAX_LABEL_BYTES) if label_file else None
                yield _Member(name, member.offset_data, member.size, contents)
            # tarfile treats a corrupt header as the end of the archive, which would silently drop all later samples.
            archive.fileobj.seek(archive.offset)
            if archive.fileobj.read(512) != bytes(512):
                raise tarfile.ReadError(f"it is truncated or corrupt at byte {archive.offset}")
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise FaceworthError(f"{path} is not a valid tar file: {error}") from None
    except (OverflowError, ValueError, MemoryError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (errno.EINVAL, errno.EOVERFLOW):
            raise
        raise FaceworthError(f"{path} is not a valid tar file: a member's size exceeds the file's") from None


def _find_skip_reason(name: str, member: tarfile.TarInfo) -> SkipReason | None:
    if any(map(is_hidden, name.split("/"))):
        return SkipReason.HIDDEN
    if not member.isfile():
        return SkipReason.NOT_A_REGULAR_FILE
    if not (is_image_name(name) or name.lower().endswith((".cls", ".json"))):
        return SkipReason.NOT_AN_IMAGE
    return None
