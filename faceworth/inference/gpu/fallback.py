"""Keeping a GPU's results right when a faster mode overflows or fails."""

import threading
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from faceworth.inference.batches import FaceResults, ImageBatch, put_rows
from faceworth.inference.embedder import FaceEmbedder
from faceworth.inference.gpu.device import GpuDevice
from faceworth.models.network import summarize_error
from faceworth.schemas.errors import FaceworthError


class OverflowRepair:
    """Computes a row again in float32 where it overflows. The float32 models are loaded at the first overflow."""

    def __init__(self, load_float32_device: Callable[[], GpuDevice]) -> None:
        self._get_float32_device = cache(load_float32_device)
        self._lock = threading.Lock()

    def embed_batches(self, device: GpuDevice, batches: Sequence[ImageBatch]) -> FaceResults:
        """Return the results of `device`, with those that are not finite replaced. Thread-safe."""
        results = device.embed_in_slices(batches)
        if results.is_finite.all():
            return results
        source_rows = [(batch, row) for batch in batches for row in range(batch.row_count)]
        with self._lock:
            for index in np.flatnonzero(~results.is_finite):
                batch, row = source_rows[index]
                image = batch.select_rows(slice(row, row + 1))
                float32_results = self._get_float32_device().embed_batches([image])
                put_rows(results, slice(index, index + 1), float32_results)
        return results


class FallbackDevice:
    """One GPU, which moves to the next mode when a batch fails. Thread-safe.

    A mode can fail after its check: the large canvases are loaded on demand, and other programs allocate memory too.

    Args:
        load_next_mode: Takes the cause of the current mode's failure, which is empty at first. It raises
            FaceworthError if no mode is left.
        repair: Recomputes the rows that overflow.
    """

    def __init__(self, load_next_mode: Callable[[str], GpuDevice], repair: OverflowRepair) -> None:
        self._load_next_mode = load_next_mode
        self._repair = repair
        self._lock = threading.Lock()
        self._device = load_next_mode("")
        self.max_rows = self._device.max_rows
        self.max_bytes = self._device.max_bytes

    @property
    def embedder(self) -> FaceEmbedder:
        """The models in the current mode."""
        return self._device.embedder

    def embed_batches(self, batches: Sequence[ImageBatch]) -> FaceResults:
        """Return the rows of all `batches`. Raises FaceworthError if every mode fails."""
        while True:
            device = self._device
            try:
                return self._repair.embed_batches(device, batches)
            except FaceworthError:
                raise
            except Exception as error:
                failure = summarize_error(error)
            with self._lock:
                if self._device is device:  # Otherwise another thread has already replaced it.
                    self._device = self._load_next_mode(failure)
                    self.max_rows = self._device.max_rows
