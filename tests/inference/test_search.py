"""The attempts that find a face, with real detectors."""

from importlib.resources import files

import numpy as np
import pytest
from PIL import Image

from faceworth.imaging.degradations import degrade_portrait
from faceworth.inference import embedder
from faceworth.inference.engine import detect_faces
from faceworth.inference.search import ImageTask
from faceworth.readers.images import read_images
from tests.inference.helpers import create_spec


@pytest.fixture
def detect_with_and_without_confirmation(real_models, tmp_path, monkeypatch):
    def detect_twice(images):
        tasks = [ImageTask(str(tmp_path / f"{index}.jpg")) for index in range(len(images))]
        for task, image in zip(tasks, images, strict=True):
            image.save(task.uri)
        detector = create_spec(real_models["detector"], "scrfd")
        faces = detect_faces(detector, tasks, read_images)
        monkeypatch.setattr(embedder, "CERTAIN_CONFIDENCE", 0)
        return faces, detect_faces(detector, tasks, read_images)

    return detect_twice


def test_noise_a_cat_and_a_flower_have_no_face(detect_with_and_without_confirmation):
    random = np.random.default_rng(0)
    images = [Image.fromarray(random.integers(0, 256, (600, 800, 3), np.uint8)) for _ in range(4)]
    images.append(Image.open(files("skimage") / "data/chelsea.png"))
    images.append(Image.open(files("sklearn") / "datasets/images/flower.jpg"))
    faces, unconfirmed_faces = detect_with_and_without_confirmation(images)
    assert np.isnan(faces).all()
    assert np.isfinite(unconfirmed_faces[:, 0]).sum() >= 5


def test_confirmation_keeps_poor_faces_unchanged(detect_with_and_without_confirmation, data_directory, monkeypatch):
    windows = []
    compute_transforms = embedder.compute_window_transforms

    def record_windows(rows, side):
        windows.extend(rows)
        return compute_transforms(rows, side)

    monkeypatch.setattr(embedder, "compute_window_transforms", record_windows)
    paths = sorted((data_directory / "data/lfw").rglob("*.jpg"))[::100]
    portraits = [Image.open(path).resize((256, 256)) for path in paths]
    degradations = [("noise", 5), ("compression", 6), ("exposure", 5), ("blur", 7)]
    images = [degrade_portrait(portrait, *degradation) for portrait in portraits for degradation in degradations]
    faces, unconfirmed_faces = detect_with_and_without_confirmation(images)
    np.testing.assert_array_equal(faces, unconfirmed_faces)
    confirmation_count = sum(window[0] != window[1] for window in windows)  # A search's window is on the diagonal.
    assert confirmation_count >= 5
