"""Finding and aligning the face in one image in memory, with the steps that the pipelines run on batches."""

import os
from dataclasses import dataclass, field

import numpy as np

from faceworth.imaging.alignment import ALIGNED_SIDE
from faceworth.imaging.decode import ImageDecodeError, UprightImage
from faceworth.imaging.memory_images import ImageInput, ImageOpener, create_image_opener
from faceworth.imaging.pyramid import Pyramids
from faceworth.inference.batches import FaceRequests, ImageBatch, create_requests, take_rows
from faceworth.inference.search import ImageTask, create_follow_up, plan_attempt, write_request
from faceworth.inference.single_image_loading import load_detection_embedder
from faceworth.models.comparators import crop_aligned_faces
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import FACE_TABLE
from faceworth.schemas.options import PathLike

_MAX_CROP_SIDE = 2048  # Far more than any face model takes


@dataclass(frozen=True)
class AlignedFace:
    """An image's primary face. Coordinates are in pixels of the image after its EXIF rotation.

    Attributes:
        box: Left, top, right and bottom. It can extend beyond the image.
        landmarks: (x, y) of the two eyes, the nose and the two corners of the mouth, each pair from the image's left.
        face_count: The number of faces that were detected in the image, or None without a detector.
        crop: The aligned crop, as uint8 RGB (side, side, 3). It is biometric data, so `repr` omits it.
    """

    box: tuple[float, ...]
    landmarks: tuple[tuple[float, float], ...]
    face_count: int | None
    crop: np.ndarray = field(repr=False, compare=False)


class FaceAligner:
    """Produces the aligned crop that `faceworth score` gives a quality model. Thread-safe.

    Args:
        detector: As `--detector`: an SCRFD file, "mtcnn", or "none" for images that are already aligned crops.
            The default is that of the commands, which is downloaded on first use.

    Raises:
        FaceworthError: If the detector is missing, cannot be downloaded, or cannot run.
    """

    def __init__(self, detector: PathLike | None = None) -> None:
        self._embedder = load_detection_embedder(detector)
        self._has_detector = FACE_TABLE in self._embedder.runtimes
        self._process_id = os.getpid()

    def align_image(self, image: ImageInput, side: int = ALIGNED_SIDE) -> AlignedFace | None:
        """Return the largest, most central face of `image`, or None if it has no face.

        Args:
            image: The bytes of an image file, a PIL image, or a uint8 array in RGB, RGBA or grey, channels last.
                The EXIF rotation of a file or a PIL image is applied. An alpha channel is ignored.
            side: The width and the height of the crop.

        Raises:
            FaceworthError: If `image` or `side` is invalid, the detector returns NaN, or the process has forked.
        """
        if os.getpid() != self._process_id:  # The backends' threads do not survive a fork, so a call would block.
            raise FaceworthError(
                "this QualityScorer or FaceAligner was created before the process forked; create one in each worker"
            )
        if not isinstance(side, int | np.integer) or not 1 < side <= _MAX_CROP_SIDE:
            raise FaceworthError(f"side must be an integer from 2 to {_MAX_CROP_SIDE}, not {side!r}")
        try:
            return self._search_face(create_image_opener(image), side)
        except ImageDecodeError as error:
            raise FaceworthError(f"cannot read the image: {error}") from None

    def _search_face(self, open_image: ImageOpener, side: int) -> AlignedFace | None:
        task: ImageTask | None = ImageTask(uri="")
        while task is not None:
            pyramids, requests = self._load_attempt(task, open_image())
            batch = ImageBatch(pyramids.pixels, requests, task.canvas_side, model_names=frozenset())
            result = take_rows(self._embedder.locate_faces(batch), 0)
            if not result.is_finite:
                raise FaceworthError("the detector returns NaN or infinite values for the image; check its weights")
            if result.is_complete:
                return _crop_face(pyramids, result.faces, int(result.face_counts), side)
            task = create_follow_up(task, take_rows(requests, 0), result)
        return None

    def _load_attempt(self, task: ImageTask, image: UprightImage) -> tuple[Pyramids, FaceRequests]:
        """Return the pixels that `task` needs and its request, each as a batch of one image."""
        attempt = plan_attempt(task, image, self._has_detector)
        pyramids = attempt.source.create_pyramids(image)
        requests = create_requests(1)
        requests.levels[:] = pyramids.levels
        write_request(requests, 0, task, image, attempt)
        return pyramids, requests


def _crop_face(pyramids: Pyramids, face: np.ndarray, face_count: int, side: int) -> AlignedFace:
    crops = crop_aligned_faces(pyramids, face[None], side)
    points = face[4:].reshape(-1, 2).tolist()
    return AlignedFace(
        box=tuple(face[:4].tolist()),
        landmarks=tuple((x, y) for x, y in points),
        face_count=face_count or None,
        crop=crops[0],
    )
