"""The host's work on each image: read, hash and decode. Runs in a thread, or in a process that imports no network."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from faceworth.imaging.decode import EncodedImage, ImageDecodeError
from faceworth.inference.batches import FaceRequests, create_requests, take_rows
from faceworth.inference.search import Attempt, ImageTask, plan_attempt
from faceworth.schemas.fingerprints import compute_digest

# (URIs, max_bytes, listed sizes) -> for each URI its bytes, an error message, or its size if that exceeds max_bytes
type ImageReader = Callable[[Sequence[str], int, Sequence[int]], Iterator[bytes | str | int]]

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
    read_images: ImageReader
    has_detector: bool
    decodes: bool = True  # False computes only the digests.

    def load_images(self, tasks: Sequence[ImageTask], pixels: np.ndarray, max_bytes: int) -> LoadedImages:
        """Decode pyramids into `pixels`, using at most about `max_bytes` of other memory."""
        loaded = LoadedImages(create_requests(len(tasks)))
        files = self.read_images([task.uri for task in tasks], max_bytes, [task.file_size for task in tasks])
        for index, task in enumerate(tasks):
            # No variable refers to a file while the next one is read.
            if not self._load_image(index, task, next(files), pixels, max_bytes, loaded):
                break
        loaded.requests = take_rows(loaded.requests, np.array(loaded.decoded_indices, int))
        return loaded

    def _load_image(
        self,
        index: int,
        task: ImageTask,
        data: bytes | str | int,
        pixels: np.ndarray,
        max_bytes: int,
        loaded: LoadedImages,
    ) -> bool:
        """Add the image to `loaded`, or return False if there is no room for it."""
        if isinstance(data, int):
            loaded.required_bytes = int(_PEAK_BYTES_PER_FILE_BYTE * data)
            return False
        if isinstance(data, str):
            loaded.errors[index] = data
        elif self.decodes:
            try:
                image = EncodedImage(data)
                attempt = plan_attempt(task, image, self.has_detector)
                if (peak_bytes := image.estimate_peak_bytes(attempt.source.reduction)) > max_bytes:
                    loaded.required_bytes = peak_bytes
                    return False
                if (stop := loaded.byte_count + attempt.source.compute_bytes(image)) > len(pixels):
                    return False
                loaded.requests.levels[index] = attempt.source.write_pyramid(image, pixels, loaded.byte_count)
                _write_request(loaded.requests, index, task, image, attempt)
                loaded.decoded_indices.append(index)
                loaded.byte_count = stop
            except ImageDecodeError as error:
                loaded.errors[index] = str(error)
        loaded.digests.append(compute_digest(data) if isinstance(data, bytes) else None)
        return True


def _write_request(requests: FaceRequests, index: int, task: ImageTask, image: EncodedImage, attempt: Attempt) -> None:
    requests.image_sizes[index], requests.face_counts[index] = image.size, task.face_count
    requests.ranks[index] = task.rank
    requests.min_box_widths[index], requests.extent_limits[index] = attempt.min_box_width, attempt.extent_limits
    for array, value in (
        (requests.faces, attempt.face),
        (requests.windows, attempt.window),
        (requests.hints, attempt.hint),
    ):
        if value is not None:
            array[index] = value
