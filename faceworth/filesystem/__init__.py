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
from pathlib import Path
from types import ModuleType
from typing import IO

from faceworth.filesystem.prefetch import prefetch
from faceworth.filesystem.retry import PERMANENT_ERRORS, call_with_retry
from faceworth.schemas.errors import FaceworthError, StorageError
from faceworth.schemas.limits import CONCURRENT_REQUESTS
from faceworth.schemas.options import PathLike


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
    if re.match(r"\w+://[^/@]*:[^@]*@", path):
        raise FaceworthError("a path contains a password, which the labels would expose; set it in the environment")
    return path.rstrip("/") if is_remote(path) else Path(os.path.abspath(os.path.expanduser(path))).as_posix()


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
            if start:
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
    return int(change_token.partition(":")[0] or 0)


def get_file_size(path: str) -> int:
    """Return the length of a file's contents. A change token has the stored size, which may be a compressed one."""
    with open_file(path) as file:
        return file.seek(0, os.SEEK_END)


def is_file(path: str) -> bool:
    """Return whether `path` is a regular file or an object."""
    return bool(get_change_token(path))


def make_directory(directory: str, private: bool = False) -> None:
    """Create a local directory and its parents. With `private`, each new one is accessible only to its owner."""
    if not os.path.isdir(directory):
        make_directory(os.path.dirname(directory), private)
        with suppress(FileExistsError):
            os.mkdir(directory, 0o700 if private else 0o777)


@contextmanager
def open_atomic(path: str, private: bool = False) -> Iterator[IO[bytes]]:
    """Open a file for writing that appears complete or not at all. With `private`, only its owner can read it."""
    try:
        if is_remote(path):
            with tempfile.NamedTemporaryFile() as spool:  # So that the upload can be retried
                yield spool
                spool.flush()
                import_remote().upload_file(spool.name, path)
            return
        directory, name = os.path.split(path)
        make_directory(directory, private)
        temporary_path = f"{directory}/.{name}.{uuid.uuid4().hex[:8]}.partial"
        mode = 0o600 if private else 0o666
        try:
            with open(temporary_path, "wb", opener=lambda target, flags: os.open(target, flags, mode)) as file:
                yield file
            os.replace(temporary_path, path)
        finally:
            Path(temporary_path).unlink(missing_ok=True)
    except OSError as error:
        cause = error.strerror or error
        raise StorageError(f"cannot write {path}: {cause}. Fix the cause and rerun to resume") from None


def write_bytes(path: str, data: bytes, private: bool = False) -> None:
    """Write a file atomically. With `private`, only its owner can read it."""
    with open_atomic(path, private) as file:
        file.write(data)


def copy_file(source_path: str, target_path: str, private: bool = False) -> None:
    """Copy a file atomically, also between file systems."""
    with open_file(source_path) as source, open_atomic(target_path, private) as target:
        shutil.copyfileobj(source, target, 1 << 24)


def copy_files(source_paths: list[str], target_paths: list[str]) -> None:
    """Copy files within one file system: on the server side, or to files that only their owner can read."""

    def copy_pair(paths: tuple[str, str]) -> None:
        import_remote().copy_file(*paths) if is_remote(paths[0]) else copy_file(*paths, private=True)

    list(
        prefetch(copy_pair, zip(source_paths, target_paths, strict=True), get_io_concurrency("".join(source_paths[:1])))
    )


def delete_files(paths: list[str]) -> None:
    """Delete those of `paths` that exist."""

    def delete_file(path: str) -> None:
        import_remote().delete_file(path) if is_remote(path) else Path(path).unlink(missing_ok=True)

    list(prefetch(delete_file, paths, get_io_concurrency("".join(paths[:1]))))
