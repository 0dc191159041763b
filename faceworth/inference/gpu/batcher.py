"""Merging the small batches of many threads into full batches for the GPUs."""

import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from faceworth.imaging.pyramid import OFFSET
from faceworth.inference.batches import FaceResults, ImageBatch, concatenate_batches, take_rows

_THREADS_PER_DEVICE = 2  # One uploads while the other's batch is computed.


class Device(Protocol):
    """A GPU with its models, and the largest number of rows and of pixel bytes that one call takes."""

    max_rows: int
    max_bytes: int

    def embed_batches(self, batches: Sequence[ImageBatch]) -> FaceResults:
        """Return the rows of all `batches`, which have the same canvas side and together fit the limits."""


@dataclass(eq=False)
class _Submission:
    """One call of `embed_batch`, which devices take in one or more parts."""

    remainder: ImageBatch  # The rows that no device has taken
    futures: list[Future[FaceResults]] = field(default_factory=list)  # One for each part
    is_taken: threading.Event = field(default_factory=threading.Event)


class _Part(NamedTuple):
    """Rows of one submission that a device has taken."""

    batch: ImageBatch
    future: Future[FaceResults]


class Batcher:
    """A queue of rows that all devices take from.

    A device never waits for a batch to fill: when it is the bottleneck, enough rows are always queued.
    """

    def __init__(self, devices: Sequence[Device]) -> None:
        self._queue: deque[_Submission] = deque()
        self._condition = threading.Condition()
        self._is_closed = False
        self._threads = []
        for device in devices:
            for _ in range(_THREADS_PER_DEVICE):
                thread = threading.Thread(
                    target=self._serve_device, args=[device], name="faceworth-device", daemon=True
                )
                thread.start()
                self._threads.append(thread)

    def embed_batch(self, batch: ImageBatch) -> FaceResults:
        """Queue `batch`, and block until every row is computed. Thread-safe."""
        submission = _Submission(batch)
        with self._condition:
            self._queue.append(submission)
            self._condition.notify()
        submission.is_taken.wait()
        return concatenate_batches([future.result() for future in submission.futures])

    def close(self) -> None:
        """Finish the queued batches and stop."""
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()
        for thread in self._threads:
            thread.join()

    def _serve_device(self, device: Device) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._queue or self._is_closed)
                if not self._queue:
                    return
                parts = self._take_parts(device)
                if self._queue:
                    self._condition.notify()
            _embed_parts(device, parts)

    def _take_parts(self, device: Device) -> list[_Part]:
        """Dequeue as many rows with the oldest submission's canvas side as fit `device`."""
        parts = []
        free_rows = device.max_rows
        free_bytes = device.max_bytes
        canvas_side = self._queue[0].remainder.canvas_side
        for submission in list(self._queue):
            if free_rows == 0:
                break
            batch = submission.remainder
            if batch.canvas_side != canvas_side or len(batch.pixels) > free_bytes:
                continue
            future: Future[FaceResults] = Future()
            submission.futures.append(future)
            if batch.row_count > free_rows:
                batch, submission.remainder = _split_batch(batch, free_rows)
            else:
                self._queue.remove(submission)
                submission.is_taken.set()
            parts.append(_Part(batch, future))
            free_rows -= batch.row_count
            free_bytes -= len(batch.pixels)
        return parts


def _split_batch(batch: ImageBatch, row_count: int) -> tuple[ImageBatch, ImageBatch]:
    """Return the first `row_count` rows and the others, each with only its own pixels."""
    head_requests = take_rows(batch.requests, slice(row_count))
    tail_requests = take_rows(batch.requests, slice(row_count, None))
    tail_offset = tail_requests.levels[0, 0, OFFSET]
    tail_levels = tail_requests.levels.copy()
    tail_levels[..., OFFSET] -= tail_offset
    head = batch._replace(pixels=batch.pixels[:tail_offset], requests=head_requests)
    tail = batch._replace(pixels=batch.pixels[tail_offset:], requests=tail_requests._replace(levels=tail_levels))
    return head, tail


def _embed_parts(device: Device, parts: list[_Part]) -> None:
    """Embed `parts` as one batch, and give each part's future its rows or the device's error."""
    try:
        results = device.embed_batches([part.batch for part in parts])
    except Exception as error:
        for part in parts:
            part.future.set_exception(error)
        return
    start = 0
    for part in parts:
        stop = start + part.batch.row_count
        part.future.set_result(take_rows(results, slice(start, stop)))
        start = stop
