"""The input convention of a comparator or a quality model, as `--preprocess` writes it."""

import math
from dataclasses import dataclass, replace

from faceworth.schemas.errors import FaceworthError


@dataclass(frozen=True)
class Preprocessing:
    """The network's input is (pixel - mean) / std, for pixels in [0, 255]. Each has one value, or one a channel."""

    channels: str = "rgb"
    mean: tuple[float, ...] = (127.5,)
    std: tuple[float, ...] = (127.5,)

    def __str__(self) -> str:
        mean, std = ("/".join(f"{value:g}" for value in values) for values in (self.mean, self.std))
        return f"{self.channels},mean={mean},std={std}"

    def update(self, text: str) -> "Preprocessing":
        """Return a copy with the parts that `text`, such as `bgr,mean=0,std=255`, states. Raises FaceworthError."""
        result = self
        for part in text.lower().replace(" ", "").split(","):
            name, _, values = part.partition("=")
            try:
                numbers = tuple(map(float, values.split("/"))) if values else ()
            except ValueError:
                numbers = ()
            is_valid = len(numbers) in (1, 3) and all(map(math.isfinite, numbers))
            if part in ("rgb", "bgr"):
                result = replace(result, channels=part)
            elif is_valid and name == "mean":
                result = replace(result, mean=numbers)
            elif is_valid and name == "std" and min(numbers) > 0:
                result = replace(result, std=numbers)
            else:
                raise FaceworthError(f"--preprocess: {part!r} is not rgb, bgr, mean=M or std=S; M and S may be A/B/C")
        return result


RAW_PIXELS = Preprocessing(mean=(0,), std=(1,))
UNIT_RANGE = Preprocessing(mean=(0,), std=(255,))
IMAGENET = Preprocessing(mean=(123.675, 116.28, 103.53), std=(58.395, 57.12, 57.375))
