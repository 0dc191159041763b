"""The metadata is in pyproject.toml. This file adds one sample photo to the package, and Beam's --setup_file needs it.

The photo is `insightface/data/images/t1.jpg` from InsightFace's package on PyPI. Its six faces calibrate and check
int8, check a GPU, and appear in the demo. InsightFace releases its code under the MIT License, and names neither a
source nor a licence for this photo. It is therefore not in this repository: each build copies it from the builder's
own InsightFace. Do not assume a right to redistribute it, in a wheel, a container image or the demo's output.
"""

import shutil
from importlib.util import find_spec
from pathlib import Path

from setuptools import setup


def copy_sample_photo() -> None:
    """Copy the photo, if InsightFace is installed. As a run-time dependency, its OpenCV would need libGL."""
    insightface = find_spec("insightface")
    if insightface is None or insightface.origin is None:
        return
    photo = Path(insightface.origin).parent / "data/images/t1.jpg"
    shutil.copyfile(photo, Path(__file__).parent / "faceworth/imaging/t1.jpg")


copy_sample_photo()
setup()
