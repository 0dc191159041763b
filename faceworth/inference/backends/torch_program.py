"""A network as a list of torch calls, whose shapes are fixed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Step:
    """One call. `function` takes the tensors named `inputs`, with None for an empty name, and `options`."""

    operator: str
    function: Callable[..., Any]
    inputs: Sequence[str]
    outputs: Sequence[str]
    options: dict[str, Any]

    def run(self, tensors: dict[str, torch.Tensor]) -> None:
        """Add the outputs to `tensors`."""
        operands = [tensors[name] if name else None for name in self.inputs]
        result = self.function(*operands, **self.options)
        results = [result] if isinstance(result, torch.Tensor) else result
        tensors.update(zip(self.outputs, results, strict=False))  # An optional output is not computed.


@dataclass(frozen=True)
class Program:
    """A network's steps in order. `constants` are on the device. `shapes` has the shape of each step's outputs."""

    input_name: str
    output_names: Sequence[str]
    steps: Sequence[Step]
    constants: dict[str, torch.Tensor]
    shapes: dict[str, torch.Size]

    def __call__(self, images: torch.Tensor) -> list[torch.Tensor]:
        """Return the outputs for `images`, whose type is that of the matrix products."""
        last_readers = self._find_last_readers()
        tensors = self.constants | {self.input_name: images}
        with enable_mixed_precision(images):
            for step in self.steps:
                step.run(tensors)
                for name in step.inputs:
                    if last_readers.get(name) is step:
                        tensors.pop(name, None)
        return [tensors[name] for name in self.output_names]

    def _find_last_readers(self) -> dict[str, Step]:
        """Return the step after which each intermediate tensor can be freed."""
        last_readers = {}
        for step in self.steps:
            for name in step.inputs:
                if name not in self.output_names:
                    last_readers[name] = step
        return last_readers


def enable_mixed_precision(images: torch.Tensor) -> torch.autocast:
    """Return a context in which products have the type of `images`, and operators that need the range have float32."""
    is_reduced = images.dtype == torch.float16
    return torch.autocast(images.device.type, torch.float16, enabled=is_reduced, cache_enabled=False)
