"""Portrait measures from five landmarks and the aligned crop, on batches."""

import math
from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace

from faceworth.imaging.alignment import ALIGNED_SIDE, TEMPLATE, get_landmarks
from faceworth.imaging.arrays import Array, compute_weighted_sum


class _Patch(NamedTuple):
    """A rectangle in pixels of an aligned crop."""

    top: int
    bottom: int
    left: int
    right: int

    def mirror(self) -> "_Patch":
        """Return the same part of the other half of the face."""
        return self._replace(left=ALIGNED_SIDE - self.right, right=ALIGNED_SIDE - self.left)


# The alignment template with each landmark's depth in front of the eyes, in the same pixels
_HEAD = np.column_stack([TEMPLATE, [0, 0, 19, 2, 2]])
_CAMERA_FROM_LANDMARKS = np.linalg.pinv(_HEAD - _HEAD.mean(axis=0))

_BROWS_TO_CHIN = _Patch(36, 104, 26, 86)
_EYES_TO_CHIN = _Patch(42, 106, 29, 83)  # Contains all of the patches below
_LEFT_EYE = _Patch(48, 60, 29, 48)
_MOUTH = _Patch(86, 106, 49, 63)
# Each of these is measured together with its mirror image.
_EYE_EDGES = _Patch(45, 57, 31, 46)
_BELOW_EYE = _Patch(57, 62, 34, 47)
_NOSE_BRIDGE = _Patch(42, 58, 52, 56)
_NOSE_RIDGE = _Patch(56, 72, 53, 56)
_UPPER_CHEEK = _Patch(67, 75, 34, 48)
_INNER_CHEEK = _Patch(66, 78, 36, 52)
_LOWER_CHEEK = _Patch(72, 82, 34, 50)
_NOSE_AND_MOUTH = _Patch(72, 100, 44, 56)

_BLACK_LEVEL = 10  # Added to each pixel, so that noise in the dark does not dominate the logarithms
_MIN_EDGE_STRENGTH = 0.005  # Keeps the ratio of two flat patches near 1
_MIN_EYE_DISTANCE = 1e-6  # Avoids a division by zero

# Few ordinary faces exceed these values. All but the last three are natural logarithms of ratios.
_MAX_COLOUR_CHANGE = 0.2  # Between the upper and the lower face
_MAX_BRIGHTNESS_CHANGE = 0.45
_MAX_MOUTH_FLATNESS = 1.5  # Exceeded by a mask
_MIN_MOUTH_FLATNESS = -0.7  # Lower with opaque glasses
_MAX_EYE_DARKNESS = 0.7
_MAX_LIP_DARKNESS = 0.4  # A darker pixel is inside the mouth.
_MAX_MOUTH_OPENING = 0.45  # As a fraction of _MOUTH
_NEUTRAL_MOUTH_WIDTH = 0.75  # In eye distances
_MAX_MOUTH_WIDENING = 0.25


def compute_portrait_measures(faces: Array, aligned_crops: Array) -> Array:
    """Return the portrait measures as float32 (faces, MEASURES)."""
    xp = array_namespace(faces)
    landmarks = get_landmarks(faces)
    yaw, pitch, roll = estimate_pose(landmarks)
    eye_offsets = landmarks[:, 1] - landmarks[:, 0]
    eye_distance = xp.hypot(eye_offsets[:, 0], eye_offsets[:, 1])

    grey = xp.round(_convert_to_grey(_extract_rgb(aligned_crops, _BROWS_TO_CHIN)))
    contrast = xp.clip(xp.std(grey, axis=(1, 2)), min=1)
    sharpness = xp.std(_compute_smoothed_laplacian(grey), axis=(1, 2)) / contrast
    exposure = xp.mean(grey, axis=(1, 2)) / 255
    asymmetry = xp.mean((grey - xp.flip(grey, axis=2)) ** 2, axis=(1, 2)) / (4 * contrast**2)

    rgb = _extract_rgb(aligned_crops, _EYES_TO_CHIN) + _BLACK_LEVEL
    log_grey = xp.log(_convert_to_grey(rgb))
    occlusion = _compute_occlusion(rgb, log_grey)
    expression = _compute_expression(log_grey, landmarks)

    measures = [yaw, pitch, roll, eye_distance, sharpness, exposure, asymmetry, occlusion, expression]
    return xp.stack([xp.astype(measure, xp.float32) for measure in measures], axis=1)


def estimate_pose(landmarks: Array) -> list[Array]:
    """Return yaw, pitch and roll in degrees, from the scaled orthographic camera that best projects a mean head."""
    xp = array_namespace(landmarks)
    camera = xp.stack([compute_weighted_sum(landmarks, weights) for weights in _CAMERA_FROM_LANDMARKS], axis=2)
    x_row = camera[:, 0]
    y_row = camera[:, 1]
    # The viewing direction is the cross product of the camera's rows.
    normal_x = x_row[:, 1] * y_row[:, 2] - x_row[:, 2] * y_row[:, 1]
    normal_y = x_row[:, 2] * y_row[:, 0] - x_row[:, 0] * y_row[:, 2]
    normal_z = x_row[:, 0] * y_row[:, 1] - x_row[:, 1] * y_row[:, 0]
    yaw = xp.atan2(-normal_x, xp.hypot(normal_y, normal_z))
    pitch = xp.atan2(normal_y, normal_z)

    # The first column of the nearest camera with orthonormal rows, up to a positive factor
    area = xp.sqrt(normal_x**2 + normal_y**2 + normal_z**2)
    x_square = xp.sum(x_row * x_row, axis=1)
    y_square = xp.sum(y_row * y_row, axis=1)
    dot_product = xp.sum(x_row * y_row, axis=1)
    column_x = (y_square + area) * x_row[:, 0] - dot_product * y_row[:, 0]
    column_y = (x_square + area) * y_row[:, 0] - dot_product * x_row[:, 0]
    roll = xp.atan2(column_y, column_x)
    return [angle * (180 / math.pi) for angle in (yaw, pitch, roll)]


