"""Portrait measures from five landmarks and the aligned crop, on batches."""

import math

import numpy as np
from array_api_compat import array_namespace

from faceworth.imaging.alignment import ALIGNED_SIDE, TEMPLATE, get_landmarks
from faceworth.imaging.arrays import Array, compute_weighted_sum

# The alignment template with each landmark's depth in front of the eyes, in the same pixels
_HEAD = np.column_stack([TEMPLATE, [0, 0, 19, 2, 2]])
_CAMERA_FROM_LANDMARKS = np.linalg.pinv(_HEAD - _HEAD.mean(axis=0))
_TOP, _BOTTOM, _LEFT = 42, 106, 29  # The part of an aligned crop from the eyes to the chin


def compute_portrait_measures(faces: Array, aligned_crops: Array) -> Array:
    """Return float32 (faces, MEASURES)."""
    xp, landmarks = array_namespace(faces), get_landmarks(faces)
    rgb = xp.astype(aligned_crops[:, 36:104, 26:86], xp.float32)  # From the brows to the chin
    grey = xp.round(0.299 * rgb[..., 0] + 0.587 * rgb[..., 1] + 0.114 * rgb[..., 2])
    contrast = xp.clip(xp.std(grey, axis=(1, 2)), min=1)
    blurred = grey
    for _ in range(2):  # Each pass filters one axis and transposes.
        blurred = (blurred + _compute_second_difference(blurred) / 4).mT
    laplacian = _compute_second_difference(blurred) + _compute_second_difference(blurred.mT).mT
    eye_offsets = landmarks[:, 1] - landmarks[:, 0]
    measures = [
        *estimate_pose(landmarks),
        xp.hypot(eye_offsets[:, 0], eye_offsets[:, 1]),
        xp.std(laplacian, axis=(1, 2)) / contrast,
        xp.mean(grey, axis=(1, 2)) / 255,
        xp.mean((grey - xp.flip(grey, axis=2)) ** 2, axis=(1, 2)) / (4 * contrast**2),
        *_compute_occlusion_and_expression(aligned_crops, landmarks),
    ]
    return xp.stack([xp.astype(measure, xp.float32) for measure in measures], axis=1)


def _compute_occlusion_and_expression(aligned_crops: Array, landmarks: Array) -> list[Array]:
    """Each is the largest of several signs, scaled so that few ordinary faces exceed 1.

    The signs are ratios between regions of one face, so they depend little on exposure and skin tone.
    """
    xp = array_namespace(aligned_crops)
    rgb = xp.astype(aligned_crops[:, _TOP:_BOTTOM, _LEFT : ALIGNED_SIDE - _LEFT], xp.float32) + 10
    grey = xp.log(0.299 * rgb[..., 0] + 0.587 * rgb[..., 1] + 0.114 * rgb[..., 2])
    edges = xp.abs(grey[:, 2:] - grey[:, :-2])

    def crop_region(values: Array, top: int, bottom: int, left: int, right: int) -> Array:
        return values[:, top - _TOP : bottom - _TOP, left - _LEFT : right - _LEFT]

    def average_sides(values: Array, top: int, bottom: int, left: int, right: int) -> Array:
        """Return the mean of a region and its mirror image."""
        columns = (left, right), (ALIGNED_SIDE - right, ALIGNED_SIDE - left)
        return sum(xp.mean(crop_region(values, top, bottom, *side), axis=(1, 2)) for side in columns) / 2

    upper_skin = (average_sides(rgb, 57, 62, 34, 47) + average_sides(rgb, 42, 58, 52, 56)) / 2
    change = xp.log(average_sides(rgb, 72, 82, 34, 50) / upper_skin)
    mouth_flatness = xp.log(
        (average_sides(edges, 45, 57, 31, 46) + 0.005) / (average_sides(edges, 72, 100, 44, 56) + 0.005)
    )
    skin = xp.minimum(average_sides(grey, 67, 75, 34, 48), average_sides(grey, 56, 72, 53, 56))
    brighter_eye = xp.maximum(*(xp.mean(crop_region(grey, 48, 60, x, x + 19), axis=(1, 2)) for x in (29, 64)))
    occlusion_signs = [
        xp.hypot(change[:, 0] - change[:, 1], change[:, 1] - change[:, 2]) / 0.2,  # Another colour above or below
        xp.abs(xp.mean(change, axis=1)) / 0.45,
        mouth_flatness / 1.5,  # A mask
        mouth_flatness / -0.7,  # Opaque glasses
        (skin - brighter_eye) / 0.7,
    ]
    mouth_darkness = average_sides(grey, 66, 78, 36, 52)[:, None, None] - crop_region(grey, 86, 106, 49, 63)
    eye_distance, mouth_width = (xp.linalg.vector_norm(landmarks[:, i] - landmarks[:, i + 1], axis=1) for i in (0, 3))
    expression_signs = [
        xp.mean(xp.clip(mouth_darkness / 0.4 - 1, 0, 1), axis=(1, 2)) / 0.45,  # An open mouth
        xp.astype(mouth_width / xp.clip(eye_distance, min=1e-6) - 0.75, xp.float32) / 0.25,  # A smile
    ]
    return [xp.max(xp.stack(signs), axis=0) for signs in (occlusion_signs, expression_signs)]


def _compute_second_difference(images: Array) -> Array:
    """Apply the filter (1, -2, 1) along axis 1, with the edges reflected."""
    padded = array_namespace(images).concat([images[:, 1:2], images, images[:, -2:-1]], axis=1)
    return padded[:, :-2] + padded[:, 2:] - 2 * images


def estimate_pose(landmarks: Array) -> list[Array]:
    """Return yaw, pitch and roll in degrees, from the scaled orthographic camera that best projects a mean head."""
    xp = array_namespace(landmarks)
    camera = xp.stack([compute_weighted_sum(landmarks, weights) for weights in _CAMERA_FROM_LANDMARKS], axis=2)
    u, v = camera[:, 0], camera[:, 1]
    normal_x, normal_y, normal_z = (u[:, i] * v[:, j] - u[:, j] * v[:, i] for i, j in ((1, 2), (2, 0), (0, 1)))
    area = xp.sqrt(normal_x**2 + normal_y**2 + normal_z**2)
    uu, uv, vv = (xp.sum(left * right, axis=1) for left, right in ((u, u), (u, v), (v, v)))
    # The first column of the nearest camera with orthonormal rows, up to a positive factor
    roll = xp.atan2((uu + area) * v[:, 0] - uv * u[:, 0], (vv + area) * u[:, 0] - uv * v[:, 0])
    angles = xp.atan2(-normal_x, xp.hypot(normal_y, normal_z)), xp.atan2(normal_y, normal_z), roll
    return [angle * (180 / math.pi) for angle in angles]
