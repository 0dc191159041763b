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

import numpy as np

from faceworth.inference.batches import FaceResults, ImageBatch, create_results, put_rows, take_rows
from faceworth.inference.blas_limit import SharedBlasLimit
from faceworth.inference.embedder import FaceEmbedder, load_embedder
from faceworth.inference.gpu.batcher import Batcher
from faceworth.inference.hardware import get_cpu_count, require_gpus
from faceworth.inference.loader import ImageLoader, ImageReader, LoadedImages
from faceworth.inference.search import ImageTask, create_follow_up
from faceworth.inference.slots import Slot, start_process_slots
from faceworth.models.network import Network
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import InferenceConfig, ModelSpec, Runtime

_MAX_CHUNK_ROWS, _CHUNK_ROW_MULTIPLE = 64, 8
_UNRESERVED_BYTES = 64 << 20  # What a slot may use to decode one image without waiting for the budget
_MEMORY_BUDGET_BYTES = 1 << 30  # Shared by larger images. One that exceeds it is decoded alone.
_MAX_PROCESSES_PER_GPU, _MIN_SLOTS_PER_GPU = 16, 16

type _Chunk = list[tuple[int, ImageTask]]  # Each task with its row in the output

_logger = logging.getLogger(__name__)


@dataclass
class EmbeddedImages:
    """One row for each task. A row has a face if `results.is_complete`, and is unreadable if it is in `errors`."""

    results: FaceResults
    digests: list[int | None]
    errors: dict[int, str] = field(default_factory=dict)


class MemoryBudget:
    def __init__(self, capacity: int) -> None:
        self._capacity, self._free_bytes, self._condition = capacity, capacity, threading.Condition()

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


class EmbeddingEngine:
    """Thread-safe. Tasks are cut into chunks; each chunk takes a slot, is decoded into it, and is embedded from it.

    The cuts depend only on the tasks of one call, and a CPU embeds each chunk separately, so its results are
    reproducible to the bit.
    """

    def __init__(
        self,
        list_embedders: Callable[[], Sequence[FaceEmbedder]],
        embed_batch: Callable[[ImageBatch], FaceResults],
        loader: ImageLoader,
        slots: Sequence[Slot],
        resources: ExitStack,
    ) -> None:
        self.dimensions = list_embedders()[0].dimensions
        self.slot_count = len(slots)
        self._list_embedders = list_embedders
        self._embed_batch = embed_batch
        self._loader = loader
        self._budget = MemoryBudget(_MEMORY_BUDGET_BYTES)
        self._blas_limit = SharedBlasLimit()
        self._free_slots: queue.SimpleQueue[Slot] = queue.SimpleQueue()
        for slot in slots:
            self._free_slots.put(slot)
        self._pool = ThreadPoolExecutor(len(slots), "faceworth-chunks")
        resources.callback(self._pool.shutdown, cancel_futures=True)

    def list_runtimes(self) -> set[tuple[str, Runtime]]:
        """Return each table's name with its current runtime on each device. A GPU's changes when it falls back."""
        return {item for embedder in self._list_embedders() for item in embedder.runtimes.items()}

    def compute_digests(self, tasks: Sequence[ImageTask]) -> list[int | None]:
        """Return the digest of each file, or None where it cannot be read."""
        loader = replace(self._loader, decodes=False)
        return self._run_tasks(tasks, loader, frozenset(), int).digests

    def embed_images(
        self, tasks: Sequence[ImageTask], comparator_names: Collection[str], on_progress: Callable[[int], object] = int
    ) -> EmbeddedImages:
        """Block until all `tasks` are done. `on_progress` receives counts of finished images; it may raise."""
        with self._blas_limit.apply():
            return self._run_tasks(tasks, self._loader, frozenset(comparator_names), on_progress)

    def _run_tasks(
        self,
        tasks: Sequence[ImageTask],
        loader: ImageLoader,
        names: frozenset[str],
        on_progress: Callable[[int], object],
    ) -> EmbeddedImages:
        output = EmbeddedImages(create_results(len(tasks), list(self.dimensions.values())), [None] * len(tasks))
        pending = list(enumerate(tasks))
        run_chunk = partial(self._run_chunk, loader, names, output, on_progress)
        while pending:
            pending = [task for follow_ups in self._pool.map(run_chunk, _split_chunks(pending)) for task in follow_ups]
        return output

    def _run_chunk(
        self,
        loader: ImageLoader,
        names: frozenset[str],
        output: EmbeddedImages,
        on_progress: Callable[[int], object],
        chunk: _Chunk,
    ) -> _Chunk:
        """Write the chunk's rows of `output`, and return its follow-up tasks."""
        follow_ups: _Chunk = []
        slot, reserved_bytes = self._free_slots.get(), 0
        try:
            while chunk:
                on_progress(0)
                with self._budget.reserve(reserved_bytes):
                    tasks = [task for _, task in chunk]
                    loaded = slot.load_images(loader, tasks, max(reserved_bytes, _UNRESERVED_BYTES))
                done, chunk = chunk[: len(loaded.digests)], chunk[len(loaded.digests) :]
                _record_reads(done, loaded, output)
                new_follow_ups = self._embed_loaded_images(done, loaded, slot, names, output)
                on_progress(len(done) - len(new_follow_ups))
                follow_ups, reserved_bytes = follow_ups + new_follow_ups, loaded.required_bytes
        finally:
            self._free_slots.put(slot)
        return follow_ups

    def _embed_loaded_images(
        self,
        chunk: _Chunk,
        loaded: LoadedImages,
        slot: Slot,
        names: frozenset[str],
        output: EmbeddedImages,
    ) -> _Chunk:
        if not loaded.decoded_indices:
            return []
        chunk, requests = [chunk[index] for index in loaded.decoded_indices], loaded.requests
        results = self._embed_batch(
            ImageBatch(slot.pixels[: loaded.byte_count], requests, chunk[0][1].canvas_side, names)
        )
        if not results.is_finite.all():
            uri = chunk[results.is_finite.argmin()][1].uri
            raise FaceworthError(f"a model returns NaN or infinite values for {uri}; check its weights")
        put_rows(output.results, np.array([row for row, _ in chunk]), results)
        follow_ups = []
        for index in np.flatnonzero(~results.is_complete):
            row, task = chunk[index]
            follow_up = create_follow_up(task, take_rows(requests, int(index)), take_rows(results, int(index)))
            if follow_up:
                follow_ups.append((row, follow_up))
        return follow_ups


