"""The input convention of a comparator or a quality model, as `--preprocess` writes it."""

import math
from dataclasses import dataclass, replace

from faceworth.schemas.errors import FaceworthError


@dataclass(frozen=True)
class Preprocessing:
    """The network's input is (pixel - mean) / std, for pixels in [0, 255].

    `mean` and `std` each have one value, or one for each channel in the order of `channels`.
    """

    channels: str = "rgb"
    mean: tuple[float, ...] = (127.5,)
    std: tuple[float, ...] = (127.5,)

    def __str__(self) -> str:
        return f"{self.channels},mean={_format_values(self.mean)},std={_format_values(self.std)}"

    def update(self, text: str) -> "Preprocessing":
        """Return a copy with the parts that `text`, such as `bgr,mean=0,std=255`, states. Raises FaceworthError."""
        result = self
        for part in text.lower().replace(" ", "").split(","):
            name, _, value_text = part.partition("=")
            values = _parse_values(value_text)
            if part in ("rgb", "bgr"):
                result = replace(result, channels=part)
            elif name == "mean" and values:
                result = replace(result, mean=values)
            elif name == "std" and values and min(values) > 0:
                result = replace(result, std=values)
            else:
                raise FaceworthError(f"--preprocess: {part!r} is not rgb, bgr, mean=M or std=S; M and S may be A/B/C")
        return result


def _format_values(values: tuple[float, ...]) -> str:
    return "/".join(f"{value:g}" for value in values)


def _parse_values(text: str) -> tuple[float, ...] | None:
    """Return the one or three finite numbers that slashes separate in `text`, or None if it has anything else."""
    try:
        values = tuple(float(number) for number in text.split("/"))
    except ValueError:
        return None
    if len(values) in (1, 3) and all(math.isfinite(value) for value in values):
        return values
    return None


RAW_PIXELS = Preprocessing(mean=(0,), std=(1,))
UNIT_RANGE = Preprocessing(mean=(0,), std=(255,))
IMAGENET = Preprocessing(mean=(123.675, 116.28, 103.53), std=(58.395, 57.12, 57.375))
