"""A comparator that is known only by the embeddings in a manifest."""

from faceworth.models.comparators import Comparator
from faceworth.models.handlers.base import ComparatorHandler, ComparatorRequest, LoadContext
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import ModelSpec


class GivenEmbeddingsHandler(ComparatorHandler):
    """A manifest's column `embedding_NAME`. Nothing runs."""

    kind = "given"

    def accepts(self, name: str, file: str) -> bool:
        """Return False, because the input selects this kind and no option does."""
        return False

    def resolve(self, request: ComparatorRequest) -> ModelSpec:
        """Return a spec that has only the request's name."""
        return ModelSpec(request.name, self.kind)

    def get_dimension(self, spec: ModelSpec) -> None:
        """Return None, because the manifest's rows determine the dimension."""

    def load_comparator(self, spec: ModelSpec, context: LoadContext) -> Comparator:
        """Raise FaceworthError, because there is no model to load."""
        raise FaceworthError(f"{spec.name} has only given embeddings, so it cannot embed images")
