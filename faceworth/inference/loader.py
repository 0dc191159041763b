"""The host's work on each image: read, hash and decode. Runs in a thread, or in a process that imports no network."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from faceworth.imaging.decode import EncodedImage, ImageDecodeError
from faceworth.inference.batches import FaceRequests, create_requests, take_rows
from faceworth.inference.search import ImageTask, plan_attempt, write_request
from faceworth.schemas.fingerprints import compute_digest

# A file's bytes, an error message, or its size if that exceeds the reader's `max_bytes`
type ReadResult = bytes | str | int
# (URIs, max_bytes, listed sizes) -> one result for each URI
type ImageReader = Callable[[Sequence[str], int, Sequence[int]], Iterator[ReadResult]]

_PEAK_BYTES_PER_FILE_BYTE = 2.5  # Of an uncompressed RGB image, which large files mostly are


@dataclass
class LoadedImages:
    """The outcome of the first `len(digests)` tasks. `requests` has a row for each of `decoded_indices`.

    Loading stops when the buffer is full, or at an image that needs `required_bytes` of memory.
    """

    requests: FaceRequests
    digests: list[int | None] = field(default_factory=list)
    errors: dict[int, str] = field(default_factory=dict)
    decoded_indices: list[int] = field(default_factory=list)
    byte_count: int = 0
    required_bytes: int = 0


@dataclass(frozen=True)
class ImageLoader:
    """Prepares the images of tasks for the embedder. It can be pickled."""

    read_images: ImageReader
    has_detector: bool
    decodes: bool = True  # False computes only the digests.

    def load_images(self, tasks: Sequence[ImageTask], pixels: np.ndarray, max_bytes: int) -> LoadedImages:
        """Decode pyramids into `pixels`, using at most about `max_bytes` of other memory."""
        loaded = LoadedImages(create_requests(len(tasks)))
        uris = [task.uri for task in tasks]
        file_sizes = [task.file_size for task in tasks]
        files = self.read_images(uris, max_bytes, file_sizes)
        for task in tasks:
            # No variable refers to a file's bytes while the next file is read.
            was_added = self._add_image(loaded, task, next(files), pixels, max_bytes)
            if not was_added:
                break
        loaded.requests = take_rows(loaded.requests, np.array(loaded.decoded_indices, int))
        return loaded

    def _add_image(
        self, loaded: LoadedImages, task: ImageTask, data: ReadResult, pixels: np.ndarray, max_bytes: int
    ) -> bool:
        """Add the next task's image or its error to `loaded`, or return False if it exceeds a memory limit."""
        index = len(loaded.digests)
        if isinstance(data, int):
            loaded.required_bytes = int(_PEAK_BYTES_PER_FILE_BYTE * data)
            return False
        if isinstance(data, str):
            loaded.errors[index] = data
            loaded.digests.append(None)
            return True
        try:
            if self.decodes and not self._decode_image(loaded, task, EncodedImage(data), pixels, max_bytes):
                return False
        except ImageDecodeError as error:
            loaded.errors[index] = str(error)
        loaded.digests.append(compute_digest(data))
        return True

    def _decode_image(
        self, loaded: LoadedImages, task: ImageTask, image: EncodedImage, pixels: np.ndarray, max_bytes: int
    ) -> bool:
        """Write the next task's pyramid and request, or return False if they exceed `max_bytes` or `pixels`."""
        index = len(loaded.digests)
        attempt = plan_attempt(task, image, self.has_detector)
        peak_bytes = image.estimate_peak_bytes(attempt.source.reduction)
        if peak_bytes > max_bytes:
            loaded.required_bytes = peak_bytes
            return False
        new_byte_count = loaded.byte_count + attempt.source.compute_bytes(image)
        if new_byte_count > len(pixels):
            return False
        loaded.requests.levels[index] = attempt.source.write_pyramid(image, pixels, loaded.byte_count)
        write_request(loaded.requests, index, task, image, attempt)
        loaded.decoded_indices.append(index)
        loaded.byte_count = new_byte_count
        return True