def _record_reads(chunk: _Chunk, loaded: LoadedImages, output: EmbeddedImages) -> None:
    for index, ((row, _), digest) in enumerate(zip(chunk, loaded.digests, strict=True)):
        # The first digest is kept, so that a file that changes between two attempts is recomputed by the next run.
        output.digests[row] = None if digest is None else output.digests[row] or digest
        if index in loaded.errors:
            output.errors[row] = loaded.errors[index]


def _split_chunks(tasks: _Chunk) -> Iterator[_Chunk]:
    """Yield chunks of similar size, each with one canvas side."""
    tasks_by_side = defaultdict(list)
    for row, task in tasks:
        tasks_by_side[task.canvas_side].append((row, task))
    for group in tasks_by_side.values():
        chunk_count = math.ceil(len(group) / _MAX_CHUNK_ROWS)
        size = math.ceil(len(group) / chunk_count / _CHUNK_ROW_MULTIPLE) * _CHUNK_ROW_MULTIPLE
        yield from (group[start : start + size] for start in range(0, len(group), size))


def start_engine(
    config: InferenceConfig,
    detector: ModelSpec,
    comparators: Sequence[ModelSpec],
    read_images: ImageReader,
    resources: ExitStack,
) -> EmbeddingEngine:
    """Load the models on the CPU, or on every GPU. Closing `resources` stops the engine and frees the devices."""
    loader = ImageLoader(read_images, has_detector=detector.kind != "none")
    start_on_device = _start_cpu_engine if config.device == "cpu" else _start_gpu_engine
    engine = start_on_device(config, detector, comparators, loader, resources)
    for name, runtime in engine.list_runtimes():
        _logger.info("process %d loaded %s on %s: %s", os.getpid(), name, config.device, runtime)
    return engine


def _start_cpu_engine(
    config: InferenceConfig,
    detector: ModelSpec,
    comparators: Sequence[ModelSpec],
    loader: ImageLoader,
    resources: ExitStack,
) -> EmbeddingEngine:
    from faceworth.inference.cpu_loading import load_cpu_embedder  # A GPU worker needs no OpenVINO.

    embedder = load_cpu_embedder(config, detector, comparators)
    slots = [Slot() for _ in range(get_cpu_count() + 1)]
    return EmbeddingEngine(lambda: [embedder], embedder.embed_batch, loader, slots, resources)


def _start_gpu_engine(
    config: InferenceConfig,
    detector: ModelSpec,
    comparators: Sequence[ModelSpec],
    loader: ImageLoader,
    resources: ExitStack,
) -> EmbeddingEngine:
    gpus = require_gpus()
    slots = _start_gpu_slots(loader, len(gpus), resources)  # The processes start while the models load.
    from faceworth.inference.gpu.loading import load_gpus

    devices = load_gpus(gpus, config, detector, comparators, [slot.pixels for slot in slots], resources)
    batcher = Batcher(devices)
    resources.callback(batcher.close)
    return EmbeddingEngine(
        lambda: [device.embedder for device in devices], batcher.embed_batch, loader, slots, resources
    )


def detect_faces(detector: ModelSpec, tasks: Sequence[ImageTask], read_images: ImageReader) -> np.ndarray:
    """Return each task's face, or NaN. It is for a few images, and compiles nothing."""
    from faceworth.models.onnx_graph import load_graph
    from faceworth.models.onnxruntime_network import load_onnxruntime_network

    def load_network(spec: ModelSpec, side: int) -> Network:
        return load_onnxruntime_network(load_graph(spec), side)

    embedder = load_embedder(InferenceConfig("cpu", "float32"), detector, (), load_network)
    with ExitStack() as resources:
        loader = ImageLoader(read_images, has_detector=detector.kind != "none")
        engine = EmbeddingEngine(lambda: [embedder], embedder.embed_batch, loader, [Slot()], resources)
        results = engine.embed_images(tasks, ()).results
    return np.where(results.is_complete[:, None], results.faces, np.nan)


def _start_gpu_slots(loader: ImageLoader, gpu_count: int, resources: ExitStack) -> list[Slot]:
    process_count = min(get_cpu_count(), _MAX_PROCESSES_PER_GPU * gpu_count)
    slot_count = max(2 * process_count, _MIN_SLOTS_PER_GPU * gpu_count)  # A process decodes while a slot is embedded.
    if sys.platform != "linux":
        return [Slot() for _ in range(slot_count)]
    return start_process_slots(loader, process_count, slot_count, resources)
