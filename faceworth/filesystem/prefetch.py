"""An ordered, bounded, threaded `map`."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def prefetch[A, B](function: Callable[[A], B], items: Iterable[A], thread_count: int) -> Iterator[B]:
    """Yield `function(item)` for each item in order, with at most `thread_count` results in memory.

    This is `Executor.map(buffersize=)`, which Python 3.12 on the stock CUDA images lacks.
    """
    if thread_count <= 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(thread_count) as pool:
        futures: deque[Future[B]] = deque()
        for item in items:
            futures.append(pool.submit(function, item))
            if len(futures) >= thread_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()


def call_concurrently[A](function: Callable[[A], object], items: Iterable[A], thread_count: int) -> None:
    """Call `function` on each item in `thread_count` threads, and wait for all calls. The first error propagates."""
    for _ in prefetch(function, items, thread_count):
        pass
