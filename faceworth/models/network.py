"""What every backend takes and returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from faceworth.imaging.arrays import Array
from faceworth.schemas.job import Runtime

if TYPE_CHECKING:
    import onnx

_MAX_MESSAGE_LENGTH = 300


@dataclass(frozen=True)
class LinearLayer:
    """A comparator's last linear layer with its batch norm folded in: hidden @ weight + bias."""

    weight: np.ndarray
    bias: np.ndarray


@dataclass(frozen=True)
class Network:
    """A loaded detector, or a comparator's backbone.

    `run` maps uint8 RGB images (images, side, side, 3) to the graph's outputs, each float32 with one row per image.
    On a GPU it never synchronises with the host, so that a CUDA graph can contain it.
    """

    run: Callable[[Array], list[Array]]
    side: int
    runtime: Runtime
    last_layer: LinearLayer | None = None


@dataclass(frozen=True)
class OnnxGraph:
    """A network whose input is (RGB - mean) / std, channels first. `path` names it in messages.

    A comparator's graph has a fixed `side`, and ends before `last_layer` where it has one.
    """

    path: str
    model: "onnx.ModelProto"
    mean: float
    std: float
    side: int = 0
    last_layer: LinearLayer | None = None
    fixed_batch_size: int = 0  # 0 if it takes any


def summarize_error(error: Exception) -> str:
    """Return the start of a library's error message, as one line."""
    return " ".join(str(error).split())[:_MAX_MESSAGE_LENGTH] or type(error).__name__
