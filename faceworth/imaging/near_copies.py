"""Deciding whether two aligned crops come from one photo, which may have been resized, re-encoded or edited."""

import math

import cv2
import numpy as np

from faceworth.imaging.alignment import ALIGNED_SIDE

_CELL_SIDE = 14
_FACE_ROWS, _FACE_COLUMNS = slice(36, 106), slice(28, 84)  # 5 x 4 cells, from the brows to the chin
_MIN_COARSE_CORRELATION = 0.8
_BLUR_PAIRS = ((0, 0), (0, 1.2), (0, 2.2), (1.2, 0), (2.2, 0))  # Either crop may have lost detail.
# Separate shots of one studio sitting reach 0.975. Under 20 pixels between the eyes, a copy has less than that.
_EYE_DISTANCES, _MIN_CORRELATIONS = (12, 20), (0.9, 0.98)


def is_near_copy(first_crop: np.ndarray, second_crop: np.ndarray, min_eye_distance: float) -> bool:
    """Compare the fine detail of most of the face, after registering the crops and matching their blur."""
    first, second = (cv2.cvtColor(crop, cv2.COLOR_RGB2GRAY).astype(np.float32) for crop in (first_crop, second_crop))
    threshold = np.interp(min_eye_distance, _EYE_DISTANCES, _MIN_CORRELATIONS)
    return any(
        _correlate_detail(registered, second, *blurs) > threshold
        for image in (first, np.ascontiguousarray(first[:, ::-1]))
        if (registered := _register_image(image, second)) is not None
        for blurs in _BLUR_PAIRS
    )


def _register_image(image: np.ndarray, target: np.ndarray) -> np.ndarray | None:
    """Return `image` under the affine transform that best maps it to `target`, or None if none does so closely."""
    halves = (cv2.resize(grey, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA) for grey in (image, target))
    (small_image, small_target), margin = (_filter_band(half, 1, 3) for half in halves), 10
    start, criteria = np.array([[1, 0, margin], [0, 1, margin]], np.float32), (3, 20, 1e-4)
    try:
        correlation, transform = cv2.findTransformECC(
            small_target[margin:-4, margin:-margin], small_image, start, cv2.MOTION_AFFINE, criteria, None, 1
        )
    except cv2.error:  # It does not converge.
        return None
    transform[:, 2] = 2 * transform[:, 2] + 0.5 - transform[:, :2].sum(axis=1) * (2 * margin + 0.5)
    flags, size = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP, (ALIGNED_SIDE, ALIGNED_SIDE)
    is_close = correlation > _MIN_COARSE_CORRELATION
    return cv2.warpAffine(image, transform, size, flags=flags, borderMode=cv2.BORDER_REPLICATE) if is_close else None


def _correlate_detail(first: np.ndarray, second: np.ndarray, first_blur: float, second_blur: float) -> float:
    """Return the median over the cells, so that neither a watermark nor the head's outline decides."""
    left, right = (
        _filter_band(image, math.hypot(1, blur), math.hypot(2.5, blur))[_FACE_ROWS, _FACE_COLUMNS].reshape(
            5, _CELL_SIDE, 4, _CELL_SIDE
        )
        for image, blur in ((first, first_blur), (second, second_blur))
    )
    products, left_squares, right_squares = (np.sum(x, axis=(1, 3)) for x in (left * right, left**2, right**2))
    return float(np.median(products / np.sqrt(left_squares * right_squares + 1e-9)))


def _filter_band(image: np.ndarray, fine_sigma: float, coarse_sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(image, (0, 0), fine_sigma) - cv2.GaussianBlur(image, (0, 0), coarse_sigma)
