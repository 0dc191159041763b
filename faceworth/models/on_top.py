"""SER-FIQ's on-top model (section 4 of the paper): a small dropout network over any comparator's embeddings."""

import zipfile
from dataclasses import dataclass
from typing import IO

import numpy as np
import torch
from torch import nn

from faceworth.models.serfiq import compute_serfiq, draw_masks
from faceworth.schemas.errors import FaceworthError

DROPOUT = 0.5  # The paper's rate
_FORMAT_VERSION = 1
_LAYER_COUNT = 3
_BATCH_ROWS = 32  # Images whose passes are in memory at once


@dataclass(frozen=True)
class OnTopModel:
    """The hidden layers of a classifier of subjects, which `faceworth train-on-top` fits to embeddings."""

    layers: list[tuple[torch.Tensor, torch.Tensor]]  # Weight and bias of dimension -> 128 -> 512 -> dimension
    comparator_sha256: str  # Empty for a comparator known only by its embeddings

    @property
    def dimension(self) -> int:
        """The dimension of the embeddings that it takes."""
        first_weight, _ = self.layers[0]
        return first_weight.shape[1]

    def validate_dimension(self, comparator_name: str, dimension: int) -> None:
        """Raise FaceworthError unless the model takes embeddings of `dimension`."""
        if dimension != self.dimension:
            raise FaceworthError(f"--on-top {comparator_name} expects {self.dimension} dimensions, not {dimension}")

    def compute_serfiq(self, embeddings: np.ndarray, seed: int) -> np.ndarray:
        """Return the SER-FIQ of each unit vector in `embeddings`, with the dropout masks of `seed`."""
        masks = []
        for layer_number, (weight, _) in enumerate(self.layers, start=1):
            is_kept = draw_masks(weight.shape[1], DROPOUT, seed, layer_number)
            masks.append(torch.from_numpy(is_kept) / (1 - DROPOUT))
        qualities = []
        for rows in scale_inputs(embeddings).split(_BATCH_ROWS):
            passes = rows[:, None]
            for mask, (weight, bias) in zip(masks, self.layers, strict=True):
                passes = nn.functional.linear(passes * mask, weight, bias).tanh_()
            qualities.append(compute_serfiq(passes))
        return torch.cat(qualities).numpy()

    def save(self, file: IO[bytes]) -> None:
        """Write the model as an .npz file that needs no pickle."""
        arrays = {}
        for index, (weight, bias) in enumerate(self.layers):
            arrays[f"w{index}"] = weight.numpy()
            arrays[f"b{index}"] = bias.numpy()
        np.savez(file, allow_pickle=False, format=_FORMAT_VERSION, comparator_sha256=self.comparator_sha256, **arrays)

    @classmethod
    def load(cls, path: str) -> "OnTopModel":
        """Read a file that `save` wrote. Raises FaceworthError for any other file."""
        try:
            with np.load(path, allow_pickle=False) as arrays:
                if arrays["format"] != _FORMAT_VERSION:
                    raise ValueError("unknown format version")
                layers = []
                for index in range(_LAYER_COUNT):
                    weight = torch.from_numpy(arrays[f"w{index}"])
                    bias = torch.from_numpy(arrays[f"b{index}"])
                    layers.append((weight, bias))
                return cls(layers, str(arrays["comparator_sha256"]))
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
            raise FaceworthError(f"{path} is not a model from `faceworth train-on-top`") from None


def scale_inputs(embeddings: np.ndarray) -> torch.Tensor:
    """Scale unit vectors so that each feature has the unit variance that tanh layers expect."""
    return torch.tensor(embeddings) * embeddings.shape[1] ** 0.5
