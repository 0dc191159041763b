"""`--detector none`: the images are aligned crops."""

from faceworth.models.handlers.base import DetectorHandler, LoadContext
from faceworth.schemas.job import NO_DETECTOR, ModelSpec


class NoDetectorHandler(DetectorHandler):
    """The absence of a detector."""

    kind = NO_DETECTOR.kind

    def resolve(self, argument: str) -> ModelSpec | None:
        """Return NO_DETECTOR for the argument `none`."""
        return NO_DETECTOR if argument == self.kind else None

    def load_detector(self, spec: ModelSpec, context: LoadContext) -> None:
        """Return None, so that the embedder has no detection stage."""
