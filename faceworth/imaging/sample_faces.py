"""Eight sample faces, for the demo, for calibrating int8, and for checking a network against float32.

Two are in public-domain photos that dependencies install: scikit-image's `astronaut.png` (NASA) and Matplotlib's
`grace_hopper.jpg` (US Navy). Six are in `t1.jpg`; setup.py states its origin and its terms.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from faceworth.imaging.alignment import add_boxes
from faceworth.imaging.degradations import PORTRAIT_SIDE
from faceworth.imaging.pyramid import Pyramids, compute_pyramid_bytes, write_pyramid


class _Photo(NamedTuple):
    package: str
    path: str  # Relative to the package


_ASTRONAUT = _Photo("skimage", "data/astronaut.png")
_GRACE_HOPPER = _Photo("matplotlib", "mpl-data/sample_data/grace_hopper.jpg")
_GROUP_PHOTO = _Photo("insightface", "data/images/t1.jpg")
_PACKAGED_GROUP_PHOTO = Path(__file__).with_name("t1.jpg")  # Copied by setup.py, so absent from an unbuilt checkout
# Each face's photo and landmarks
_FACES = (
    (_ASTRONAUT, (205, 100, 248, 102, 224, 129, 201, 139, 246, 141)),
    (_GROUP_PHOTO, (1150, 326, 1193, 323, 1167, 349, 1155, 367, 1194, 364)),
    (_GROUP_PHOTO, (87, 330, 129, 307, 120, 340, 112, 370, 149, 349)),
    (_GRACE_HOPPER, (222, 194, 306, 189, 268, 241, 237, 279, 304, 274)),
    (_GROUP_PHOTO, (761, 397, 802, 402, 773, 432, 764, 437, 808, 441)),
    (_GROUP_PHOTO, (290, 210, 322, 198, 306, 231, 312, 245, 337, 235)),
    (_GROUP_PHOTO, (492, 320, 541, 332, 506, 363, 482, 367, 532, 378)),
    (_GROUP_PHOTO, (918, 119, 946, 115, 918, 148, 936, 170, 957, 167)),
)


@dataclass(frozen=True)
class SampleFace:
    """A portrait of PORTRAIT_SIDE pixels, and the face in it."""

    portrait: Image.Image
    face: np.ndarray


def load_sample_faces() -> list[SampleFace]:
    """Return one face for each of eight subjects."""
    return [_crop_portrait(_locate_photo(photo), landmarks) for photo, landmarks in _FACES]


def build_pyramids(samples: Sequence[SampleFace]) -> tuple[Pyramids, np.ndarray]:
    """Return the portraits as a batch, and their faces."""
    pyramid_bytes = compute_pyramid_bytes(PORTRAIT_SIDE, PORTRAIT_SIDE)
    pixels = np.empty(len(samples) * pyramid_bytes, np.uint8)
    levels = []
    for index, sample in enumerate(samples):
        levels.append(write_pyramid(np.asarray(sample.portrait), pixels, index * pyramid_bytes, 1, (0, 0)))
    faces = np.array([sample.face for sample in samples], np.float32)
    return Pyramids(pixels, np.array(levels, np.int32)), faces


def _locate_photo(photo: _Photo) -> Path:
    if photo == _GROUP_PHOTO and _PACKAGED_GROUP_PHOTO.exists():
        return _PACKAGED_GROUP_PHOTO
    spec = find_spec(photo.package)  # Importing the package would take seconds.
    assert spec and spec.origin
    return Path(spec.origin).parent / photo.path


def _crop_portrait(path: Path, landmarks: tuple[int, ...]) -> SampleFace:
    """Return a square of twice the face's height around the face."""
    points = add_boxes(np.array([landmarks], float)).reshape(-1, 2)
    centre = points[:2].mean(axis=0)
    face_height = points[1, 1] - points[0, 1]
    left, top = (centre - face_height).round().tolist()
    side = round(2 * face_height)
    with Image.open(path) as photo:
        square = photo.crop((left, top, left + side, top + side)).convert("RGB")
    portrait = square.resize((PORTRAIT_SIDE, PORTRAIT_SIDE))
    portrait_points = (points - (left, top)) * PORTRAIT_SIDE / side
    return SampleFace(portrait, portrait_points.ravel())
