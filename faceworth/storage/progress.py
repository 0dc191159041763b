"""Progress, as small files in the work directory, so that it works alike on every runner.

Beam's metrics cannot serve: the local and Flink runners return them to the launcher only after the job has ended.
"""

import threading
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum

from faceworth import filesystem
from faceworth.filesystem.directories import walk_files
from faceworth.filesystem.prefetch import prefetch
from faceworth.schemas.errors import StorageError
from faceworth.schemas.job import Job
from faceworth.storage.ownership import assert_owner

_LOCAL_UPDATE_SECONDS = 0.2  # Often enough for a progress bar
_REMOTE_UPDATE_SECONDS = 5.0  # Object stores limit the rate of writes to one object.


class Stage(StrEnum):
    """The stages that report progress, in the order in which they run."""

    LISTING = "listing"
    EMBEDDING = "embedding"
    GROUPING = "grouping"
    GROUP_PHOTOS = "group_photos"
    CENTROIDS = "centroids"
    IDENTITY_CHECKS = "identity_checks"
    REFERENCES = "references"
    SCORING = "scoring"
    VARIANTS = "variants"
    LABELS = "labels"
    PUBLISHING = "publishing"


@dataclass(frozen=True)
class Progress:
    """The number of images that a stage has completed."""

    stage: Stage
    completed_count: int
    total_count: int  # 0 if unknown


def get_update_interval(job: Job) -> float:
    """Return the seconds between two updates."""
    return _REMOTE_UPDATE_SECONDS if filesystem.is_remote(job.work_directory) else _LOCAL_UPDATE_SECONDS


class ProgressWriter:
    """Counts one worker's completed images in a file of its own. Thread-safe."""

    def __init__(self, job: Job, stage: Stage, total_count: int = 0) -> None:
        self._job = job
        self.stage = stage
        self.total_count = total_count
        self._path = f"{job.work_directory}/progress/{stage}-{uuid.uuid4().hex[:12]}"
        self._lock = threading.Lock()
        self._completed_count = 0
        self._next_update_time = 0.0

    def add_images(self, image_count: int) -> None:
        """Count `image_count` more images. Raises JobCancelledError once the launcher has cancelled the job."""
        with self._lock:
            self._completed_count += image_count
            if time.monotonic() < self._next_update_time:
                return
            assert_owner(self._job.output_directory, self._job.id)
            self._next_update_time = time.monotonic() + get_update_interval(self._job)
            text = f"{self._completed_count} {self.total_count}"
        with suppress(StorageError):  # The job does not depend on it.
            filesystem.write_bytes(self._path, text.encode(), private=True)


class ProgressReader:
    """Sums the workers' files, and reads each again only after it has changed."""

    def __init__(self, job: Job) -> None:
        self._directory = f"{job.work_directory}/progress"
        self._counts: dict[tuple[str, str], tuple[int, int]] = {}

    def read_progress(self) -> Progress | None:
        """Return the progress of the last stage that has started."""
        all_files = list(walk_files(self._directory))
        for stage in reversed(Stage):
            files = [(name, change_token) for name, change_token in all_files if name.startswith(f"{stage}-")]
            if files:
                return self._sum_counts(stage, files)
        return None

    def _sum_counts(self, stage: Stage, files: list[tuple[str, str]]) -> Progress:
        counts = list(prefetch(self._read_counts, files, filesystem.get_io_concurrency(self._directory)))
        self._counts = dict(zip(files, counts, strict=True))
        completed_count = sum(count for count, _ in counts)
        _, total_count = counts[0]
        if total_count > 0:
            completed_count = min(completed_count, total_count)  # A retried bundle counts its images twice.
        return Progress(stage, completed_count, total_count)

    def _read_counts(self, file: tuple[str, str]) -> tuple[int, int]:
        if file in self._counts:
            return self._counts[file]
        name, _ = file
        completed_text, total_text = filesystem.read_bytes(f"{self._directory}/{name}").split()
        return int(completed_text), int(total_text)
