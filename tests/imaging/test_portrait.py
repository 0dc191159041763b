import math

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from faceworth.imaging.alignment import TEMPLATE, add_boxes
from faceworth.imaging.portrait import compute_portrait_measures, estimate_pose
from faceworth.schemas.columns import MEASURES

HEAD = np.column_stack([TEMPLATE, [0, 0, 19, 2, 2]])


def test_pixel_measures_equal_opencv():
    random = np.random.default_rng(0)
    crops = random.integers(0, 256, (3, 112, 112, 3), np.uint8)
    for index, factor in enumerate((1, 2, 4)):
        crops[index] = cv2.blur(crops[index], (factor, factor)) // factor
    faces = add_boxes(np.tile(2 * TEMPLATE.ravel(), (3, 1)))
    for crop, measures in zip(crops, compute_portrait_measures(faces, crops), strict=True):
        grey = cv2.cvtColor(crop[36:104, 26:86], cv2.COLOR_RGB2GRAY).astype(float)
        expected = {
            "eye_distance": 2 * math.dist(*TEMPLATE[:2]),
            "sharpness": cv2.Laplacian(cv2.GaussianBlur(grey, (3, 3), 0), cv2.CV_64F).std() / grey.std(),
            "exposure": grey.mean() / 255,
            "asymmetry": np.mean((grey - grey[:, ::-1]) ** 2) / (4 * grey.var()),
        }
        assert dict(zip(MEASURES[3:7], measures[3:7], strict=True)) == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("seed", range(10))
def test_pose_equals_that_of_the_nearest_rotation(seed):
    random = np.random.default_rng(seed)
    rotation = Rotation.from_rotvec(random.normal(0, 0.5, 3))
    landmarks = 3 * rotation.apply(HEAD)[:, :2] + random.normal(100, 5, (5, 2))
    camera = np.linalg.lstsq(np.column_stack([HEAD, np.ones(5)]), landmarks)[0][:3].T
    left, _, right = np.linalg.svd(camera, full_matrices=False)
    rows = left @ right
    x, y, z = np.cross(rows[0], rows[1])
    expected = np.degrees([math.atan2(-x, math.hypot(y, z)), math.atan2(y, z), math.atan2(rows[1, 0], rows[0, 0])])
    np.testing.assert_allclose(np.ravel(estimate_pose(landmarks[None])), expected, atol=1e-6)
