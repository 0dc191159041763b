"""The check before a command writes to a path that the user chose: it may replace only its own earlier output."""

import os
import posixpath
import re
from enum import Enum

from faceworth import filesystem
from faceworth.filesystem.directories import walk_files
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.run import Run

OWNER_FILE = ".faceworth"  # Marks an output directory, and contains the id of the only job that may publish in it
_RUN_ENTRIES = (
    *("labels", "scores", "qualities", "embeddings", "training-subjects"),
    *("run.json", ".staging", ".lock", OWNER_FILE),
)
_SIGNATURE_BYTES = 4096


class OutputKind(Enum):
    """Each value is a pattern that occurs near the start or the end of every file of that kind."""

    LABELS_CSV = rb"\A\xef\xbb\xbfdataset,sample_id,uri,subject,role,status,error,"
    EVALUATION = rb'\A\{\n "edc": \['
    PAUC_TABLE = rb"\A(?:\xef\xbb\xbfquality,comparator,pairs,operating_point,|% Written by faceworth evaluate)"
    ON_TOP_MODEL = rb"(?s)\APK.*comparator_sha256\.npy"
    QUALITY_MODEL = rb"(?s)\A.{0,8}faceworth train"
    REPORT = rb"<title>faceworth: "
    CONTACT_SHEET = rb"<title>Selected references</title>"
    REVIEW_PAGE = rb"<title>faceworth review: "
    FIGURE = rb"<dc:title>faceworth</dc:title>|/Creator \(faceworth\)|tEXtCreator\x00faceworth"


def validate_output_file(path: str, option: str, kind: OutputKind | None, run: Run | None = None) -> None:
    """Raise FaceworthError, naming `option`, unless `path` is new, empty, or an earlier output of `kind`.

    The inputs of `run` are never replaced, even if they were once such an output.
    """
    validate_outside_runs(path, option)
    if run and resolve_links(path) in map(resolve_links, _list_input_paths(run)):
        raise FaceworthError(f"{option} {path} is an input of the run; choose another path")
    change_token = filesystem.get_change_token(path)
    is_other_file = filesystem.parse_file_size(change_token) and not (kind and has_signature(path, kind))
    if is_other_file or (not change_token and os.path.lexists(path)):
        raise FaceworthError(f"{option} {path} exists and would be lost; move it or choose another path")


def validate_new_directory(path: str, option: str, run: Run) -> None:
    """Raise FaceworthError unless `path` is new or empty, and is outside of the inputs of `run`."""
    validate_outside_runs(path, option)
    if filesystem.is_file(path) or any(walk_files(path)):
        raise FaceworthError(f"{option} {path} must be a new or empty directory")
    for directory in _list_input_paths(run):
        if f"{resolve_links(path)}/".startswith(f"{resolve_links(directory)}/"):
            raise FaceworthError(f"{option} {path} is inside the input {directory}, so a rerun would label its files")


def validate_outside_runs(path: str, option: str) -> None:
    """Raise FaceworthError if `path` is, or is below, an entry that faceworth manages in any output directory."""
    components = resolve_links(path).split("/")
    for index, name in enumerate(components):
        directory = "/".join(components[:index])
        if name in _RUN_ENTRIES and any(filesystem.is_file(f"{directory}/{n}") for n in (OWNER_FILE, "run.json")):
            raise FaceworthError(f"{option} {path} is among the own files of the run in {directory}")


def has_signature(path: str, kind: OutputKind) -> bool:
    """Return whether `path` is an earlier output of `kind`."""
    if not filesystem.is_file(path):
        return False
    size = filesystem.get_file_size(path)
    ends = (filesystem.read_bytes(path, start, _SIGNATURE_BYTES) for start in (0, max(size - _SIGNATURE_BYTES, 0)))
    return bool(re.search(kind.value, b"".join(ends)))


def resolve_links(path: str) -> str:
    """Return the canonical form of `path`, for comparing it with another."""
    if filesystem.is_remote(path):
        scheme, _, location = path.partition("://")
        return f"{scheme}://{posixpath.normpath(location)}"
    return filesystem.normalize_path(os.path.realpath(path))


def _list_input_paths(run: Run) -> list[str]:
    sources = [source["path"] for source in run.inputs] if run.options["inputs"] else []
    return list(filter(None, [*sources, run.options.get("reference_list")]))
