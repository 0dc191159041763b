"""The launcher's progress bar, on every runner."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tqdm.auto import tqdm

from faceworth.schemas.errors import StorageError
from faceworth.schemas.job import Job
from faceworth.storage.progress import Progress, ProgressReader, Stage, get_update_interval

_DESCRIPTIONS = {
    Stage.LISTING: "Listing",
    Stage.EMBEDDING: "Embedding",
    Stage.GROUPING: "Grouping by subject",
    Stage.GROUP_PHOTOS: "Searching group photos",
    Stage.CENTROIDS: "Checking identities",
    Stage.IDENTITY_CHECKS: "Comparing subjects",
    Stage.REFERENCES: "Gathering references",
    Stage.SCORING: "Scoring",
    Stage.VARIANTS: "Embedding variants",
    Stage.LABELS: "Writing rows",
    Stage.PUBLISHING: "Publishing",
}


@contextmanager
def show_progress_bar(job: Job) -> Iterator[None]:
    """Display the progress that the job's workers report, on stderr, until the context exits."""
    stop_event = threading.Event()
    thread = threading.Thread(target=_poll_progress, args=(job, stop_event), name="faceworth-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def _poll_progress(job: Job, stop_event: threading.Event) -> None:
    reader = ProgressReader(job)
    stage = None
    bar = tqdm(disable=True)
    while not stop_event.wait(get_update_interval(job)):
        with suppress(OSError, StorageError):  # A finished job deletes the files.
            if progress := reader.read_progress():
                if progress.stage != stage:
                    bar.close()
                    stage = progress.stage
                    bar = _create_bar(progress)
                bar.update(progress.completed_count - bar.n)
    bar.close()


def _create_bar(progress: Progress) -> tqdm:
    return tqdm(
        desc=_DESCRIPTIONS[progress.stage],
        total=progress.total_count or None,
        initial=progress.completed_count,
        unit=" images",
        smoothing=0.02,
        miniters=0,
        mininterval=0.2 if sys.stderr.isatty() else 10,  # A log file needs few lines.
        delay=0
        if progress.stage in (Stage.EMBEDDING, Stage.VARIANTS)
        else 2,  # The other stages are often too short for a bar.
        leave=False,
    )
