"""WebDataset shards, read without extraction: tar files of <key>.jpg, with the subject in <key>.cls or <key>.json."""

import errno
import gzip
import json
import posixpath
import re
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from itertools import batched, islice
from typing import NamedTuple

import pyarrow as pa

from faceworth.readers.layouts import is_image_name
from faceworth.readers.manifest_columns import find_subject_name
from faceworth.readers.tables import BATCH_ROWS
from faceworth.schemas.columns import normalize_column_name
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import Input
from faceworth.schemas.options import Options
from faceworth.storage import filesystem
from faceworth.storage.directories import is_hidden

match_tar_suffix = re.compile(r"(?i)\.(?:tar|tar\.gz|tgz)$").search
_MAX_LABEL_BYTES = 1 << 20
_COMPARED_MEMBER_COUNT = 2000


class _Member(NamedTuple):
    name: str
    offset: int
    size: int
    contents: bytes | None  # Of a .cls or .json member


def list_shard(path: str, source: Input, options: Options) -> Iterator[pa.Table]:
    schema = pa.schema(dict.fromkeys(("sample_id", "uri", "subject", "change_token"), pa.string()))
    for batch in batched(_list_samples(path, source, options), BATCH_ROWS):
        yield pa.Table.from_pylist(batch, schema)


def has_repeated_keys(paths: Sequence[str]) -> bool:
    """Return whether the first two shards begin with images of the same names."""
    names = [{m.name for m in islice(_list_members(path), _COMPARED_MEMBER_COUNT)} for path in paths[:2] if paths[1:]]
    return len(names) == 2 and any(map(is_image_name, names[0] & names[1]))


def _list_samples(path: str, source: Input, options: Options) -> Iterator[dict[str, str | None]]:
    """Members are grouped by key, wherever they are in the shard. Without any label, the subject is the directory."""
    images: list[_Member] = []
    subjects: dict[str, dict[str, str]] = {".cls": {}, ".json": {}}
    for member in _list_members(path):
        stem, suffix = posixpath.splitext(member.name)
        if member.contents is None:
            images += [member] * bool(is_image_name(member.name))
        elif options.needs_subject_column and (subject := _parse_subject(path, member, options)):
            subjects[suffix.lower()][stem] = subject
    labels = subjects[".cls"] or subjects[".json"]
    change_token, shard_name = filesystem.get_change_token(path), path.removeprefix(f"{source.path}/")
    prefix = f"{posixpath.basename(path) if shard_name == path else shard_name}/" if source.repeats_keys else ""
    for image in images:
        directory, file_name = posixpath.split(image.name)
        keys = posixpath.splitext(image.name)[0], posixpath.join(directory, file_name.partition(".")[0])
        subject = labels.get(keys[0]) or labels.get(keys[1]) if labels or options.subject_field else directory
        if not subject and options.needs_subject_column:
            raise FaceworthError(
                f"{image.name} in {path} has no subject: no .cls member, and no .json member with the field "
                f"{options.subject_field or 'subject, identity or label'}. Pass --subject-field or --subject"
            )
        uri = f"{path}#{image.offset}:{image.size}"
        yield {"sample_id": prefix + image.name, "uri": uri, "subject": subject or None, "change_token": change_token}


def _parse_subject(path: str, member: _Member, options: Options) -> str | None:
    text = (member.contents or b"").decode("utf-8-sig", "replace").strip()
    if member.name.lower().endswith(".cls"):
        return text if options.subject_field in (None, "cls") else None
    try:
        fields = {normalize_column_name(name): value for name, value in json.loads(text).items()}
    except (ValueError, AttributeError, RecursionError):
        return None
    value = fields.get(find_subject_name(f"{member.name} in {path}", fields, options) or "")
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    return str(value).strip() if isinstance(value, str | int) else None


def _list_members(path: str) -> Iterator[_Member]:
    try:
        with (
            filesystem.open_file(path) as file,
            tarfile.open(fileobj=file, mode="r:*", errors="backslashreplace") as archive,
        ):
            if not path.lower().endswith("gz") and archive.fileobj is not file:
                raise FaceworthError(f"{path} is compressed; decompress it, or name it .tar.gz if it is a gzip file")
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                name = member.name.removeprefix("./")
                if member.isfile() and not any(map(is_hidden, name.split("/"))):
                    label_file = archive.extractfile(member) if name.lower().endswith((".cls", ".json")) else None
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
