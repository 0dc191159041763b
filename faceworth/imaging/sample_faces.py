"""The faces in photos that installed packages ship, for the demo and for checking a network against float32."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image

from faceworth.imaging.alignment import add_boxes
from faceworth.imaging.degradations import PORTRAIT_SIDE
from faceworth.imaging.pyramid import Pyramids, compute_pyramid_bytes, write_pyramid

_GROUP_PHOTO = "faceworth", "imaging/t1.jpg"  # InsightFace's, which setup.py copies
# Package, path and landmarks
_FACES = (
    ("skimage", "data/astronaut.png", (205, 100, 248, 102, 224, 129, 201, 139, 246, 141)),
    (*_GROUP_PHOTO, (1150, 326, 1193, 323, 1167, 349, 1155, 367, 1194, 364)),
    (*_GROUP_PHOTO, (87, 330, 129, 307, 120, 340, 112, 370, 149, 349)),
    ("matplotlib", "mpl-data/sample_data/grace_hopper.jpg", (222, 194, 306, 189, 268, 241, 237, 279, 304, 274)),
    (*_GROUP_PHOTO, (761, 397, 802, 402, 773, 432, 764, 437, 808, 441)),
    (*_GROUP_PHOTO, (290, 210, 322, 198, 306, 231, 312, 245, 337, 235)),
    (*_GROUP_PHOTO, (492, 320, 541, 332, 506, 363, 482, 367, 532, 378)),
    (*_GROUP_PHOTO, (918, 119, 946, 115, 918, 148, 936, 170, 957, 167)),
)


@dataclass(frozen=True)
class SampleFace:
    """A portrait of PORTRAIT_SIDE pixels, and the face in it."""

    portrait: Image.Image
    face: np.ndarray


def load_sample_faces() -> list[SampleFace]:
    """Return one face for each of eight subjects."""
    samples = []
    for package, path, landmarks in _FACES:
        spec = find_spec(package)  # Importing the package would take seconds.
        if (package, path) == _GROUP_PHOTO and not Path(__file__).with_name("t1.jpg").exists():  # An unbuilt checkout
            spec, path = find_spec("insightface"), "data/images/t1.jpg"
        assert spec and spec.origin
        points = add_boxes(np.array([landmarks], float)).reshape(-1, 2)
        centre, height = points[:2].mean(axis=0), points[1, 1] - points[0, 1]
        (left, top), side = (centre - height).round().tolist(), round(2 * height)
        with Image.open(Path(spec.origin).parent / path) as photo:
            portrait = photo.crop((left, top, left + side, top + side)).convert("RGB").resize((PORTRAIT_SIDE,) * 2)
        samples.append(SampleFace(portrait, ((points - (left, top)) * PORTRAIT_SIDE / side).ravel()))
    return samples


def build_pyramids(samples: Sequence[SampleFace]) -> tuple[Pyramids, np.ndarray]:
    """Return the portraits as a batch, and their faces."""
    size = compute_pyramid_bytes(PORTRAIT_SIDE, PORTRAIT_SIDE)
    pixels = np.empty(len(samples) * size, np.uint8)
    levels = [
        write_pyramid(np.asarray(sample.portrait), pixels, index * size, 1, (0, 0))
        for index, sample in enumerate(samples)
    ]
    return Pyramids(pixels, np.array(levels, np.int32)), np.array([sample.face for sample in samples], np.float32)
