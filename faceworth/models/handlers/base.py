"""The interface of a kind of model.

A handler has no state. The launcher calls `resolve` once, and workers load the model from the resulting ModelSpec.
A handler imports onnx and torch inside its methods, because a run whose networks are cached needs neither.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from faceworth.imaging.arrays import Array
from faceworth.imaging.pyramid import Pyramids
from faceworth.models.comparators import Comparator, NeuralComparator, crop_aligned_faces
from faceworth.models.detectors import Detector
from faceworth.models.network import Network, OnnxGraph
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import InferenceConfig, ModelSpec, NumberFormat
from faceworth.schemas.preprocessing import Preprocessing


@dataclass(frozen=True)
class LoadContext:
    """What a handler needs to load a model on one device.

    Attributes:
        config: The run's settings, such as the SER-FIQ method and its seed.
        load_network: Compiles a model's graph. Its second argument is a detector's canvas side, and 0 for other models.
        device: torch's name of the device.
        upload: Moves an array to the device.
    """

    config: InferenceConfig
    load_network: Callable[[ModelSpec, int], Network]
    device: str
    upload: Callable[[np.ndarray], Array]


@dataclass(frozen=True)
class ComparatorRequest:
    """One `--comparator` with its `--dropout` and `--preprocess`. Without a file, `path` and `sha256` are empty."""

    name: str
    path: str
    sha256: str
    dropout: float | None
    convention: str | None


class ModelHandler(ABC):
    """The behaviour that models of every role have. `kind` is stored in run.json and in fingerprints."""

    kind: str

    def load_graph(self, spec: ModelSpec) -> OnnxGraph:
        """Return the graph that a backend compiles. It is called only for a `spec` with a file."""
        raise FaceworthError(f"{spec.name} is of the kind {self.kind}, which has no ONNX graph")

    @abstractmethod
    def select_precision(self, planned_precision: NumberFormat) -> NumberFormat:
        """Return the precision that this kind runs in where a comparator would run in `planned_precision`."""


class DetectorHandler(ModelHandler):
    """A kind of `--detector`."""

    def select_precision(self, planned_precision: NumberFormat) -> NumberFormat:
        """Return float32, because landmarks from bfloat16 or int8 move labels by several points."""
        return "float32"

    @abstractmethod
    def resolve(self, argument: str) -> ModelSpec | None:
        """Return the checked model that `--detector argument` names, or None if it is of another kind."""

    @abstractmethod
    def load_detector(self, spec: ModelSpec, context: LoadContext) -> Detector | None:
        """Return the detector on the device of `context`, or None if the images need no detection."""


class ComparatorHandler(ModelHandler):
    """A kind of `--comparator`."""

    can_be_backbone = False  # Whether `train` may select it by default: a network of aligned crops

    def select_precision(self, planned_precision: NumberFormat) -> NumberFormat:
        """Return `planned_precision`."""
        return planned_precision

    @abstractmethod
    def accepts(self, name: str, file: str) -> bool:
        """Return whether `--comparator name=file` may be of this kind, without opening `file`, which can be empty."""

    @abstractmethod
    def resolve(self, request: ComparatorRequest) -> ModelSpec | None:
        """Return the checked model of an accepted request, or None if its file contains another kind."""

    @abstractmethod
    def load_comparator(self, spec: ModelSpec, context: LoadContext) -> Comparator:
        """Return the comparator on the device of `context`."""

    @abstractmethod
    def get_dimension(self, spec: ModelSpec) -> int | None:
        """Return the dimension of the embeddings, or None if only the input determines it."""

    def crop_faces(self, pyramids: Pyramids, faces: Array, side: int) -> Array:
        """Return the crops that this kind was trained on. The default is ArcFace's five-point alignment."""
        return crop_aligned_faces(pyramids, faces, side)

    def has_uncertain_convention(self, spec: ModelSpec) -> bool:
        """Return whether the input convention is inferred, so that a run must check it on its own images."""
        return False

    def load_complete_graph(self, spec: ModelSpec) -> tuple[OnnxGraph, Preprocessing]:
        """Return the graph up to the unnormalised embedding, and the input convention that it implies."""
        raise FaceworthError(f"{spec.name} is of the kind {self.kind}, which has no ONNX graph")


class NeuralComparatorHandler(ComparatorHandler):
    """A kind of comparator that a backend runs. A subclass implements `load_complete_graph`."""

    def load_graph(self, spec: ModelSpec) -> OnnxGraph:
        """Return the graph with its input convention, and without the last linear layer, which SER-FIQ computes."""
        from faceworth.models import onnx_graph

        graph, inferred_preprocessing = self.load_complete_graph(spec)
        graph = onnx_graph.apply_preprocessing(graph, spec.preprocessing or inferred_preprocessing)
        if spec.has_last_layer:
            return onnx_graph.remove_last_layer(graph)
        return graph

    def load_comparator(self, spec: ModelSpec, context: LoadContext) -> Comparator:
        """Return the compiled backbone with its SER-FIQ head."""
        network = context.load_network(spec, 0)
        return NeuralComparator(spec, network, context.config, context.upload, self.crop_faces)


def select_preprocessing(
    inferred: Preprocessing, convention: str | None, default: Preprocessing
) -> Preprocessing | None:
    """Return `inferred` with the stated `convention` applied, or None if the result is the kind's `default`."""
    preprocessing = inferred if convention is None else inferred.update(convention)
    if preprocessing == default:
        return None
    return preprocessing
