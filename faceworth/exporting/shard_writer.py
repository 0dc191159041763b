"""Cropping the images of one shard and writing its files."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import IO

import pyarrow as pa

from faceworth import filesystem
from faceworth.exporting.job import ExportJob
from faceworth.filesystem.prefetch import prefetch
from faceworth.inference.hardware import get_cpu_count
from faceworth.readers.crops import encode_crop, read_crops
from faceworth.readers.images import get_change_tokens

type ProgressCallback = Callable[[int], object]  # Receives the number of newly cropped images

_ROWS_PER_CHUNK = 64  # One thread's work. Neighbouring members of an archive are then read with one request.


@dataclass(frozen=True)
class ShardWriter:
    """Writes below an export's directory. Crops are biometric data, so only their owner can read the files.

    Each file appears complete or not at all, so a resumed export keeps those that exist.
    """

    job: ExportJob
    on_progress: ProgressCallback

    def find_missing_files(self, paths: Sequence[str]) -> list[int]:
        """Return the indices of those relative `paths` that are absent, or empty as after a power failure."""
        change_tokens = get_change_tokens([f"{self.job.directory}/{path}" for path in paths])
        return [index for index, token in enumerate(change_tokens) if filesystem.parse_file_size(token) == 0]

    def open_file(self, path: str) -> AbstractContextManager[IO[bytes]]:
        """Open the file at the relative `path` for writing."""
        return filesystem.open_atomic(f"{self.job.directory}/{path}", private=True)

    def encode_crops(self, rows: pa.Table) -> Iterator[bytes]:
        """Yield each row's crop as PNG. A lossy format would lower the quality that was labelled."""
        chunks = (rows.slice(start, _ROWS_PER_CHUNK) for start in range(0, len(rows), _ROWS_PER_CHUNK))
        for pngs in prefetch(_encode_chunk, chunks, get_cpu_count() + 1):
            self.job.work_directory.assert_owner()
            yield from pngs
            self.on_progress(len(pngs))

    def write_crop_files(self, rows: pa.Table, paths: Sequence[str]) -> None:
        """Write each row's crop to its relative path, unless that file exists."""
        missing_indices = self.find_missing_files(paths)
        missing_paths = [paths[index] for index in missing_indices]
        pngs = self.encode_crops(rows.take(pa.array(missing_indices, pa.int64())))
        files = zip(missing_paths, pngs, strict=True)
        for _ in prefetch(self._write_file, files, filesystem.get_io_concurrency(self.job.directory)):
            pass

    def _write_file(self, path_and_data: tuple[str, bytes]) -> None:
        path, data = path_and_data
        with self.open_file(path) as file:
            file.write(data)


def _encode_chunk(rows: pa.Table) -> list[bytes]:
    return [encode_crop(crop, "PNG") for crop in read_crops(rows)]
