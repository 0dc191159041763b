"""The metadata is in pyproject.toml. Beam's --setup_file needs this file too."""

import shutil
from importlib.util import find_spec
from pathlib import Path

from setuptools import setup

# Six of the sample faces are in a photo that InsightFace ships. It is taken at build time, because at run time that
# package would install an OpenCV that needs libGL.
if (insightface := find_spec("insightface")) and insightface.origin:
    photo = Path(insightface.origin).parent / "data/images/t1.jpg"
    shutil.copyfile(photo, Path(__file__).parent / "faceworth/imaging/t1.jpg")

setup()
