"""What every backend takes and returns, and how its errors are reported."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from faceworth.imaging.arrays import Array
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import Runtime

if TYPE_CHECKING:
    import onnx

_MAX_MESSAGE_LENGTH = 300  # A library's message can contain a whole graph.


@dataclass(frozen=True)
class LinearLayer:
    """A comparator's last linear layer with its batch norm folded in: hidden @ weight + bias."""

    weight: np.ndarray
    bias: np.ndarray


@dataclass(frozen=True)
class Network:
    """A compiled detector, quality model, or backbone of a comparator.

    `run` maps uint8 RGB images (images, side, side, 3) to the graph's outputs, each float32 with one row per image.
    On a GPU it never synchronises with the host, so that a CUDA graph can contain it.
    """

    run: Callable[[Array], list[Array]]
    side: int
    runtime: Runtime
    last_layer: LinearLayer | None = None


@dataclass(frozen=True)
class OnnxGraph:
    """A network whose input is (RGB - mean) / std, channels first.

    Attributes:
        path: The file's name in messages.
        side: The side of the input, or 0 for a detector, which takes any.
        last_layer: The linear layer that was removed from the end of a comparator's `model`, if any.
        fixed_batch_size: The only batch size that `model` takes, or 0 if it takes any.
    """

    path: str
    model: "onnx.ModelProto"
    mean: float
    std: float
    side: int = 0
    last_layer: LinearLayer | None = None
    fixed_batch_size: int = 0


def summarize_error(error: Exception) -> str:
    """Return the start of a library's error message, as one line."""
    message = " ".join(str(error).split())
    return message[:_MAX_MESSAGE_LENGTH] or type(error).__name__


@contextmanager
def convert_model_errors(file_name: str) -> Iterator[None]:
    """Raise a library's error inside the `with` block as a FaceworthError that names `file_name`."""
    try:
        yield
    except (FaceworthError, MemoryError):
        raise
    except Exception as error:  # onnx, onnxruntime and torch raise many types for an invalid file.
        raise FaceworthError(f"cannot load {file_name}: {summarize_error(error)}") from None
