"""The check before a command writes to a path that the user chose: it may replace only its own earlier output."""

import os
import posixpath
import re
from enum import Enum

from faceworth import filesystem
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.run import Run

OWNER_FILE = ".faceworth"  # Marks an output directory, and contains the id of the only job that may publish in it
_RUN_ENTRIES = (
    "labels",
    "scores",
    "qualities",
    "embeddings",
    "training-subjects",
    "run.json",
    ".staging",
    ".lock",
    OWNER_FILE,
)
_SIGNATURE_BYTES = 4096  # At each end of a file. Every kind's pattern lies within them.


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
    if not _is_replaceable(path, kind):
        raise FaceworthError(f"{option} {path} exists and would be lost; move it or choose another path")


def validate_outside_inputs(path: str, option: str, run: Run) -> None:
    """Raise FaceworthError if the directory `path` is, or is below, an input of `run`."""
    for directory in _list_input_paths(run):
        if f"{resolve_links(path)}/".startswith(f"{resolve_links(directory)}/"):
            raise FaceworthError(f"{option} {path} is inside the input {directory}, so a rerun would label its files")


def validate_outside_runs(path: str, option: str) -> None:
    """Raise FaceworthError if `path` is, or is below, an entry that faceworth manages in any output directory."""
    components = resolve_links(path).split("/")
    for index, name in enumerate(components):
        directory = "/".join(components[:index])
        if name in _RUN_ENTRIES and _is_output_directory(directory):
            raise FaceworthError(f"{option} {path} is among the files of the run in {directory}")


def has_signature(path: str, kind: OutputKind) -> bool:
    """Return whether `path` is an earlier output of `kind`."""
    if not filesystem.is_file(path):
        return False
    tail_offset = max(filesystem.get_file_size(path) - _SIGNATURE_BYTES, 0)
    head = filesystem.read_bytes(path, 0, _SIGNATURE_BYTES)
    tail = filesystem.read_bytes(path, tail_offset, _SIGNATURE_BYTES)
    return re.search(kind.value, head + tail) is not None


def resolve_links(path: str) -> str:
    """Return the canonical form of `path`, for comparing it with another."""
    if filesystem.is_remote(path):
        scheme, _, location = path.partition("://")
        return f"{scheme}://{posixpath.normpath(location)}"
    return filesystem.normalize_path(os.path.realpath(path))


def _is_replaceable(path: str, kind: OutputKind | None) -> bool:
    change_token = filesystem.get_change_token(path)
    if not change_token:
        return not os.path.lexists(path)  # It may be a directory, a special file or a broken link.
    if filesystem.parse_file_size(change_token) == 0:
        return True
    return kind is not None and has_signature(path, kind)


def _is_output_directory(directory: str) -> bool:
    return filesystem.is_file(f"{directory}/{OWNER_FILE}") or filesystem.is_file(f"{directory}/run.json")


def _list_input_paths(run: Run) -> list[str]:
    """Return the files and directories that a rerun would read."""
    paths = []
    if run.options["inputs"]:  # The input of a run on a PCollection has only the base directory of its URIs.
        paths += [source["path"] for source in run.inputs]
    for option_name in ("reference_list", "corrections"):
        path = run.options.get(option_name)
        if path:
            paths.append(path)
    return paths