def _compute_occlusion(rgb: Array, log_grey: Array) -> Array:
    """Return the largest of several indicators of an occlusion, each divided by its limit.

    The indicators are ratios between patches of one face, so they depend little on exposure and skin tone.
    """
    xp = array_namespace(rgb)
    upper_skin = (_average_both_sides(rgb, _BELOW_EYE) + _average_both_sides(rgb, _NOSE_BRIDGE)) / 2
    changes = xp.log(_average_both_sides(rgb, _LOWER_CHEEK) / upper_skin)
    colour_change = xp.hypot(changes[:, 0] - changes[:, 1], changes[:, 1] - changes[:, 2])
    brightness_change = xp.abs(xp.mean(changes, axis=1))

    edges = xp.abs(log_grey[:, 2:] - log_grey[:, :-2])
    eye_edges = _average_both_sides(edges, _EYE_EDGES) + _MIN_EDGE_STRENGTH
    mouth_edges = _average_both_sides(edges, _NOSE_AND_MOUTH) + _MIN_EDGE_STRENGTH
    mouth_flatness = xp.log(eye_edges / mouth_edges)

    skin = xp.minimum(_average_both_sides(log_grey, _UPPER_CHEEK), _average_both_sides(log_grey, _NOSE_RIDGE))
    brighter_eye = xp.maximum(_average_patch(log_grey, _LEFT_EYE), _average_patch(log_grey, _LEFT_EYE.mirror()))
    indicators = [
        colour_change / _MAX_COLOUR_CHANGE,
        brightness_change / _MAX_BRIGHTNESS_CHANGE,
        mouth_flatness / _MAX_MOUTH_FLATNESS,
        mouth_flatness / _MIN_MOUTH_FLATNESS,
        (skin - brighter_eye) / _MAX_EYE_DARKNESS,
    ]
    return xp.max(xp.stack(indicators), axis=0)


def _compute_expression(log_grey: Array, landmarks: Array) -> Array:
    """Return the larger of the indicators of an open mouth and of a smile, each divided by its limit."""
    xp = array_namespace(log_grey)
    darkness = _average_both_sides(log_grey, _INNER_CHEEK)[:, None, None] - _get_patch(log_grey, _MOUTH)
    opening = xp.mean(xp.clip(darkness / _MAX_LIP_DARKNESS - 1, 0, 1), axis=(1, 2))

    eye_distance = xp.linalg.vector_norm(landmarks[:, 0] - landmarks[:, 1], axis=1)
    mouth_width = xp.linalg.vector_norm(landmarks[:, 3] - landmarks[:, 4], axis=1)
    relative_width = mouth_width / xp.clip(eye_distance, min=_MIN_EYE_DISTANCE)
    widening = xp.astype(relative_width - _NEUTRAL_MOUTH_WIDTH, xp.float32)
    return xp.max(xp.stack([opening / _MAX_MOUTH_OPENING, widening / _MAX_MOUTH_WIDENING]), axis=0)


def _extract_rgb(aligned_crops: Array, patch: _Patch) -> Array:
    xp = array_namespace(aligned_crops)
    return xp.astype(aligned_crops[:, patch.top : patch.bottom, patch.left : patch.right], xp.float32)


def _convert_to_grey(rgb: Array) -> Array:
    """Return the luma of ITU-R BT.601."""
    return 0.299 * rgb[..., 0] + 0.587 * rgb[..., 1] + 0.114 * rgb[..., 2]


def _get_patch(values: Array, patch: _Patch) -> Array:
    """Return `patch` of `values`, whose first pixel is that of _EYES_TO_CHIN."""
    rows = slice(patch.top - _EYES_TO_CHIN.top, patch.bottom - _EYES_TO_CHIN.top)
    columns = slice(patch.left - _EYES_TO_CHIN.left, patch.right - _EYES_TO_CHIN.left)
    return values[:, rows, columns]


def _average_patch(values: Array, patch: _Patch) -> Array:
    return array_namespace(values).mean(_get_patch(values, patch), axis=(1, 2))


def _average_both_sides(values: Array, patch: _Patch) -> Array:
    return (_average_patch(values, patch) + _average_patch(values, patch.mirror())) / 2


def _compute_smoothed_laplacian(grey: Array) -> Array:
    """Return the Laplacian after a 3 x 3 Gaussian blur, which suppresses noise."""
    blurred = grey
    for _ in range(2):  # Each pass filters one axis and transposes.
        blurred = (blurred + _compute_second_difference(blurred) / 4).mT
    return _compute_second_difference(blurred) + _compute_second_difference(blurred.mT).mT


def _compute_second_difference(images: Array) -> Array:
    """Apply the filter (1, -2, 1) along axis 1, with the edges reflected."""
    padded = array_namespace(images).concat([images[:, 1:2], images, images[:, -2:-1]], axis=1)
    return padded[:, :-2] + padded[:, 2:] - 2 * images
