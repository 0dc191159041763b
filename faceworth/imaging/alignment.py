"""The geometry of face crops, on batches.

A face is 14 numbers in pixels of the upright image: its box (left, top, right, bottom), then x and y of the eyes, the
nose and the corners of the mouth, from the image's left. A 2 x 3 transform maps a crop's pixel indices to the image's.
"""

import numpy as np
from array_api_compat import array_namespace

from faceworth.imaging.arrays import Array, compute_weighted_sum

FACE_LENGTH = 14
ALIGNED_SIDE = 112
FACENET_SIDE = 160
FACENET_BOX_SCALE = 1.25  # FaceNet was trained on boxes with a margin of 32 of its 160 pixels.
# ArcFace's landmark positions in an aligned crop
TEMPLATE = np.array(
    [[38.2946, 51.6963], [73.5318, 51.5014], [56.0252, 71.7366], [41.5493, 92.3655], [70.7299, 92.2041]], np.float32
).astype(np.float64)
_TEMPLATE_BOX = np.array([[16.0, 8.0], [96.0, 120.0]])  # The median of SCRFD's boxes in aligned crops
_MIN_DENOMINATOR = 1e-18  # Keeps the transform of five equal landmarks finite


def get_landmarks(faces: Array) -> Array:
    """Return the landmarks of `faces` as float64 (faces, 5, 2)."""
    xp = array_namespace(faces)
    return xp.reshape(xp.astype(faces[:, 4:], xp.float64), (len(faces), 5, 2))


def compute_extent(face: np.ndarray) -> float:
    """Return the longer side of the box of one face, and at least 1."""
    return max(face[2] - face[0], face[3] - face[1], 1)


def compute_face_window(face: np.ndarray, radius: float) -> np.ndarray:
    """Return the square (left, top, right, bottom) that extends `radius` pixels from the centre of one face's box."""
    centre = (face[:2] + face[2:4]) / 2
    return np.concatenate([centre - radius, centre + radius])


def compute_alignment_transforms(faces: Array, side: int) -> Array:
    """Return the transforms of ArcFace's crops: the inverse of the least-squares similarity onto TEMPLATE."""
    xp = array_namespace(faces)
    landmarks = get_landmarks(faces)
    template = TEMPLATE * (side / ALIGNED_SIDE)
    centres = xp.mean(landmarks, axis=1)
    centred = landmarks - centres[:, None]
    along_x = compute_weighted_sum(centred, template[:, 0])
    along_y = compute_weighted_sum(centred, template[:, 1])
    # The similarity multiplies by the complex number (real + i * imaginary) / square_sums.
    real = along_x[:, 0] + along_y[:, 1]
    imaginary = along_y[:, 0] - along_x[:, 1]
    square_sums = xp.sum(centred**2, axis=(1, 2))
    scales = square_sums / xp.clip(real**2 + imaginary**2, min=_MIN_DENOMINATOR)
    x_steps = xp.stack([real, -imaginary], axis=1) * scales[:, None]
    y_steps = xp.stack([imaginary, real], axis=1) * scales[:, None]
    template_x, template_y = template.mean(axis=0).tolist()
    origins = centres - x_steps * template_x - y_steps * template_y
    return xp.stack([x_steps, y_steps, origins], axis=2)


def compute_window_transforms(windows: Array, side: int) -> Array:
    """Return the transforms that stretch `windows` (left, top, right, bottom) to squares."""
    xp = array_namespace(windows)
    windows = xp.astype(windows, xp.float64)
    steps = (windows[:, 2:] - windows[:, :2]) / side
    origins = windows[:, :2] + (steps - 1) / 2
    zeros = xp.zeros_like(steps[:, 0])
    elements = [steps[:, 0], zeros, origins[:, 0], zeros, steps[:, 1], origins[:, 1]]
    return xp.reshape(xp.stack(elements, axis=1), (len(windows), 2, 3))


def compute_facenet_transforms(faces: Array, side: int) -> Array:
    """Return the transforms of FaceNet's crops: the box grown by a quarter, even past the image's edge."""
    xp = array_namespace(faces)
    margins = (faces[:, 2:4] - faces[:, :2]) * ((FACENET_BOX_SCALE - 1) / 2)
    windows = xp.concat([faces[:, :2] - margins, faces[:, 2:4] + margins], axis=1)
    return compute_window_transforms(windows, side)


def add_boxes(landmarks: np.ndarray) -> np.ndarray:
    """Return the faces with `landmarks` (faces, 10) and the boxes that a detector would give them."""
    faces = np.pad(landmarks, [(0, 0), (4, 0)])
    transforms = compute_alignment_transforms(faces, ALIGNED_SIDE)
    centres = transforms @ np.append(_TEMPLATE_BOX.mean(axis=0), 1)
    scales = np.linalg.norm(transforms[:, :, 0], axis=1, keepdims=True)
    half_sizes = scales * np.ptp(_TEMPLATE_BOX, axis=0) / 2
    return np.hstack([centres - half_sizes, centres + half_sizes, landmarks])


def get_aligned_face(size: tuple[int, int]) -> np.ndarray:
    """Return the face of an image of `size` that is already an aligned crop."""
    points = np.vstack([_TEMPLATE_BOX, TEMPLATE]) * size / ALIGNED_SIDE
    return points.ravel()
