"""`--comparator lbp` and `hog`: weight-free descriptors for the offline demo. They are far weaker than any network."""

from abc import abstractmethod
from collections.abc import Callable

import cv2
import numpy as np

from faceworth.imaging.alignment import ALIGNED_SIDE
from faceworth.imaging.arrays import Array, copy_to_host
from faceworth.imaging.pyramid import Pyramids
from faceworth.models.comparators import Comparator, add_null_serfiq, crop_aligned_faces
from faceworth.models.handlers.base import ComparatorHandler, ComparatorRequest, LoadContext
from faceworth.schemas.job import ModelSpec, Runtime

_FACE_REGION = np.s_[24:104, 16:96]  # 80 x 80 pixels of an aligned crop, without hair and background
_HOG_CELL_SHAPE = (10, 10)
_HOG_BLOCK_SHAPE = (2, 2)
_HOG_BLOCK_LENGTH = 36  # Four cells of nine orientations
_LBP_CELL_SIDE = 16
_LBP_NEIGHBOR_COUNT = 8
_LBP_RADIUS = 2
_LBP_PATTERN_COUNT = 59  # The 58 uniform patterns of eight neighbours, and one for all others


class TextureComparator:
    """Computes a descriptor of each aligned crop on the host."""

    runtime = Runtime("scikit-image", "float32")
    is_capturable = False

    def __init__(
        self, compute_cells: Callable[[np.ndarray], np.ndarray], upload: Callable[[np.ndarray], Array]
    ) -> None:
        self._compute_cells = compute_cells
        self._upload = upload
        blank_crop = np.zeros((ALIGNED_SIDE, ALIGNED_SIDE, 3), np.uint8)
        self.dimension = self._compute_descriptor(blank_crop).size

    def embed_faces(self, pyramids: Pyramids, faces: Array) -> tuple[Array, Array]:
        """Return the descriptors, and NaN as their SER-FIQ."""
        crops = copy_to_host(crop_aligned_faces(pyramids, faces, ALIGNED_SIDE))
        descriptors = np.stack([self._compute_descriptor(crop) for crop in crops])
        return add_null_serfiq(self._upload(descriptors))

    def _compute_descriptor(self, crop: np.ndarray) -> np.ndarray:
        cells = self._compute_cells(cv2.cvtColor(crop[_FACE_REGION], cv2.COLOR_RGB2GRAY))
        # Without the mean cell, non-mated pairs no longer score near 1.
        return (cells - cells.mean(axis=0)).astype(np.float32).ravel()


class TextureHandler(ComparatorHandler):
    """A descriptor that `--comparator` selects by the name of its kind."""

    @abstractmethod
    def compute_cells(self, grey: np.ndarray) -> np.ndarray:
        """Return one histogram for each cell of a grey image."""

    def accepts(self, name: str, file: str) -> bool:
        """Return whether `name` is this kind, without a file."""
        return name == self.kind and not file

    def resolve(self, request: ComparatorRequest) -> ModelSpec:
        """Return a spec without a file."""
        return ModelSpec(request.name, self.kind)

    def get_dimension(self, spec: ModelSpec) -> int:
        """Return the length of a descriptor."""
        return TextureComparator(self.compute_cells, np.asarray).dimension

    def load_comparator(self, spec: ModelSpec, context: LoadContext) -> Comparator:
        """Return a comparator that computes on the host, and uploads its results."""
        return TextureComparator(self.compute_cells, context.upload)


class HogHandler(TextureHandler):
    """Histograms of oriented gradients."""

    kind = "hog"

    def compute_cells(self, grey: np.ndarray) -> np.ndarray:
        """Return the normalised histograms of each block of cells."""
        from skimage.feature import hog

        features = hog(grey, pixels_per_cell=_HOG_CELL_SHAPE, cells_per_block=_HOG_BLOCK_SHAPE)
        return features.reshape(-1, _HOG_BLOCK_LENGTH)


class LbpHandler(TextureHandler):
    """Histograms of local binary patterns."""

    kind = "lbp"

    def compute_cells(self, grey: np.ndarray) -> np.ndarray:
        """Return the square roots of each cell's pattern counts."""
        from skimage.feature import local_binary_pattern
        from skimage.util import view_as_blocks

        patterns = local_binary_pattern(grey, _LBP_NEIGHBOR_COUNT, _LBP_RADIUS, "nri_uniform").astype(int)
        cells = view_as_blocks(patterns, (_LBP_CELL_SIDE, _LBP_CELL_SIDE)).reshape(-1, _LBP_CELL_SIDE**2)
        return np.sqrt([np.bincount(cell, minlength=_LBP_PATTERN_COUNT) for cell in cells])
