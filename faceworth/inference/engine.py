"""Keeping a worker's devices busy: any number of threads submit images, and one engine decodes and embeds them."""

import logging
import math
import os
import queue
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from faceworth.inference.batches import FaceResults, ImageBatch, create_results, put_rows, take_rows
from faceworth.inference.blas_limit import SharedBlasLimit
from faceworth.inference.decode_buffers import DecodeBuffer, start_decoding_processes
from faceworth.inference.embedder import FaceEmbedder, load_embedder
from faceworth.inference.gpu.batcher import Batcher
from faceworth.inference.hardware import get_cpu_count, require_gpus
from faceworth.inference.loader import ImageLoader, ImageReader, LoadedImages
from faceworth.inference.search import ImageTask, create_follow_up
from faceworth.models.handlers import load_graph
from faceworth.models.network import Network
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import InferenceConfig, ModelSet, ModelSpec, Runtime

_MAX_CHUNK_ROWS = 64  # The pyramids of that many typical photos fit one buffer.
_CHUNK_ROW_MULTIPLE = 8  # The CPU's batch size, so that few batches are padded
_UNRESERVED_BYTES = 64 << 20  # What a thread may use to decode one image without waiting for the budget
_MEMORY_BUDGET_BYTES = 1 << 30  # Shared by larger images. One that exceeds it is decoded alone.
_MAX_PROCESSES_PER_GPU = 16  # Bounds the decoders' memory on a machine with many cores
_BUFFERS_PER_PROCESS = 2  # A process decodes into one while the other is embedded.
_MIN_BUFFERS_PER_GPU = 16  # Four full batches of chunks

type ProgressCallback = Callable[[int], object]  # Receives a count of finished images

_logger = logging.getLogger(__name__)


@dataclass
class EmbeddedImages:
    """One row for each task. A row has a face if `results.is_complete`, and is unreadable if it is in `errors`."""

    results: FaceResults
    digests: list[int | None]
    errors: dict[int, str] = field(default_factory=dict)


class _RowTask(NamedTuple):
    """A task, and the row of the output that it fills."""

    row: int
    task: ImageTask


@dataclass(frozen=True)
class _Call:
    """What the chunks of one call of the engine share."""

    loader: ImageLoader
    model_names: frozenset[str]
    on_progress: ProgressCallback
    output: EmbeddedImages


