"""Which job may write to an output directory."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from faceworth import filesystem
from faceworth.filesystem.directories import walk_files
from faceworth.schemas.errors import FaceworthError, JobCancelledError, NewerFormatError, StorageError
from faceworth.storage.labels import read_run
from faceworth.storage.write_guard import OWNER_FILE, validate_outside_runs


def validate_output_directory(directory: str) -> None:
    """Raise FaceworthError unless `directory` is writable, and is new, empty or an earlier output."""
    validate_outside_runs(directory, "--out")
    if filesystem.is_file(directory):
        raise FaceworthError(f"--out {directory} is a file")
    try:
        read_run(directory)  # A copy made without hidden files has no owner file.
    except (NewerFormatError, StorageError):
        raise
    except FaceworthError:
        if not filesystem.is_file(f"{directory}/{OWNER_FILE}") and any(walk_files(directory)):
            raise FaceworthError(
                f"--out {directory} is not empty and is not a faceworth run; choose another directory"
            ) from None
    if not filesystem.is_remote(directory):
        ancestor = next(path for path in (Path(directory), *Path(directory).parents) if path.exists())
        if not (ancestor.is_dir() and os.access(ancestor, os.W_OK)):
            raise FaceworthError(f"cannot create --out {directory}: {ancestor} is not a writable directory")


@contextmanager
def lock_output_directory(directory: str, job_id: str) -> Iterator[None]:
    """Make `job_id` the owner of `directory`. An exception restores the previous owner, which cancels the workers.

    On a local disk, a second job is rejected. Object stores have no locks, so there the newer job takes ownership.
    """
    validate_output_directory(directory)
    with ExitStack() as stack:
        if not filesystem.is_remote(directory):
            filesystem.make_directory(directory)
            try:
                stack.enter_context(FileLock(f"{directory}/.lock", timeout=0))  # Released also if the process is killed
            except Timeout:
                raise FaceworthError(
                    f"another run is writing to {directory}; wait for it or choose another --out"
                ) from None
        previous_owner = _read_owner(directory)
        write_owner(directory, job_id)
        try:
            yield
        except BaseException:
            with suppress(StorageError, OSError):
                assert_owner(directory, job_id)  # A newer job deletes this job's files, which is then the root cause.
                write_owner(directory, previous_owner)
            raise


def write_owner(directory: str, job_id: str) -> None:
    """Record `job_id` as the only job that may publish in `directory`."""
    filesystem.write_bytes(f"{directory}/{OWNER_FILE}", job_id.encode())


def assert_owner(directory: str, job_id: str) -> None:
    """Raise JobCancelledError if the job's launcher has failed or was interrupted, or if a newer job has started."""
    if _read_owner(directory) != job_id:
        raise JobCancelledError(f"this run was cancelled, or a newer run has taken ownership of {directory}")


def _read_owner(directory: str) -> str:
    try:
        return filesystem.read_bytes(f"{directory}/{OWNER_FILE}").decode(errors="replace")
    except FileNotFoundError:
        return ""
