"""The launcher's progress bar, on every runner."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from tqdm.auto import tqdm

from faceworth.schemas.errors import StorageError
from faceworth.schemas.job import Job
from faceworth.storage.progress import ProgressReader, Stage, get_update_interval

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
_LONG_STAGES = (Stage.EMBEDDING, Stage.VARIANTS)
_SHORT_STAGE_DELAY_SECONDS = 2  # The other stages often end before a bar could be read.
_TASK_POLL_SECONDS = 5  # Each poll lists a directory, and a task takes longer than this.
_TERMINAL_REFRESH_SECONDS = 0.2
_LOG_REFRESH_SECONDS = 10  # A log file needs few lines.
_RATE_SMOOTHING = 0.02  # Workers report in bursts, so the rate is averaged over many updates.


@dataclass(frozen=True)
class _BarState:
    """What the bar shows. Another description starts a new bar."""

    description: str
    unit: str
    completed_count: int
    total_count: int  # 0 if unknown
    delay_seconds: float = 0


def show_progress_bar(job: Job) -> AbstractContextManager[None]:
    """Display the progress that the workers of `job` report, on stderr, until the context exits."""
    reader = ProgressReader(job)

    def read_state() -> _BarState | None:
        progress = reader.read_progress()
        if progress is None:
            return None
        delay_seconds = 0 if progress.stage in _LONG_STAGES else _SHORT_STAGE_DELAY_SECONDS
        description = _DESCRIPTIONS[progress.stage]
        return _BarState(description, " images", progress.completed_count, progress.total_count, delay_seconds)

    return _show_bar(read_state, get_update_interval(job))


def show_task_progress(
    read_counts: Callable[[], tuple[int, int] | None], description: str, unit: str
) -> AbstractContextManager[None]:
    """Display the progress of any graph, on stderr, until the context exits.

    Args:
        read_counts: Returns the numbers of completed tasks and of all tasks, or None while they are unknown.
        description: The text before the bar.
        unit: The name of the tasks, after a space.
    """

    def read_state() -> _BarState | None:
        counts = read_counts()
        if counts is None:
            return None
        completed_count, total_count = counts
        return _BarState(description, unit, completed_count, total_count)

    return _show_bar(read_state, _TASK_POLL_SECONDS)


@contextmanager
def _show_bar(read_state: Callable[[], _BarState | None], interval_seconds: float) -> Iterator[None]:
    stop_event = threading.Event()
    arguments = (read_state, interval_seconds, stop_event)
    thread = threading.Thread(target=_poll_state, args=arguments, name="faceworth-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def _poll_state(
    read_state: Callable[[], _BarState | None], interval_seconds: float, stop_event: threading.Event
) -> None:
    description = None
    bar = tqdm(disable=True)
    while not stop_event.wait(interval_seconds):
        try:
            state = read_state()
            if state is None:
                continue
            if state.description != description:
                bar.close()
                description = state.description
                bar = _create_bar(state)
            bar.update(state.completed_count - bar.n)
        except (OSError, StorageError):  # A finished job deletes the files.
            continue
    bar.close()


def _create_bar(state: _BarState) -> tqdm:
    return tqdm(
        desc=state.description,
        total=state.total_count or None,
        initial=state.completed_count,
        unit=state.unit,
        smoothing=_RATE_SMOOTHING,
        miniters=0,
        mininterval=_TERMINAL_REFRESH_SECONDS if sys.stderr.isatty() else _LOG_REFRESH_SECONDS,
        delay=state.delay_seconds,
        leave=False,
    )
