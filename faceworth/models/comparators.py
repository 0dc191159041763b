"""Face recognition models: faces in, embeddings and SER-FIQ out."""

import math
from collections.abc import Callable
from typing import Protocol

import numpy as np
from array_api_compat import array_namespace

from faceworth.imaging.alignment import compute_alignment_transforms
from faceworth.imaging.arrays import Array
from faceworth.imaging.pyramid import Pyramids
from faceworth.models.network import Network
from faceworth.models.serfiq import SerFiqHead
from faceworth.schemas.job import InferenceConfig, ModelSpec, Runtime


class Comparator(Protocol):
    """A loaded comparator. If `is_capturable`, `embed_faces` never synchronises, so a CUDA graph can contain it."""

    runtime: Runtime
    dimension: int
    is_capturable: bool

    def embed_faces(self, pyramids: Pyramids, faces: Array) -> tuple[Array, Array]:
        """Return embeddings before their normalisation, and SER-FIQ, which is NaN without a last linear layer."""


def crop_aligned_faces(pyramids: Pyramids, faces: Array, side: int) -> Array:
    """Return uint8 crops of `side` pixels, aligned on the five landmarks as ArcFace's are."""
    return pyramids.resample(compute_alignment_transforms(faces, side), side)


def add_null_serfiq(embeddings: Array) -> tuple[Array, Array]:
    """Return `embeddings`, and NaN as the SER-FIQ of each."""
    xp = array_namespace(embeddings)
    return embeddings, xp.full_like(embeddings[:, 0], math.nan)


class NeuralComparator:
    """A backbone and its SER-FIQ head.

    Args:
        spec: The model's name and dropout rate.
        network: The compiled backbone.
        config: The SER-FIQ method and its seed.
        upload: Moves an array to the backbone's device.
        crop_faces: Returns the crops that the backbone was trained on.
    """

    is_capturable = True

    def __init__(
        self,
        spec: ModelSpec,
        network: Network,
        config: InferenceConfig,
        upload: Callable[[np.ndarray], Array],
        crop_faces: Callable[[Pyramids, Array, int], Array] = crop_aligned_faces,
    ) -> None:
        self.name = spec.name
        self.runtime = network.runtime
        self._network = network
        self._crop_faces = crop_faces
        self._head: Callable[[Array], tuple[Array, Array]]
        layer = network.last_layer
        if layer is None:
            self._head = add_null_serfiq
            blank_crops = np.zeros((1, network.side, network.side, 3), np.uint8)
            (embeddings,) = network.run(upload(blank_crops))
            self.dimension = embeddings.shape[1]
        else:
            pass_precision = "float16" if network.runtime.precision == "float16" else "float32"
            self._head = SerFiqHead(layer, spec.dropout, config.serfiq, config.seed, upload, pass_precision)
            self.dimension = len(layer.bias)

    def embed_faces(self, pyramids: Pyramids, faces: Array) -> tuple[Array, Array]:
        """Return the unnormalised embeddings and the SER-FIQ of `faces`."""
        return self.embed_crops(self._crop_faces(pyramids, faces, self._network.side))

    def embed_crops(self, crops: Array) -> tuple[Array, Array]:
        """Return the unnormalised embeddings and the SER-FIQ of uint8 RGB `crops`."""
        (hidden,) = self._network.run(crops)
        return self._head(hidden)
