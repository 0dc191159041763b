"""SER-FIQ's on-top model (section 4 of the paper): a small dropout network over any comparator's embeddings."""

import zipfile
from dataclasses import dataclass
from typing import IO

import numpy as np
import torch
from torch import nn

from faceworth.models.serfiq import compute_serfiq, draw_masks
from faceworth.schemas.errors import FaceworthError

DROPOUT = 0.5
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class OnTopModel:
    layers: list[tuple[torch.Tensor, torch.Tensor]]  # Weight and bias of dimension -> 128 -> 512 -> dimension
    comparator_sha256: str  # Empty for a comparator known only by its embeddings

    @property
    def dimension(self) -> int:
        return self.layers[0][0].shape[1]

    def compute_serfiq(self, embeddings: np.ndarray, seed: int) -> np.ndarray:
        masks = [
            torch.from_numpy(draw_masks(weight.shape[1], DROPOUT, seed, layer)) / (1 - DROPOUT)
            for layer, (weight, _) in enumerate(self.layers, 1)
        ]
        qualities = []
        for rows in scale_inputs(embeddings).split(32):
            passes = rows[:, None]
            for mask, (weight, bias) in zip(masks, self.layers, strict=True):
                passes = nn.functional.linear(passes * mask, weight, bias).tanh_()
            qualities.append(compute_serfiq(passes))
        return torch.cat(qualities).numpy()

    def save(self, file: IO[bytes]) -> None:
        arrays = {
            f"{kind}{n}": v.numpy() for n, pair in enumerate(self.layers) for kind, v in zip("wb", pair, strict=True)
        }
        np.savez(file, allow_pickle=False, format=_FORMAT_VERSION, comparator_sha256=self.comparator_sha256, **arrays)

    @classmethod
    def load(cls, path: str) -> "OnTopModel":
        try:
            with np.load(path, allow_pickle=False) as arrays:
                if arrays["format"] != _FORMAT_VERSION:
                    raise ValueError
                layers = [(torch.from_numpy(arrays[f"w{n}"]), torch.from_numpy(arrays[f"b{n}"])) for n in range(3)]
                return cls(layers, str(arrays["comparator_sha256"]))
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
            raise FaceworthError(f"{path} is not a model from `faceworth train-on-top`") from None


def scale_inputs(embeddings: np.ndarray) -> torch.Tensor:
    """Scale unit vectors so that each feature has the unit variance that tanh layers expect."""
    return torch.tensor(embeddings) * embeddings.shape[1] ** 0.5
