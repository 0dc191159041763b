"""Keeping NumPy's BLAS to one thread during inference, where its pool would compete with the engine's threads."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from threadpoolctl import threadpool_limits


class SharedBlasLimit:
    """A process-wide limit that lasts while any thread is in `apply`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reference_count = 0

    @contextmanager
    def apply(self) -> Iterator[None]:
        """Limit BLAS to one thread, at least until the `with` block ends."""
        self._retain()
        try:
            yield
        finally:
            self._release()

    def _retain(self) -> None:
        with self._lock:
            if self._reference_count == 0:
                # threadpoolctl ignores a restore from any thread but the one that set the limit.
                self._owner_thread = ThreadPoolExecutor(1, "faceworth-blas")
                self._limit = self._owner_thread.submit(threadpool_limits, 1, "blas").result()
            self._reference_count += 1

    def _release(self) -> None:
        with self._lock:
            self._reference_count -= 1
            if self._reference_count == 0:
                self._owner_thread.submit(self._limit.restore_original_limits).result()
                self._owner_thread.shutdown()
