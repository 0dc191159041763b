import cv2
import numpy as np
import pytest

from faceworth.inference.face_selection import select_primary_faces, suppress_overlaps


def test_suppression_equals_opencv():
    random = np.random.default_rng(0)
    corners = random.uniform(0, 150, (50, 60, 2))
    sizes = random.uniform(30, 60, (50, 60, 2))
    confidences = np.sort(random.random((50, 60)))[:, ::-1]
    masks = suppress_overlaps(confidences, np.concatenate([corners, corners + sizes], axis=2))
    for boxes, scores, mask in zip(np.concatenate([corners, sizes], axis=2), confidences, masks, strict=True):
        assert np.flatnonzero(mask).tolist() == list(cv2.dnn.NMSBoxes(boxes, scores, 0.3, 0.4))


@pytest.mark.parametrize(
    ("hint", "is_kept", "expected_index"),
    [
        ([np.nan] * 4, [1, 1, 1], 1),  # The central face is preferred to a slightly larger one in the corner.
        ([np.nan] * 4, [1, 0, 1], 0),
        ([np.nan] * 4, [0, 0, 0], None),
        ([175, 175, 200, 200], [1, 1, 1], 2),
        ([150, 0, 200, 50], [1, 1, 1], None),
    ],
)
def test_primary_face_is_large_and_central_or_hinted(hint, is_kept, expected_index):
    faces = np.array([[[0.0, 0, 66, 66], [70, 70, 130, 130], [180, 180, 200, 200]]])
    (face,), (is_found,) = select_primary_faces(
        faces, np.array([is_kept], bool), np.array([[200, 200]]), np.array([hint]), np.zeros(1, int)
    )
    assert is_found == (expected_index is not None)
    if is_found:
        assert face.tolist() == faces[0, expected_index].tolist()
