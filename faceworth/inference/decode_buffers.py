"""Fixed buffers that images are decoded into. Their number and size bound the read-ahead."""

import ctypes
import math
import mmap
import os
import signal
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache

import cv2
import numpy as np
from loky import BrokenProcessPool, ProcessPoolExecutor

from faceworth.inference.loader import ImageLoader, LoadedImages
from faceworth.inference.search import ImageTask
from faceworth.schemas.errors import FaceworthError

DECODE_BUFFER_BYTES = 32 << 20  # Fits the largest pyramid; see MAX_SOURCE_SIDE.
_DECODER_NICENESS = 5  # The parent's threads, which drive the GPUs, must be scheduled first.
_PARENT_POLL_SECONDS = 0.5
_MFD_CLOEXEC = 1  # From <sys/mman.h>


class DecodeBuffer:
    """A buffer that the calling thread fills."""

    def __init__(self) -> None:
        self.pixels = np.empty(DECODE_BUFFER_BYTES, np.uint8)

    def load_images(self, loader: ImageLoader, tasks: Sequence[ImageTask], max_bytes: int) -> LoadedImages:
        """Decode as many of `tasks` into `pixels` as fit, using at most about `max_bytes` of other memory."""
        return loader.load_images(tasks, self.pixels, max_bytes)


class SharedDecodeBuffer(DecodeBuffer):
    """A buffer that `process` fills, because one interpreter cannot decode as fast as a GPU embeds. Linux only."""

    def __init__(self, process: ProcessPoolExecutor, resources: ExitStack) -> None:
        descriptor = _create_anonymous_file()
        resources.callback(os.close, descriptor)
        os.ftruncate(descriptor, DECODE_BUFFER_BYTES)
        self.pixels = np.frombuffer(mmap.mmap(descriptor, DECODE_BUFFER_BYTES), np.uint8)
        self._process = process
        self._path = f"/proc/{os.getpid()}/fd/{descriptor}"

    def load_images(self, loader: ImageLoader, tasks: Sequence[ImageTask], max_bytes: int) -> LoadedImages:
        """Decode in the buffer's process. Raises FaceworthError if that process has died."""
        try:
            return self._process.submit(_load_shared_images, loader, tasks, self._path, max_bytes).result()
        except BrokenProcessPool:
            raise FaceworthError("a decoding process died, perhaps for lack of memory; rerun to resume") from None


def start_decoding_processes(
    loader: ImageLoader, process_count: int, buffer_count: int, resources: ExitStack
) -> list[DecodeBuffer]:
    """Start the processes, and return at least `buffer_count` buffers that they fill. Closing `resources` ends them."""
    processes = []
    for _ in range(process_count):
        process = ProcessPoolExecutor(1, initializer=_initialize_process, initargs=[os.getpid()])
        resources.callback(process.shutdown, kill_workers=True)
        process.submit(_import_loader, loader)
        processes.append(process)
    buffers: list[DecodeBuffer] = []
    for _ in range(math.ceil(buffer_count / process_count)):
        buffers.extend(SharedDecodeBuffer(process, resources) for process in processes)
    return buffers


def _create_anonymous_file() -> int:
    """Return a descriptor. Unlike /dev/shm, which containers limit to 64 MiB, it has no quota and no name to leak."""
    libc = ctypes.CDLL(None, use_errno=True)  # Portable builds of Python lack os.memfd_create.
    descriptor = libc.memfd_create(b"faceworth-pixels", _MFD_CLOEXEC)
    if descriptor < 0:
        error_number = ctypes.get_errno()
        raise OSError(error_number, f"cannot create shared memory: {os.strerror(error_number)}")
    return descriptor


def _initialize_process(parent_pid: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    os.nice(_DECODER_NICENESS)
    cv2.setNumThreads(1)
    threading.Thread(target=_exit_with_parent, args=[parent_pid], daemon=True).start()


def _import_loader(loader: ImageLoader) -> None:
    """Do nothing. Unpickling `loader` makes a new process import its modules while the parent loads the models."""


def _exit_with_parent(parent_pid: int) -> None:
    """Exit once the parent has ended, because a killed parent cannot shut its processes down."""
    while os.getppid() == parent_pid:
        time.sleep(_PARENT_POLL_SECONDS)
    os._exit(1)


def _load_shared_images(loader: ImageLoader, tasks: Sequence[ImageTask], path: str, max_bytes: int) -> LoadedImages:
    return loader.load_images(tasks, _map_buffer(path), max_bytes)


@cache
def _map_buffer(path: str) -> np.ndarray:
    return np.asarray(np.memmap(path, np.uint8, "r+"))
