"""A PyTorch dataset of aligned crops and their labels. It does not import Beam."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from PIL import Image

from faceworth.readers.crops import list_crop_parts, read_crop_rows, read_crops
from faceworth.readers.extraction_cache import ExtractionCache
from faceworth.readers.row_selection import RowSelection
from faceworth.schemas.options import PathLike
from faceworth.scoring.utility import compute_band_indices


class FaceDataset(torch.utils.data.Dataset):
    """(crop, label) for each labelled probe. A crop is a float32 RGB tensor of 3 x 112 x 112 in [0, 1].

    Images in Parquet files and gzipped tar files are extracted to the temporary directory as they are needed.

    Args:
        out: The run's output directory.
        split: `train`, `validation` or `test`. The default is all probes.
        keep_wrong_subject: Whether to include the probes that are flagged `wrong_subject` or `wrong_reference`.
        no_face_as_zero: Whether to include the probes without a detected face, with the label 0.
        transform: Receives each crop as a PIL image, and replaces the conversion to a tensor.

    Attributes:
        rows: Each item's ids, face and portrait measures, as an Arrow table.

    Raises:
        FaceworthError: If `out` has no complete run, or on indexing if an image has changed or is unreadable.
    """

    def __init__(
        self,
        out: PathLike,
        split: str | None = None,
        *,
        keep_wrong_subject: bool = False,
        no_face_as_zero: bool = False,
        transform: Callable[[Image.Image], Any] | None = None,
    ) -> None:
        selection = RowSelection(split, keep_wrong_subject, no_face_as_zero)
        tables = [selection.select_quality_rows(read_crop_rows(part)) for part in list_crop_parts(out)]
        self.rows = pa.concat_tables(tables)
        self._transform = transform
        self._extraction_cache = ExtractionCache()

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Any, float]:
        row_index = range(len(self))[index]  # Resolves a negative index, and raises IndexError as a list does
        row = self.rows.slice(row_index, 1)
        (crop,) = read_crops(row, self._extraction_cache.read_images)
        label = float(row["label"][0].as_py())
        if self._transform:
            return self._transform(Image.fromarray(crop)), label
        return torch.from_numpy(crop.transpose(2, 0, 1) / np.float32(255)), label

    @property
    def weights(self) -> torch.Tensor:
        """A sampling weight for each item. Every band has the same total, and the mean is 1."""
        band_indices = compute_band_indices(self.rows["label"].to_numpy())
        band_sizes = np.bincount(band_indices)
        band_count = np.count_nonzero(band_sizes)
        return torch.from_numpy(len(self) / (band_count * band_sizes[band_indices]))
