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
        with self._lock:
            self._reference_count += 1

    def release(self) -> None:
        with self._lock:
            self._reference_count -= 1
            if not self._reference_count:
                self._embedder = None
                self._resources.close()

    def submit_task[T](self, plan: Plan, task: Callable[["BlockEmbedder"], T]) -> Future[T]:
        with self._lock:
            if self._embedder is None:
                self._embedder = self._start_embedder(plan)
            return self._pool.submit(task, self._embedder)

    def _start_embedder(self, plan: Plan) -> "BlockEmbedder":
        from faceworth.transforms.embed_block import BlockEmbedder  # A run with nothing to embed imports no backend.

        with ExitStack() as resources:
            resources.callback(_logger.info, "released the models")
            embedder = BlockEmbedder(plan, resources)
            # A block has about four chunks, and some blocks are being read or stored instead.
            self.max_pending_blocks = 2 + embedder.buffer_count // 2
            self._pool = ThreadPoolExecutor(self.max_pending_blocks, "faceworth-blocks")
            resources.callback(self._pool.shutdown, wait=False, cancel_futures=True)
            self._resources = resources.pop_all()
        return embedder
