"""The models and threads that all embedding DoFns of a process share."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import TYPE_CHECKING

from faceworth.schemas.stages import Plan

if TYPE_CHECKING:
    from faceworth.transforms.embed_block import BlockEmbedder

# A block has about four chunks, so half as many blocks as buffers keep every buffer in use.
_BUFFERS_PER_PENDING_BLOCK = 2
_BLOCKS_IN_STORAGE_IO = 2  # These are being read or written, and use no buffer.

_logger = logging.getLogger(__name__)


class EmbeddingWorker:
    """A process's models, decoders and storage threads. They start with the first task, which brings the plan."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._resources = ExitStack()
        self._reference_count = 0
        self._embedder: BlockEmbedder | None = None
        self.max_pending_blocks = 0

    def retain(self) -> None:
        """Keep the models loaded until the matching call of `release`."""
        with self._lock:
            self._reference_count += 1

    def release(self) -> None:
        """Undo one `retain`. The last call frees the models and stops the threads."""
        with self._lock:
            self._reference_count -= 1
            if self._reference_count == 0:
                self._embedder = None
                self._resources.close()

    def submit_task[T](self, plan: Plan, task: Callable[["BlockEmbedder"], T]) -> Future[T]:
        """Run `task` in one of the worker's threads. The first call loads the models of `plan`."""
        with self._lock:
            if self._embedder is None:
                self._embedder = self._start_embedder(plan)
            return self._pool.submit(task, self._embedder)

    def _start_embedder(self, plan: Plan) -> "BlockEmbedder":
        from faceworth.transforms.embed_block import BlockEmbedder  # A run with nothing to embed imports no backend.

        with ExitStack() as resources:
            resources.callback(_logger.info, "released the models")
            embedder = BlockEmbedder(plan, resources)
            self.max_pending_blocks = _BLOCKS_IN_STORAGE_IO + embedder.buffer_count // _BUFFERS_PER_PENDING_BLOCK
            self._pool = ThreadPoolExecutor(self.max_pending_blocks, "faceworth-blocks")
            resources.callback(self._pool.shutdown, wait=False, cancel_futures=True)
            self._resources = resources.pop_all()
        return embedder
