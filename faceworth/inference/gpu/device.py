"""Running an embedder's stages on one GPU: CUDA graphs over static buffers, and one synchronisation for each batch."""

import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from faceworth.imaging.pyramid import OFFSET, Pyramids, Resampler
from faceworth.inference.batches import (
    FaceResults,
    ImageBatch,
    concatenate_batches,
    create_requests,
    map_arrays,
    put_rows,
    take_rows,
)
from faceworth.inference.decode_buffers import DECODE_BUFFER_BYTES
from faceworth.inference.embedder import FaceEmbedder, has_windows
from faceworth.inference.search import CANVAS_SIDE

_BYTES_PER_ROW = 1 << 20  # The pyramid of an image of 512 x 512


class GpuDevice:
    """One GPU's models and static buffers. Thread-safe once constructed.

    Args:
        embedder: The models, already on `device`.
        device: torch's name of the GPU.
        resampler: The function that resamples crops there.
        batch_size: The number of rows of the static buffers.
        captures: Whether to capture the stages in CUDA graphs. Then no other thread may use a GPU during construction.
    """

    def __init__(
        self, embedder: FaceEmbedder, device: str, resampler: Resampler, batch_size: int, *, captures: bool
    ) -> None:
        self.embedder = embedder
        self.max_rows = batch_size
        self.max_bytes = max(batch_size * _BYTES_PER_ROW, DECODE_BUFFER_BYTES)
        self._device = torch.device(device)
        self._module = torch.get_device_module(device)
        self._requests = map_arrays(self._upload, create_requests(batch_size))
        self._results = map_arrays(self._upload, embedder.create_results(batch_size))
        pixels = torch.zeros(self.max_bytes, dtype=torch.uint8, device=device)
        self._pyramids = Pyramids(pixels, self._requests.levels, resampler)
        self._compute_stream = self._create_stream()
        self._lock = threading.Lock()
        self._thread_state = threading.local()
        self.graphs: dict[str, Callable[[], None]] = {}
        self._module.synchronize(self._device)
        with self._module.stream(self._compute_stream):
            memory_pool = torch.cuda.graph_pool_handle() if captures else None
            for stage in embedder.list_stages(True, CANVAS_SIDE, embedder.model_names):
                run_stage = partial(stage.run, self._pyramids, self._requests, self._results)
                run_stage()  # Compiles and plans, which a capture must not do, and fails here if memory is short.
                if captures and stage.is_capturable:
                    self.graphs[stage.name] = self._capture_graph(run_stage, memory_pool)
        self._module.synchronize(self._device)

    def embed_in_slices(self, batches: Sequence[ImageBatch]) -> FaceResults:
        """Return the rows of all `batches`, which may exceed `max_rows` and `max_bytes`."""
        row_count = sum(batch.row_count for batch in batches)
        byte_count = sum(len(batch.pixels) for batch in batches)
        if row_count <= self.max_rows and byte_count <= self.max_bytes:
            return self.embed_batches(batches)
        results = []
        for batch in batches:
            for start in range(0, batch.row_count, self.max_rows):
                batch_slice = batch.select_rows(slice(start, start + self.max_rows))
                results.append(self.embed_batches([batch_slice]))
        return concatenate_batches(results)

    def embed_batches(self, batches: Sequence[ImageBatch]) -> FaceResults:
        """Return the rows of all `batches`. Their upload overlaps with another thread's computation."""
        *offsets, byte_count = accumulate((len(batch.pixels) for batch in batches), initial=0)
        row_counts = [batch.row_count for batch in batches]
        rows = slice(sum(row_counts))
        requests = concatenate_batches([batch.requests for batch in batches])
        requests.levels[..., OFFSET] += np.repeat(offsets, row_counts)[:, None]
        model_names = {name for batch in batches for name in batch.model_names}

        upload_stream = self._get_upload_stream()
        with self._module.stream(upload_stream):
            staged_requests = map_arrays(self._upload, requests)
            staged_pixels = torch.empty(self.max_bytes, dtype=torch.uint8, device=self._device)
            for batch, offset in zip(batches, offsets, strict=True):
                target = staged_pixels[offset : offset + len(batch.pixels)]
                target.copy_(torch.from_numpy(batch.pixels), non_blocking=True)

        with self._lock, self._module.stream(self._compute_stream):
            self._compute_stream.wait_stream(upload_stream)
            self._pyramids.pixels[:byte_count] = staged_pixels[:byte_count]
            put_rows(self._requests, rows, staged_requests)
            self._enqueue_stages(rows, has_windows(requests), batches[0].canvas_side, model_names)
            results = map_arrays(_download, take_rows(self._results, rows))
            # A blocking event leaves the core to the decoders while it waits.
            event = torch.cuda.Event(blocking=True) if self._device.type == "cuda" else torch.cpu.Event()
            event.record(self._compute_stream)
        event.synchronize()  # The staged tensors are in use until here.
        return map_arrays(torch.Tensor.numpy, results)

    def _enqueue_stages(
        self, rows: slice, needs_detection: bool, canvas_side: int, model_names: Collection[str]
    ) -> None:
        """Launch each stage on `rows` of the static buffers, from its CUDA graph if it has one."""
        for stage in self.embedder.list_stages(needs_detection, canvas_side, model_names):
            if stage.name in self.graphs:
                replay_graph = self.graphs[stage.name]
                replay_graph()  # Also computes the stale rows past `rows`, which are ignored
            else:
                pyramids = replace(self._pyramids, levels=self._requests.levels[rows])
                stage.run(pyramids, take_rows(self._requests, rows), take_rows(self._results, rows))

    def _capture_graph(self, run: Callable[[], None], memory_pool: Any) -> Callable[[], None]:
        """Return a function that replays the kernels of `run`."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=memory_pool, stream=self._compute_stream, capture_error_mode="thread_local"):
            run()
        return graph.replay

    def _upload(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device, non_blocking=True)

    def _get_upload_stream(self) -> torch.cuda.Stream:
        """Return the calling thread's own stream."""
        if not hasattr(self._thread_state, "stream"):
            self._thread_state.stream = self._create_stream()
        return self._thread_state.stream

    def _create_stream(self) -> torch.cuda.Stream:
        return self._module.Stream(self._device)


def _download(tensor: torch.Tensor) -> torch.Tensor:
    """Start a copy of `tensor` to the host. It is valid after the current stream's next synchronisation."""
    return tensor.to("cpu", non_blocking=True, copy=True)