class MemoryBudget:
    """A number of bytes that threads reserve and return."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._free_bytes = capacity
        self._condition = threading.Condition()

    @contextmanager
    def reserve(self, byte_count: int) -> Iterator[None]:
        """Block until `byte_count`, or the whole capacity if that is less, is free."""
        byte_count = min(byte_count, self._capacity)
        with self._condition:
            self._condition.wait_for(lambda: self._free_bytes >= byte_count)
            self._free_bytes -= byte_count
        try:
            yield
        finally:
            with self._condition:
                self._free_bytes += byte_count
                self._condition.notify_all()


def _ignore_progress(image_count: int) -> None:
    pass


class EmbeddingEngine:
    """Splits tasks into chunks, decodes each chunk into a buffer, and embeds it from there. Thread-safe.

    The chunks depend only on the tasks of one call, and a CPU embeds each chunk separately, so its results are
    reproducible to the bit.

    Args:
        list_embedders: Returns the current models of each device.
        embed_batch: Runs the models on any of the devices.
        loader: Reads and decodes the images.
        buffers: One for each chunk that may be in progress.
        resources: Closing it stops the engine's threads.
    """

    def __init__(
        self,
        list_embedders: Callable[[], Sequence[FaceEmbedder]],
        embed_batch: Callable[[ImageBatch], FaceResults],
        loader: ImageLoader,
        buffers: Sequence[DecodeBuffer],
        resources: ExitStack,
    ) -> None:
        embedder = list_embedders()[0]
        self.dimensions = embedder.dimensions
        self.quality_model_names = embedder.quality_model_names
        self.model_names = embedder.model_names
        self.buffer_count = len(buffers)
        self._list_embedders = list_embedders
        self._embed_batch = embed_batch
        self._loader = loader
        self._budget = MemoryBudget(_MEMORY_BUDGET_BYTES)
        self._blas_limit = SharedBlasLimit()
        self._free_buffers: queue.SimpleQueue[DecodeBuffer] = queue.SimpleQueue()
        for buffer in buffers:
            self._free_buffers.put(buffer)
        self._pool = ThreadPoolExecutor(len(buffers), "faceworth-chunks")
        resources.callback(self._pool.shutdown, cancel_futures=True)

    def list_runtimes(self) -> set[tuple[str, Runtime]]:
        """Return each table's name with its current runtime on each device. A GPU's changes when it falls back."""
        runtimes: set[tuple[str, Runtime]] = set()
        for embedder in self._list_embedders():
            runtimes.update(embedder.runtimes.items())
        return runtimes

    def compute_digests(self, tasks: Sequence[ImageTask]) -> list[int | None]:
        """Return the digest of each file, or None where it cannot be read."""
        loader = replace(self._loader, decodes=False)
        return self._run_tasks(tasks, loader, (), _ignore_progress).digests

    def embed_images(
        self, tasks: Sequence[ImageTask], model_names: Collection[str], on_progress: ProgressCallback = _ignore_progress
    ) -> EmbeddedImages:
        """Find each task's face, and run the comparators and quality models in `model_names` on it.

        The call blocks until all `tasks` are done. `on_progress` may raise to cancel it.
        """
        with self._blas_limit.apply():
            return self._run_tasks(tasks, self._loader, model_names, on_progress)

    def _run_tasks(
        self,
        tasks: Sequence[ImageTask],
        loader: ImageLoader,
        model_names: Collection[str],
        on_progress: ProgressCallback,
    ) -> EmbeddedImages:
        results = create_results(len(tasks), list(self.dimensions.values()), len(self.quality_model_names))
        output = EmbeddedImages(results, [None] * len(tasks))
        run_chunk = partial(self._run_chunk, _Call(loader, frozenset(model_names), on_progress, output))
        pending = [_RowTask(row, task) for row, task in enumerate(tasks)]
        while pending:
            chunks = list(_split_chunks(pending))
            pending = []
            for follow_ups in self._pool.map(run_chunk, chunks):
                pending.extend(follow_ups)
        return output

    def _run_chunk(self, call: _Call, chunk: list[_RowTask]) -> list[_RowTask]:
        """Write the chunk's rows of the output, and return its follow-up tasks."""
        follow_ups = []
        remaining = chunk
        reserved_bytes = 0
        buffer = self._free_buffers.get()
        try:
            while remaining:  # A load stops at a full buffer, or at an image that needs a reservation.
                call.on_progress(0)  # Lets the caller cancel
                tasks = [task for _, task in remaining]
                with self._budget.reserve(reserved_bytes):
                    loaded = buffer.load_images(call.loader, tasks, max(reserved_bytes, _UNRESERVED_BYTES))
                processed = remaining[: len(loaded.digests)]
                remaining = remaining[len(processed) :]
                reserved_bytes = loaded.required_bytes
                _record_reads(processed, loaded, call.output)
                new_follow_ups = self._embed_loaded_images(call, processed, loaded, buffer)
                call.on_progress(len(processed) - len(new_follow_ups))
                follow_ups.extend(new_follow_ups)
        finally:
            self._free_buffers.put(buffer)
        return follow_ups

    def _embed_loaded_images(
        self, call: _Call, chunk: list[_RowTask], loaded: LoadedImages, buffer: DecodeBuffer
    ) -> list[_RowTask]:
        """Write the rows of the images that were decoded, and return their follow-up tasks."""
        decoded = [chunk[index] for index in loaded.decoded_indices]
        if not decoded:
            return []
        pixels = buffer.pixels[: loaded.byte_count]
        results = self._embed_batch(ImageBatch(pixels, loaded.requests, decoded[0].task.canvas_side, call.model_names))
        if not results.is_finite.all():
            uri = decoded[results.is_finite.argmin()].task.uri
            raise FaceworthError(
                f"a model returns NaN or infinite values for {uri}; check its weights and its --preprocess"
            )
        put_rows(call.output.results, np.array([row for row, _ in decoded]), results)
        follow_ups = []
        for index in np.flatnonzero(~results.is_complete).tolist():
            row, task = decoded[index]
            follow_up = create_follow_up(task, take_rows(loaded.requests, index), take_rows(results, index))
            if follow_up is not None:
                follow_ups.append(_RowTask(row, follow_up))
        return follow_ups


