"""Reading images in random order from archives that can be decompressed only in large units."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import IO

from filelock import FileLock

from faceworth.readers.archives import ReadResult
from faceworth.readers.images import MISSING_FILE, parse_member_uri, read_images


class ExtractionCache:
    """Extracts each Parquet row group and each gzipped tar file once, when the first of its images is read.

    The files are in a private temporary directory, which copies of this object in other processes share. It is deleted
    with the original.
    """

    def __init__(self) -> None:
        self._directory = tempfile.mkdtemp(prefix="faceworth-")
        weakref.finalize(self, _delete_directory, self._directory, os.getpid())

    def read_images(self, uris: Sequence[str]) -> Iterator[ReadResult]:
        """Yield each image's bytes or an error message, as `images.read_images` does."""
        for uri in uris:
            try:
                yield self._read_image(uri)
            except FileNotFoundError:
                yield MISSING_FILE

    def _read_image(self, uri: str) -> ReadResult:
        member = parse_member_uri(uri)
        if member is not None:
            result = member.archive_format.read_extracted_member(member.path, member.address, self._extract_once)
            if result is not None:
                return result
        return next(read_images([uri]))

    def _extract_once(self, name: str, write_contents: Callable[[IO[bytes]], None]) -> str:
        """Return the path of the cached file `name`, which `write_contents` writes unless it exists."""
        path = f"{self._directory}/{name}"
        partial_path = f"{path}.partial"
        with FileLock(f"{path}.lock"):
            if not os.path.exists(path):
                with open(partial_path, "wb") as file:
                    write_contents(file)
                os.replace(partial_path, path)
        return path


def _delete_directory(directory: str, owner_process_id: int) -> None:
    if os.getpid() == owner_process_id:  # A forked worker of a DataLoader inherits the finalizer.
        shutil.rmtree(directory, ignore_errors=True)
