"""Replacing an output directory's results with complete ones, and deleting only the files that faceworth wrote."""

import ctypes
import json
import os
import re
from dataclasses import asdict
from pathlib import Path

from faceworth import filesystem
from faceworth.filesystem.directories import delete_directory, list_files
from faceworth.schemas.job import Job
from faceworth.schemas.run import Run
from faceworth.storage.labels import STAGING_DIRECTORY, find_run, list_part_files
from faceworth.storage.ownership import assert_owner
from faceworth.storage.work_directory import RETAINED_NAMES, get_work_directory
from faceworth.storage.write_guard import OutputKind, has_signature

_RESULT_DIRECTORIES = ("labels", "scores", "qualities")
_match_run_id = re.compile(r"[0-9a-f]{12}").fullmatch
_match_part_file = re.compile(r"part-\d+-\d+-([0-9a-f]{12})\.parquet").fullmatch
_CURRENT_DIRECTORY = -100  # Linux's AT_FDCWD
_RENAME_EXCHANGE = 2  # A flag of renameat2


def get_staging_directory(job: Job) -> str:
    """Return where `job` writes its results until they are published."""
    return f"{job.output_directory}/{STAGING_DIRECTORY}/{job.id}"


def publish_run(job: Job, run: Run) -> None:
    """Move the staged results into the output directory. Until run.json is replaced, the earlier run is readable."""
    directory = job.output_directory
    staging_directory = get_staging_directory(job)
    assert_owner(directory, job.id)
    run_json = json.dumps(asdict(run), indent=2).encode()
    if not job.writes_report and has_signature(f"{directory}/report.html", OutputKind.REPORT):
        filesystem.delete_files([f"{directory}/report.html"])
    if not filesystem.is_remote(directory):
        filesystem.write_bytes(f"{staging_directory}/run.json", run_json)
        _rename_staged_results(Path(directory), Path(staging_directory))
        return
    # Without a rename, old and new files coexist briefly. The run id in their names distinguishes them.
    names = list_files(staging_directory)
    staged_paths = [f"{staging_directory}/{name}" for name in names]
    published_paths = [f"{directory}/{name}" for name in names]
    filesystem.copy_files(staged_paths, published_paths)
    assert_owner(directory, job.id)
    filesystem.write_bytes(f"{directory}/run.json", run_json)


def recover_interrupted_run(directory: str) -> None:
    """Finish a publication that was killed. The directory must be locked."""
    for staged_run_json in Path(directory).glob(f"{STAGING_DIRECTORY}/*/run.json"):
        if _match_run_id(staged_run_json.parent.name):
            _rename_staged_results(Path(directory), staged_run_json.parent)
    for incomplete_shard in Path(directory).glob("embeddings/*/.*.partial"):
        incomplete_shard.unlink(missing_ok=True)  # A thread of a failed run in this process may remove it first.


def delete_temporary_files(job: Job, published: Run) -> None:
    """Delete the results, staged files and intermediate files of all runs, except for those that `published` needs."""
    directory = job.output_directory
    assert_owner(directory, job.id)

    def is_needed(file_name: str) -> bool:
        match = _match_part_file(file_name)
        return match is None or match[1] == published.id

    for name in _RESULT_DIRECTORIES:
        delete_directory(f"{directory}/{name}", keep=is_needed)
    assert_owner(directory, job.id)
    delete_directory(f"{directory}/{STAGING_DIRECTORY}", keep=lambda name: not _match_run_id(name))
    delete_directory(f"{directory}/embeddings/runs", keep=lambda name: name == published.id or not _match_run_id(name))
    delete_directory(get_work_directory(directory, published.id), keep=lambda name: name in RETAINED_NAMES)


def delete_failed_job_files(job: Job) -> None:
    """Delete the work directory of a job that has no results. One that has any may be publishing them."""
    if list_files(get_staging_directory(job)):
        return
    published = find_run(job.output_directory)
    if published is None or published.id != job.id:
        delete_directory(job.work_directory)


def _rename_staged_results(directory: Path, staging_directory: Path) -> None:
    """Move each result into `directory`, and run.json last. It can be repeated after an interruption at any point."""
    for name in _RESULT_DIRECTORIES:
        staged = staging_directory / name
        backup = staging_directory / f"old-{name}"
        published = directory / name
        if list_part_files(str(staged), staging_directory.name):
            _replace_directory(published, staged, backup)
        _move_user_files(staged, published)  # After an exchange, `staged` is the previous directory.
        _move_user_files(backup, published)
    if (staging_directory / "report.html").exists():
        (staging_directory / "report.html").replace(directory / "report.html")
    (staging_directory / "run.json").replace(directory / "run.json")


def _replace_directory(published: Path, staged: Path, backup: Path) -> None:
    """Move `staged` to `published`, whose previous contents end up in either `staged` or `backup`."""
    was_exchanged = _exchange_paths(staged, published)
    if was_exchanged:
        return
    if os.path.lexists(published):
        published.rename(backup)
    staged.rename(published)


def _move_user_files(source_directory: Path, target_directory: Path) -> None:
    """Move the files that faceworth did not write."""
    if not source_directory.is_dir():
        return
    for path in list(source_directory.iterdir()):
        if not _match_part_file(path.name):
            path.rename(target_directory / path.name)


def _exchange_paths(first: Path, second: Path) -> bool:
    """Swap two paths atomically. Return False if one is missing or the file system cannot, as NFS cannot."""
    if os.name != "posix":
        return False
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 is None:
        return False
    status = renameat2(_CURRENT_DIRECTORY, bytes(first), _CURRENT_DIRECTORY, bytes(second), _RENAME_EXCHANGE)
    return status == 0
