"""Operations on single files, local or in an object store. Local paths never import Beam."""

import errno
import os
import re
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import IO

from faceworth.filesystem.prefetch import call_concurrently
from faceworth.filesystem.retry import PERMANENT_ERRORS, call_with_retry
from faceworth.schemas.errors import FaceworthError, StorageError
from faceworth.schemas.limits import CONCURRENT_REQUESTS
from faceworth.schemas.options import PathLike

_PASSWORD_URI_PATTERN = re.compile(r"\w+://[^/@]*:[^@]*@")
_COPY_BUFFER_BYTES = 16 << 20  # Large enough that a remote file takes few requests
# The umask applies to these as well.
_PRIVATE_DIRECTORY_MODE = 0o700
_DEFAULT_DIRECTORY_MODE = 0o777
_PRIVATE_FILE_MODE = 0o600
_DEFAULT_FILE_MODE = 0o666


def is_remote(path: str) -> bool:
    """Return whether `path` has a scheme, such as gs://."""
    return "://" in path


def import_remote() -> ModuleType:
    """Return the module of the object stores, which imports Beam."""
    from faceworth.filesystem import remote

    return remote


def normalize_path(path: PathLike) -> str:
    """Return an absolute path or a URI, without a trailing slash."""
    path = os.fspath(path).removeprefix("file://")
    if _PASSWORD_URI_PATTERN.match(path):
        raise FaceworthError("a path contains a password, which the labels would expose; set it in the environment")
    if is_remote(path):
        return path.rstrip("/")
    absolute_path = os.path.abspath(os.path.expanduser(path))
    return Path(absolute_path).as_posix()


def get_io_concurrency(path: str) -> int:
    """Return the number of concurrent reads that hides the latency of the file system of `path`."""
    return CONCURRENT_REQUESTS if is_remote(path) else 1


def open_file(path: str) -> IO[bytes]:
    """Open a file for reading and seeking."""
    if is_remote(path):
        return import_remote().open_file(path)
    return call_with_retry(lambda: open(path, "rb"), f"open {path}")  # noqa: SIM115


def read_bytes(path: str, start: int = 0, length: int = -1) -> bytes:
    """Read `length` bytes at `start`, or all from there on if `length` is negative."""
    if is_remote(path):
        return import_remote().read_bytes(path, start, length)

    def read_range() -> bytes:
        with open_file(path) as file:
            if start > 0:  # A pipe cannot seek.
                file.seek(start)
            return file.read(length)

    return call_with_retry(read_range, f"read {path}")


def format_change_token(status: os.stat_result) -> str:
    """Return a local file's change token."""
    # ctime also changes when a tool restores the modification time, or fixes the permissions.
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def get_change_token(path: str) -> str:
    """Return `size:...`, which changes whenever the file does, or an empty string if there is no such file."""
    try:
        if is_remote(path):
            return import_remote().get_change_token(path)
        status = os.stat(path)
        return format_change_token(status) if stat.S_ISREG(status.st_mode) else ""
    except (*PERMANENT_ERRORS, ValueError):
        return ""
    except OSError as error:
        if error.errno in (errno.ENAMETOOLONG, errno.ELOOP):
            return ""
        raise


def parse_file_size(change_token: str) -> int:
    """Return the stored size in a change token, or 0 for a missing file."""
    size_text, _, _ = change_token.partition(":")
    return int(size_text) if size_text else 0


def get_file_size(path: str) -> int:
    """Return the length of a file's contents. A change token has the stored size, which may be a compressed one."""
    with open_file(path) as file:
        return file.seek(0, os.SEEK_END)


def is_file(path: str) -> bool:
    """Return whether `path` is a regular file or an object."""
    return bool(get_change_token(path))


def make_directory(directory: str, private: bool = False) -> None:
    """Create a local directory and its parents. With `private`, each new one is accessible only to its owner."""
    if os.path.isdir(directory):
        return
    make_directory(os.path.dirname(directory), private)  # `os.makedirs` applies its mode only to the last one.
    mode = _PRIVATE_DIRECTORY_MODE if private else _DEFAULT_DIRECTORY_MODE
    with suppress(FileExistsError):
        os.mkdir(directory, mode)


@contextmanager
def open_atomic(path: str, private: bool = False) -> Iterator[IO[bytes]]:
    """Open a file for writing that appears complete or not at all. With `private`, only its owner can read it."""
    writer = _open_for_upload(path) if is_remote(path) else _open_for_rename(path, private)
    try:
        with writer as file:
            yield file
    except OSError as error:
        cause = error.strerror or error
        raise StorageError(f"cannot write {path}: {cause}. Fix the cause and rerun to resume") from None


@contextmanager
def _open_for_upload(path: str) -> Iterator[IO[bytes]]:
    """Open a local temporary file, and upload it to `path` afterwards. Unlike a stream, that can be retried."""
    with tempfile.NamedTemporaryFile() as file:
        yield file
        file.flush()
        import_remote().upload_file(file.name, path)


@contextmanager
def _open_for_rename(path: str, private: bool) -> Iterator[IO[bytes]]:
    """Open a hidden file beside the local `path`, and rename it to `path` afterwards."""
    directory, name = os.path.split(path)
    make_directory(directory, private)
    unique_suffix = uuid.uuid4().hex[:8]
    temporary_path = f"{directory}/.{name}.{unique_suffix}.partial"
    mode = _PRIVATE_FILE_MODE if private else _DEFAULT_FILE_MODE
    try:
        with open(temporary_path, "wb", opener=partial(os.open, mode=mode)) as file:
            yield file
        os.replace(temporary_path, path)
    finally:
        Path(temporary_path).unlink(missing_ok=True)


def write_bytes(path: str, data: bytes, private: bool = False) -> None:
    """Write a file atomically. With `private`, only its owner can read it."""
    with open_atomic(path, private) as file:
        file.write(data)


def copy_file(source_path: str, target_path: str, private: bool = False) -> None:
    """Copy a file atomically, also between file systems."""
    with open_file(source_path) as source, open_atomic(target_path, private) as target:
        shutil.copyfileobj(source, target, _COPY_BUFFER_BYTES)


def copy_files(source_paths: list[str], target_paths: list[str]) -> None:
    """Copy files within one file system: on the server side, or to files that only their owner can read."""
    if not source_paths:
        return
    path_pairs = zip(source_paths, target_paths, strict=True)
    thread_count = get_io_concurrency(source_paths[0])
    call_concurrently(_copy_within_file_system, path_pairs, thread_count)


def delete_files(paths: list[str]) -> None:
    """Delete those of `paths` that exist."""
    if not paths:
        return
    call_concurrently(_delete_file, paths, get_io_concurrency(paths[0]))


def _copy_within_file_system(path_pair: tuple[str, str]) -> None:
    source_path, target_path = path_pair
    if is_remote(source_path):
        import_remote().copy_file(source_path, target_path)
    else:
        copy_file(source_path, target_path, private=True)


def _delete_file(path: str) -> None:
    if is_remote(path):
        import_remote().delete_file(path)
    else:
        Path(path).unlink(missing_ok=True)