def _record_reads(chunk: list[_RowTask], loaded: LoadedImages, output: EmbeddedImages) -> None:
    for index, (row, _) in enumerate(chunk):
        digest = loaded.digests[index]
        # The first digest is kept, so that a file that changes between two attempts is recomputed by the next run.
        if digest is None or output.digests[row] is None:
            output.digests[row] = digest
        if index in loaded.errors:
            output.errors[row] = loaded.errors[index]


def _split_chunks(row_tasks: list[_RowTask]) -> Iterator[list[_RowTask]]:
    """Yield chunks of similar size, each with one canvas side."""
    groups_by_side = defaultdict(list)
    for row_task in row_tasks:
        groups_by_side[row_task.task.canvas_side].append(row_task)
    for group in groups_by_side.values():
        chunk_count = math.ceil(len(group) / _MAX_CHUNK_ROWS)
        chunk_size = math.ceil(len(group) / chunk_count / _CHUNK_ROW_MULTIPLE) * _CHUNK_ROW_MULTIPLE
        for start in range(0, len(group), chunk_size):
            yield group[start : start + chunk_size]


def start_engine(
    config: InferenceConfig, models: ModelSet, read_images: ImageReader, resources: ExitStack
) -> EmbeddingEngine:
    """Load the models on the CPU, or on every GPU. Closing `resources` stops the engine and frees the devices."""
    loader = ImageLoader(read_images, models.has_detector)
    if config.device == "cpu":
        engine = _start_cpu_engine(config, models, loader, resources)
    else:
        engine = _start_gpu_engine(config, models, loader, resources)
    for name, runtime in engine.list_runtimes():
        _logger.info("process %d loaded %s on %s: %s", os.getpid(), name, config.device, runtime)
    return engine


def detect_faces(detector: ModelSpec, tasks: Sequence[ImageTask], read_images: ImageReader) -> np.ndarray:
    """Return each task's face, or NaN. It is for a few images, and compiles nothing."""
    from faceworth.models.onnxruntime_network import load_onnxruntime_network

    def load_network(spec: ModelSpec, side: int) -> Network:
        return load_onnxruntime_network(load_graph(spec), side)

    models = ModelSet(detector)
    embedder = load_embedder(InferenceConfig("cpu", "float32"), models, load_network)
    loader = ImageLoader(read_images, models.has_detector)
    with ExitStack() as resources:
        engine = EmbeddingEngine(lambda: [embedder], embedder.locate_faces, loader, [DecodeBuffer()], resources)
        results = engine.embed_images(tasks, ()).results
    return np.where(results.is_complete[:, None], results.faces, np.nan)


def _start_cpu_engine(
    config: InferenceConfig, models: ModelSet, loader: ImageLoader, resources: ExitStack
) -> EmbeddingEngine:
    from faceworth.inference.cpu_loading import load_cpu_embedder  # A GPU worker needs no OpenVINO.

    embedder = load_cpu_embedder(config, models)
    buffers = [DecodeBuffer() for _ in range(get_cpu_count() + 1)]
    return EmbeddingEngine(lambda: [embedder], embedder.embed_batch, loader, buffers, resources)


def _start_gpu_engine(
    config: InferenceConfig, models: ModelSet, loader: ImageLoader, resources: ExitStack
) -> EmbeddingEngine:
    gpus = require_gpus()
    buffers = _create_gpu_buffers(loader, len(gpus), resources)  # The processes start while the models load.
    from faceworth.inference.gpu.loading import load_gpus

    devices = load_gpus(gpus, config, models, [buffer.pixels for buffer in buffers], resources)
    batcher = Batcher(devices)
    resources.callback(batcher.close)

    def list_embedders() -> list[FaceEmbedder]:
        return [device.embedder for device in devices]

    return EmbeddingEngine(list_embedders, batcher.embed_batch, loader, buffers, resources)


def _create_gpu_buffers(loader: ImageLoader, gpu_count: int, resources: ExitStack) -> list[DecodeBuffer]:
    process_count = min(get_cpu_count(), _MAX_PROCESSES_PER_GPU * gpu_count)
    buffer_count = max(_BUFFERS_PER_PROCESS * process_count, _MIN_BUFFERS_PER_GPU * gpu_count)
    if sys.platform != "linux":
        return [DecodeBuffer() for _ in range(buffer_count)]
    return start_decoding_processes(loader, process_count, buffer_count, resources)
