"""Scoring one image in memory with a quality model, for a quality gate in a service."""

import json
import math
from dataclasses import dataclass
from typing import Any

from faceworth.imaging.memory_images import ImageInput
from faceworth.inference.aligner import AlignedFace, FaceAligner
from faceworth.inference.single_image_loading import load_quality_network
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.options import PathLike


@dataclass(frozen=True)
class ScoredFace(AlignedFace):
    """An image's primary face, and the model's output for its `crop`.

    Attributes:
        quality: A finite number. A model from `faceworth train` returns 0 (worst) to 100 (best).
    """

    quality: float


class QualityScorer:
    """Computes the quality that `faceworth score --model` computes, for one image at a time on the CPU. Thread-safe.

    Args:
        model: The ONNX file of a quality model, from `faceworth train` or from another source.
        detector: As `--detector`: an SCRFD file, "mtcnn", or "none" for images that are already aligned crops.
            The default is that of the commands, which is downloaded on first use.
        preprocess: As `--preprocess`: the model's input convention, such as "bgr,mean=127.5,std=127.5".
            A model from `faceworth train` needs none.

    Attributes:
        metadata: The metadata of the model's file, as strings.

    Raises:
        FaceworthError: If a model is missing or cannot run, or if `preprocess` is invalid.
    """

    def __init__(self, model: PathLike, detector: PathLike | None = None, *, preprocess: str | None = None) -> None:
        self._model = load_quality_network(model, preprocess)
        self._aligner = FaceAligner(detector)
        self.metadata = self._model.metadata

    @property
    def thresholds(self) -> list[dict[str, Any]]:
        """The thresholds that `faceworth train` measured, or an empty list if the file has none.

        Rejecting the images below an entry's `min_quality` discarded the fraction `discard` of the test images, and
        left the false non-match rate `fnmr` for its `comparator`.
        """
        text = self.metadata.get("thresholds", "[]")
        try:
            thresholds = json.loads(text)
        except json.JSONDecodeError:
            thresholds = None
        if not isinstance(thresholds, list):
            raise FaceworthError(f"the metadata `thresholds` of {self._model.file_name} is not a JSON list")
        return thresholds

    @property
    def terms(self) -> str | None:
        """The terms of use that the model's file states, or None. The detector's terms are separate."""
        return self.metadata.get("terms")

    def score_image(self, image: ImageInput) -> ScoredFace | None:
        """Return the largest, most central face of `image` with its quality, or None if it has no face.

        Args:
            image: The bytes of an image file, a PIL image, or a uint8 array in RGB, RGBA or grey, channels last.
                The EXIF rotation of a file or a PIL image is applied. An alpha channel is ignored.

        Raises:
            FaceworthError: If `image` is invalid, or a model returns NaN or an infinite value.
        """
        network = self._model.network
        face = self._aligner.align_image(image, network.side)
        if face is None:
            return None
        (scores,) = network.run(face.crop[None])
        quality = scores.item()
        if not math.isfinite(quality):
            raise FaceworthError(
                f"{self._model.file_name} returns {quality} for the image; is its input {self._model.preprocessing}?"
            )
        return ScoredFace(face.box, face.landmarks, face.face_count, face.crop, quality)
