"""A seekable file over a function that reads ranges of bytes.

An fsspec client's own `open` would bypass the conversion of its errors, and fail on a gzip-encoded object.
"""

import errno
import io
import os
from collections.abc import Callable
from typing import IO

from fsspec.spec import AbstractBufferedFile

type RangeFunction = Callable[[int, int], bytes]  # Receives the start and the length, which lie within the file

_READ_AHEAD_BYTES = 4 << 20  # Transferring as much takes about as long as the latency of one request.


def open_range_file(path: str, size: int, read_range: RangeFunction) -> IO[bytes]:
    """Open a file of `size` bytes for reading and seeking."""
    # fsspec's caches are Python code, which is slow for the many small reads of an archive's headers.
    return io.BufferedReader(_RangeFile(path, size, read_range), _READ_AHEAD_BYTES)


class _RangeFile(AbstractBufferedFile):
    def __init__(self, path: str, size: int, read_range: RangeFunction) -> None:
        self._read_range = read_range
        super().__init__(fs=None, path=path, cache_type="none", size=size)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Set the position. A negative one raises OSError, which `zipfile` expects of a short file."""
        try:
            return super().seek(offset, whence)
        except ValueError as error:
            raise OSError(errno.EINVAL, str(error)) from None

    def _fetch_range(self, start: int, stop: int) -> bytes:
        return self._read_range(start, min(stop, self.size) - start)
