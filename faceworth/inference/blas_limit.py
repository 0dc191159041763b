"""Keeping NumPy's BLAS to one thread during inference, where its pool would spin against the engine's threads."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from threadpoolctl import threadpool_limits


class SharedBlasLimit:
    """A process-wide limit that lasts while any thread is in `apply`."""

    def __init__(self) -> None:
        self._lock, self._user_count = threading.Lock(), 0
        self._limit = ExitStack()

    @contextmanager
    def apply(self) -> Iterator[None]:
        self._add_users(1)
        try:
            yield
        finally:
            self._add_users(-1)

    def _add_users(self, count: int) -> None:
        with self._lock:
            if not self._user_count:
                # threadpoolctl ignores a restore from any thread but the one that set the limit.
                self._owner = ThreadPoolExecutor(1, "faceworth-blas")
                self._owner.submit(lambda: self._limit.enter_context(threadpool_limits(1, "blas"))).result()
            self._user_count += count
            if not self._user_count:
                self._owner.submit(self._limit.close).result()
                self._owner.shutdown()
