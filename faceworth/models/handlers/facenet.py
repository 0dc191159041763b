"""`--comparator NAME=FILE.pt`: a checkpoint of facenet-pytorch's InceptionResnetV1."""

import io

from faceworth.imaging.alignment import compute_facenet_transforms
from faceworth.imaging.arrays import Array
from faceworth.imaging.pyramid import Pyramids
from faceworth.models.files import is_checkpoint, is_facenet_checkpoint, load_facenet_export
from faceworth.models.handlers.base import ComparatorRequest, NeuralComparatorHandler, select_preprocessing
from faceworth.models.network import OnnxGraph
from faceworth.schemas.job import ModelSpec
from faceworth.schemas.preprocessing import Preprocessing

# All three are fixed by facenet-pytorch's network and its training.
_DIMENSION = 512
_DEFAULT_DROPOUT = 0.6
_PREPROCESSING = Preprocessing(std=(128,))


class FaceNetHandler(NeuralComparatorHandler):
    """FaceNet, which takes the detector's box without alignment. Each machine exports the checkpoint to ONNX once."""

    kind = "facenet"

    def accepts(self, name: str, file: str) -> bool:
        """Return whether `file` has the suffix of a checkpoint."""
        return is_checkpoint(file)

    def resolve(self, request: ComparatorRequest) -> ModelSpec | None:
        """Return the model, or None if the checkpoint is an IResNet's."""
        spec = ModelSpec(
            request.name,
            self.kind,
            request.path,
            request.sha256,
            dropout=request.dropout or _DEFAULT_DROPOUT,
            preprocessing=select_preprocessing(_PREPROCESSING, request.convention, _PREPROCESSING),
        )
        return spec if is_facenet_checkpoint(spec) else None

    def get_dimension(self, spec: ModelSpec) -> int:
        """Return the dimension of every FaceNet checkpoint."""
        return _DIMENSION

    def crop_faces(self, pyramids: Pyramids, faces: Array, side: int) -> Array:
        """Return each face's box with a margin, stretched to a square."""
        return pyramids.resample(compute_facenet_transforms(faces, side), side)

    def load_complete_graph(self, spec: ModelSpec) -> tuple[OnnxGraph, Preprocessing]:
        """Return the graph of the checkpoint's ONNX export, and facenet-pytorch's convention."""
        from faceworth.models import onnx_graph, onnx_outputs

        graph, _ = onnx_graph.load_crop_graph(io.BytesIO(load_facenet_export(spec).data), spec.file_name)
        return onnx_outputs.select_embedding_output(graph), _PREPROCESSING
