"""`--detector mtcnn`."""

from faceworth.models.detectors import Detector, MtcnnDetector
from faceworth.models.handlers.base import DetectorHandler, LoadContext
from faceworth.schemas.job import ModelSpec


class MtcnnHandler(DetectorHandler):
    """facenet-pytorch's MTCNN, whose weights come with that package."""

    kind = "mtcnn"

    def resolve(self, argument: str) -> ModelSpec | None:
        """Return a spec without a file for the argument `mtcnn`."""
        return ModelSpec("detector", self.kind) if argument == self.kind else None

    def load_detector(self, spec: ModelSpec, context: LoadContext) -> Detector:
        """Return MTCNN on torch."""
        return MtcnnDetector(context.device, context.upload)
