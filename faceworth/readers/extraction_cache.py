"""Reading images in random order from containers that can be decompressed only in large units."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from gzip import BadGzipFile, GzipFile
from typing import IO

import pyarrow as pa
from filelock import FileLock

from faceworth import filesystem
from faceworth.readers.images import is_gzip_archive, is_parquet_file, parse_archive_uri, read_images
from faceworth.readers.parquet_images import read_embedded_images, read_image_column
from faceworth.schemas.fingerprints import compute_fingerprint


class ExtractionCache:
    """Extracts each Parquet row group and each gzipped tar file once, when the first of its images is read.

    The files are in a private temporary directory, which copies of this object in other processes share. It is deleted
    with the original.
    """

    def __init__(self) -> None:
        self._directory = tempfile.mkdtemp(prefix="faceworth-")
        weakref.finalize(self, _delete_directory, self._directory, os.getpid())

    def read_images(self, uris: Sequence[str]) -> Iterator[bytes | str | int]:
        """Yield what `images.read_images` yields."""
        for uri in uris:
            try:
                yield self._read_image(uri)
            except FileNotFoundError:
                yield "no such file"
            except (BadGzipFile, EOFError) as error:
                yield str(error)

    def _read_image(self, uri: str) -> bytes | str | int:
        match = parse_archive_uri(uri)
        if match and is_parquet_file(match[1]):
            position = int(match[2]), int(match[3])
            return next(read_embedded_images(match[1], [position], self._map_row_group))
        if match and is_gzip_archive(match[1]):
            tar_path = self._extract_once(f"{compute_fingerprint(match[1])}.tar", partial(_write_tar, match[1]))
            uri = f"{tar_path}#{match[2]}:{match[3]}"
        return next(read_images([uri]))

    def _map_row_group(self, path: str, group: int) -> pa.ChunkedArray:
        name = f"{compute_fingerprint(path, group)}.arrow"
        with pa.memory_map(self._extract_once(name, partial(_write_row_group, path, group))) as file:
            return pa.ipc.open_file(file).read_all().column(0)

    def _extract_once(self, name: str, write_contents: Callable[[IO[bytes]], None]) -> str:
        path = f"{self._directory}/{name}"
        with FileLock(f"{path}.lock"):
            if not os.path.exists(path):
                with open(f"{path}.partial", "wb") as file:
                    write_contents(file)
                os.replace(file.name, path)
        return path


def _write_row_group(path: str, group: int, file: IO[bytes]) -> None:
    table = pa.table({"image": read_image_column(path, group)})
    with pa.ipc.new_file(file, table.schema) as writer:
        writer.write_table(table)


def _write_tar(path: str, file: IO[bytes]) -> None:
    with filesystem.open_file(path) as compressed_file, GzipFile(fileobj=compressed_file) as archive:
        shutil.copyfileobj(archive, file)


def _delete_directory(directory: str, owner_process_id: int) -> None:
    if os.getpid() == owner_process_id:  # A forked worker of a DataLoader inherits the finalizer.
        shutil.rmtree(directory, ignore_errors=True)
