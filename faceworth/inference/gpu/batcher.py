"""Merging the small batches of many threads into full batches for the GPUs."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol

from faceworth.imaging.pyramid import OFFSET
from faceworth.inference.batches import FaceResults, ImageBatch, concatenate_batches, take_rows

_THREADS_PER_DEVICE = 2  # One uploads while the other's batch is computed.


class Device(Protocol):
    max_rows: int
    max_bytes: int

    def embed_batches(self, batches: Sequence[ImageBatch]) -> FaceResults:
        """Return the rows of all `batches`, which have the same canvas side and together fit the limits."""


@dataclass(eq=False)
class _Submission:
    remainder: ImageBatch  # The rows that no device has taken
    futures: list[Future[FaceResults]] = field(default_factory=list)
    is_taken: threading.Event = field(default_factory=threading.Event)


class Batcher:
    """A device never waits for a batch to fill: when it is the bottleneck, enough rows are always queued."""

    def __init__(self, devices: Sequence[Device]) -> None:
        self._queue: deque[_Submission] = deque()
        self._condition, self._is_closed = threading.Condition(), False
        self._threads = [
            threading.Thread(target=self._serve_device, args=[device], name="faceworth-device", daemon=True)
            for device in devices
            for _ in range(_THREADS_PER_DEVICE)
        ]
        for thread in self._threads:
            thread.start()

    def embed_batch(self, batch: ImageBatch) -> FaceResults:
        """Block until every row is computed. Thread-safe."""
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
                pieces = self._take_pieces(device)
                self._condition.notify(bool(self._queue))
            _resolve_futures(pieces, device.embed_batches)

    def _take_pieces(self, device: Device) -> list[tuple[ImageBatch, Future[FaceResults]]]:
        pieces, free_rows, free_bytes = [], device.max_rows, device.max_bytes
        canvas_side = self._queue[0].remainder.canvas_side
        for submission in list(self._queue):
            batch = submission.remainder
            if batch.canvas_side != canvas_side or len(batch.pixels) > free_bytes or not free_rows:
                continue
            future: Future[FaceResults] = Future()
            submission.futures.append(future)
            if len(batch.requests.levels) > free_rows:
                batch, submission.remainder = _split_batch(batch, free_rows)
            else:
                self._queue.remove(submission)
                submission.is_taken.set()
            pieces.append((batch, future))
            free_rows, free_bytes = free_rows - len(batch.requests.levels), free_bytes - len(batch.pixels)
        return pieces


def _split_batch(batch: ImageBatch, row_count: int) -> tuple[ImageBatch, ImageBatch]:
    head, tail = (take_rows(batch.requests, rows) for rows in (slice(row_count), slice(row_count, None)))
    levels = tail.levels.copy()
    levels[..., OFFSET] -= (offset := tail.levels[0, 0, OFFSET])
    return (
        batch._replace(pixels=batch.pixels[:offset], requests=head),
        batch._replace(pixels=batch.pixels[offset:], requests=tail._replace(levels=levels)),
    )


def _resolve_futures(
    pieces: list[tuple[ImageBatch, Future[FaceResults]]], embed_batches: Callable[[list[ImageBatch]], FaceResults]
) -> None:
    try:
        results, start = embed_batches([batch for batch, _ in pieces]), 0
    except Exception as error:
        for _, future in pieces:
            future.set_exception(error)
        return
    for batch, future in pieces:
        future.set_result(take_rows(results, slice(start, start := start + len(batch.requests.levels))))
