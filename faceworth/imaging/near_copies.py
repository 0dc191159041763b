"""Deciding whether two aligned crops come from one photo, which may have been resized, re-encoded or edited."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from faceworth.imaging.alignment import ALIGNED_SIDE

_CELL_SIDE = 14
_FACE_REGION = slice(36, 106), slice(28, 84)  # 5 x 4 cells, from the brows to the chin
_MIN_COARSE_CORRELATION = 0.8  # Separate shots rarely register that well.
_BLUR_PAIRS = ((0, 0), (0, 1.2), (0, 2.2), (1.2, 0), (2.2, 0))  # Either crop may have lost detail.
_FINE_BAND = 1, 2.5  # The sigmas of a difference of Gaussians
_MEDIUM_BAND = 1.6, 4  # Heavy JPEG compression leaves it nearly intact.
_MIN_REDUCTION = 1.5  # The ratio of face sizes at which one counts as reduced
# A reduced copy with under 20 pixels between the eyes has lost much of the fine band.
_REDUCED_EYE_DISTANCES = 12, 20
_MIN_REDUCED_CORRELATION = 0.9


@dataclass(frozen=True)
class CopyThresholds:
    """The correlations above which two crops are one photo. Either suffices."""

    fine: float = 0.98  # Separate shots of one studio sitting reach 0.975.
    medium: float = 0.985  # They reach 0.984.


def select_thresholds(eye_distances: np.ndarray, is_profile: bool) -> CopyThresholds:
    """Return the thresholds for two faces with these `eye_distances`."""
    if is_profile:  # The outline dominates, so separate shots reach 0.985 and 0.996.
        return CopyThresholds(fine=0.99, medium=0.997)
    if eye_distances.max() < _MIN_REDUCTION * eye_distances.min():
        return CopyThresholds()
    correlations = _MIN_REDUCED_CORRELATION, CopyThresholds.fine
    return CopyThresholds(fine=float(np.interp(eye_distances.min(), _REDUCED_EYE_DISTANCES, correlations)))


def is_near_copy(first_crop: np.ndarray, second_crop: np.ndarray, thresholds: CopyThresholds) -> bool:
    """Compare the detail of most of the face, after registering the crops and matching their blur."""
    first, second = (cv2.cvtColor(crop, cv2.COLOR_RGB2GRAY).astype(np.float32) for crop in (first_crop, second_crop))
    for image in (first, np.ascontiguousarray(first[:, ::-1])):
        registered = _register_image(image, second)
        if registered is not None and any(
            _has_same_detail(registered, second, blurs, thresholds) for blurs in _BLUR_PAIRS
        ):
            return True
    return False


def _has_same_detail(
    first: np.ndarray, second: np.ndarray, blurs: tuple[float, float], thresholds: CopyThresholds
) -> bool:
    """The fine band takes the median cell, so that a watermark does not decide. The medium one takes the whole face."""
    products, first_squares, second_squares = _sum_cell_products(first, second, blurs, _FINE_BAND)
    if np.median(products / np.sqrt(first_squares * second_squares + 1e-9)) > thresholds.fine:
        return True
    products, first_squares, second_squares = _sum_cell_products(first, second, blurs, _MEDIUM_BAND).sum(axis=(1, 2))
    return bool(products / np.sqrt(first_squares * second_squares + 1e-9) > thresholds.medium)


def _register_image(image: np.ndarray, target: np.ndarray) -> np.ndarray | None:
    """Return `image` under the affine transform that best maps it to `target`, or None if none does so closely."""
    halves = (cv2.resize(grey, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA) for grey in (image, target))
    small_image, small_target = (_filter_band(half, 1, 3) for half in halves)
    margin = 10
    start = np.array([[1, 0, margin], [0, 1, margin]], np.float32)
    criteria = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 20, 1e-4
    try:
        correlation, transform = cv2.findTransformECC(
            small_target[margin:-4, margin:-margin], small_image, start, cv2.MOTION_AFFINE, criteria, None, 1
        )
    except cv2.error:  # It does not converge.
        return None
    if correlation <= _MIN_COARSE_CORRELATION:
        return None
    transform[:, 2] = 2 * transform[:, 2] + 0.5 - transform[:, :2].sum(axis=1) * (2 * margin + 0.5)
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image, transform, (ALIGNED_SIDE, ALIGNED_SIDE), flags=flags, borderMode=cv2.BORDER_REPLICATE)


def _sum_cell_products(
    first: np.ndarray, second: np.ndarray, blurs: tuple[float, float], band: tuple[float, float]
) -> np.ndarray:
    """Return each cell's sum of the filtered images' product, and of each one's square."""
    left, right = (
        _filter_band(image, math.hypot(band[0], blur), math.hypot(band[1], blur))[_FACE_REGION]
        for image, blur in zip((first, second), blurs, strict=True)
    )
    products = np.stack([left * right, left**2, right**2])
    return products.reshape(3, 5, _CELL_SIDE, 4, _CELL_SIDE).sum(axis=(2, 4))


def _filter_band(image: np.ndarray, fine_sigma: float, coarse_sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(image, (0, 0), fine_sigma) - cv2.GaussianBlur(image, (0, 0), coarse_sigma)
