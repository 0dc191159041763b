"""Running an embedder's stages on one GPU: CUDA graphs over static buffers, and one synchronisation for each batch."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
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
from faceworth.inference.embedder import FaceEmbedder, has_windows
from faceworth.inference.search import CANVAS_SIDE
from faceworth.inference.slots import SLOT_BYTES

_BYTES_PER_ROW = 1 << 20  # The pyramid of an image of 512 x 512


class GpuDevice:
    """Thread-safe once constructed. With `captures`, no other thread may use a GPU during construction."""

    def __init__(
        self, embedder: FaceEmbedder, device: str, resampler: Resampler, batch_size: int, *, captures: bool
    ) -> None:
        self.embedder = embedder
        self.max_rows = batch_size
        self.max_bytes = max(batch_size * _BYTES_PER_ROW, SLOT_BYTES)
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
            for stage in embedder.list_stages(True, CANVAS_SIDE, embedder.dimensions):
                run = partial(stage.run, self._pyramids, self._requests, self._results)
                run()  # Compiles and plans, which a capture must not do, and fails here if memory is short.
                if captures and stage.is_capturable:
                    self.graphs[stage.name] = self._capture_graph(run, memory_pool)
        self._module.synchronize(self._device)

    def embed_in_slices(self, batches: Sequence[ImageBatch]) -> FaceResults:
        """Return the rows of all `batches`, which may exceed `max_rows` and `max_bytes`."""
        row_count = sum(len(batch.requests.levels) for batch in batches)
        if row_count <= self.max_rows and sum(len(batch.pixels) for batch in batches) <= self.max_bytes:
            return self.embed_batches(batches)
        slices = [
            batch._replace(requests=take_rows(batch.requests, slice(start, start + self.max_rows)))
            for batch in batches
            for start in range(0, len(batch.requests.levels), self.max_rows)
        ]
        return concatenate_batches([self.embed_batches([batch]) for batch in slices])

    def embed_batches(self, batches: Sequence[ImageBatch]) -> FaceResults:
        """Return the rows of all `batches`. Their upload overlaps with another thread's computation."""
        offsets = np.cumsum([0, *(len(batch.pixels) for batch in batches)]).tolist()
        requests = concatenate_batches([batch.requests for batch in batches])
        row_counts = [len(batch.requests.levels) for batch in batches]
        requests.levels[..., OFFSET] += np.repeat(offsets[:-1], row_counts)[:, None]
        rows, canvas_side = slice(sum(row_counts)), batches[0].canvas_side
        names = frozenset().union(*(batch.comparator_names for batch in batches))

        if not hasattr(self._thread_state, "stream"):
            self._thread_state.stream = self._create_stream()
        with self._module.stream(upload_stream := self._thread_state.stream):
            staged_requests = map_arrays(self._upload, requests)
            staged_pixels = torch.empty(self.max_bytes, dtype=torch.uint8, device=self._device)
            for batch, offset in zip(batches, offsets, strict=False):
                staged_pixels[offset : offset + len(batch.pixels)].copy_(torch.from_numpy(batch.pixels), True)

        with self._lock, self._module.stream(self._compute_stream):
            self._compute_stream.wait_stream(upload_stream)
            self._pyramids.pixels[: offsets[-1]] = staged_pixels[: offsets[-1]]
            put_rows(self._requests, rows, staged_requests)
            for stage in self.embedder.list_stages(has_windows(requests), canvas_side, names):
                if replay := self.graphs.get(stage.name):
                    replay()  # Also computes the stale rows past `rows`, which are ignored
                else:
                    pyramids = replace(self._pyramids, levels=self._requests.levels[rows])
                    stage.run(pyramids, take_rows(self._requests, rows), take_rows(self._results, rows))
            results = map_arrays(lambda tensor: tensor[rows].to("cpu", non_blocking=True, copy=True), self._results)
            # A blocking event leaves the core to the decoders while it waits.
            event = torch.cuda.Event(blocking=True) if self._device.type == "cuda" else torch.cpu.Event()
            event.record(self._compute_stream)
        event.synchronize()  # The staged tensors are in use until here.
        return map_arrays(torch.Tensor.numpy, results)

    def _capture_graph(self, run: Callable[[], None], memory_pool: Any) -> Callable[[], None]:
        """Return a function that replays the kernels of `run`."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=memory_pool, stream=self._compute_stream, capture_error_mode="thread_local"):
            run()
        return graph.replay

    def _upload(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device, non_blocking=True)

    def _create_stream(self) -> torch.cuda.Stream:
        return self._module.Stream(self._device)
