"""Face recognition models: faces in, embeddings and SER-FIQ out."""

import math
from collections.abc import Callable
from typing import Protocol

import cv2
import numpy as np
from array_api_compat import array_namespace

from faceworth.imaging.alignment import ALIGNED_SIDE, compute_alignment_transforms, compute_facenet_transforms
from faceworth.imaging.arrays import Array, copy_to_host
from faceworth.imaging.pyramid import Pyramids
from faceworth.models.network import Network
from faceworth.models.serfiq import SerFiqHead
from faceworth.schemas.job import InferenceConfig, ModelSpec, Runtime


class Comparator(Protocol):
    runtime: Runtime
    dimension: int
    is_capturable: bool

    def embed_faces(self, pyramids: Pyramids, faces: Array) -> tuple[Array, Array]:
        """Return embeddings before their normalisation, and SER-FIQ, which is NaN without a last linear layer."""


def crop_faces(spec: ModelSpec, pyramids: Pyramids, faces: Array, side: int) -> Array:
    """Return the crops that a comparator of `spec.kind` was trained on."""
    compute_transforms = compute_facenet_transforms if spec.kind == "facenet" else compute_alignment_transforms
    return pyramids.resample(compute_transforms(faces, side), side)


def _add_null_serfiq(embeddings: Array) -> tuple[Array, Array]:
    return embeddings, array_namespace(embeddings).full_like(embeddings[:, 0], math.nan)


class NeuralComparator:
    """A backbone and its SER-FIQ head. `upload` moves an array to the backbone's device."""

    is_capturable = True

    def __init__(
        self, spec: ModelSpec, network: Network, config: InferenceConfig, upload: Callable[[np.ndarray], Array]
    ) -> None:
        self._spec, self._network = spec, network
        self.runtime = network.runtime
        self._head: Callable[[Array], tuple[Array, Array]] = _add_null_serfiq
        if layer := network.last_layer:
            pass_precision = "float16" if network.runtime.precision == "float16" else "float32"
            self._head = SerFiqHead(layer, spec.dropout, config.serfiq, config.seed, upload, pass_precision)
            self.dimension = len(layer.bias)
        else:
            self.dimension = network.run(upload(np.zeros((1, network.side, network.side, 3), np.uint8)))[0].shape[1]

    def embed_faces(self, pyramids: Pyramids, faces: Array) -> tuple[Array, Array]:
        return self.embed_crops(crop_faces(self._spec, pyramids, faces, self._network.side))

    def embed_crops(self, crops: Array) -> tuple[Array, Array]:
        (hidden,) = self._network.run(crops)
        return self._head(hidden)


class QualityModel:
    """A model from `train`, which runs and is stored as a comparator: its score / 100 takes the place of SER-FIQ."""

    dimension = 1
    is_capturable = True

    def __init__(self, spec: ModelSpec, network: Network) -> None:
        self._spec, self._network = spec, network
        self.runtime = network.runtime

    def embed_faces(self, pyramids: Pyramids, faces: Array) -> tuple[Array, Array]:
        (scores,) = self._network.run(crop_faces(self._spec, pyramids, faces, self._network.side))
        return 1 + 0 * scores, scores[:, 0] / 100


class TextureComparator:
    """A weight-free descriptor for the offline demo, computed on the host. Far weaker than any network."""

    runtime, is_capturable = Runtime("scikit-image", "float32"), False

    def __init__(self, spec: ModelSpec, upload: Callable[[np.ndarray], Array]) -> None:
        self._spec, self._upload = spec, upload
        self._compute_cells = _compute_lbp_cells if spec.kind == "lbp" else _compute_hog_cells
        self.dimension = self._compute_descriptor(np.zeros((ALIGNED_SIDE, ALIGNED_SIDE, 3), np.uint8)).size

    def embed_faces(self, pyramids: Pyramids, faces: Array) -> tuple[Array, Array]:
        crops = copy_to_host(crop_faces(self._spec, pyramids, faces, ALIGNED_SIDE))
        return _add_null_serfiq(self._upload(np.stack(list(map(self._compute_descriptor, crops)))))

    def _compute_descriptor(self, crop: np.ndarray) -> np.ndarray:
        cells = self._compute_cells(cv2.cvtColor(crop[24:104, 16:96], cv2.COLOR_RGB2GRAY))
        # Without the mean cell, non-mated pairs no longer score near 1.
        return (cells - cells.mean(axis=0)).astype(np.float32).ravel()


def _compute_hog_cells(grey: np.ndarray) -> np.ndarray:
    from skimage.feature import hog

    return hog(grey, pixels_per_cell=(10, 10), cells_per_block=(2, 2)).reshape(-1, 36)


def _compute_lbp_cells(grey: np.ndarray) -> np.ndarray:
    from skimage.feature import local_binary_pattern
    from skimage.util import view_as_blocks

    cells = view_as_blocks(local_binary_pattern(grey, 8, 2, "nri_uniform").astype(int), (16, 16))
    return np.sqrt([np.bincount(cell, minlength=59) for cell in cells.reshape(25, -1)])
