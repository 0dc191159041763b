"""Deciding whether two aligned crops come from one photo, which may have been resized, re-encoded or edited."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from faceworth.imaging.alignment import ALIGNED_SIDE

_FACE_REGION = (slice(36, 106), slice(28, 84))  # From the brows to the chin
_CELL_SIDE = 14
_CELL_ROW_COUNT = 5
_CELL_COLUMN_COUNT = 4
_BLUR_PAIRS = ((0, 0), (0, 1.2), (0, 2.2), (1.2, 0), (2.2, 0))  # Either crop may have lost detail.
# Each band is the two sigmas of a difference of Gaussians.
_FINE_BAND = (1, 2.5)
_MEDIUM_BAND = (1.6, 4)  # Heavy JPEG compression leaves it nearly intact.
_MIN_VARIANCE_PRODUCT = 1e-9  # Gives a flat cell the correlation 0

_MIN_REDUCTION = 1.5  # The ratio of face sizes at which one counts as reduced
# A reduced copy with under 20 pixels between the eyes has lost much of the fine band.
_REDUCED_EYE_DISTANCES = (12, 20)
_MIN_REDUCED_CORRELATION = 0.9

# The registration runs on crops of half the size.
_REGISTRATION_BAND = (1, 3)
_REGISTRATION_MARGIN = 10  # Above and beside the face, where the two crops may show different backgrounds
_REGISTRATION_BOTTOM_MARGIN = 4  # The chin is near the crop's edge.
_REGISTRATION_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 20, 1e-4)  # Iterations, least improvement
_MIN_COARSE_CORRELATION = 0.8  # Separate shots rarely register that well.


@dataclass(frozen=True)
class CopyThresholds:
    """The correlations above which two crops are one photo. Either suffices."""

    fine: float = 0.98  # Separate shots of one studio sitting reach 0.975.
    medium: float = 0.985  # They reach 0.984.


_PROFILE_THRESHOLDS = CopyThresholds(fine=0.99, medium=0.997)  # The outline dominates: shots reach 0.985 and 0.996.


def select_thresholds(eye_distances: np.ndarray, is_profile: bool) -> CopyThresholds:
    """Return the thresholds for two faces with these `eye_distances`."""
    if is_profile:
        return _PROFILE_THRESHOLDS
    if eye_distances.max() < _MIN_REDUCTION * eye_distances.min():
        return CopyThresholds()
    correlations = (_MIN_REDUCED_CORRELATION, CopyThresholds.fine)
    return CopyThresholds(fine=float(np.interp(eye_distances.min(), _REDUCED_EYE_DISTANCES, correlations)))


def is_near_copy(first_crop: np.ndarray, second_crop: np.ndarray, thresholds: CopyThresholds) -> bool:
    """Return whether the crops have the same detail, after registering them, also mirrored, and matching their blur."""
    first = _convert_to_grey(first_crop)
    second = _convert_to_grey(second_crop)
    mirrored_first = np.ascontiguousarray(first[:, ::-1])
    for image in (first, mirrored_first):
        registered = _register_image(image, second)
        if registered is None:
            continue
        if any(_has_same_detail(registered, second, blurs, thresholds) for blurs in _BLUR_PAIRS):
            return True
    return False


def _convert_to_grey(crop: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(crop, cv2.COLOR_RGB2GRAY).astype(np.float32)


def _has_same_detail(
    first: np.ndarray, second: np.ndarray, blurs: tuple[float, float], thresholds: CopyThresholds
) -> bool:
    """Return whether the images correlate in either band.

    The fine band takes the median cell, so that a watermark does not decide. The medium one takes the whole face.
    """
    fine_sums = _sum_cell_products(first, second, blurs, _FINE_BAND)
    if np.median(_compute_correlations(fine_sums)) > thresholds.fine:
        return True
    medium_sums = _sum_cell_products(first, second, blurs, _MEDIUM_BAND).sum(axis=(1, 2))
    return bool(_compute_correlations(medium_sums) > thresholds.medium)


def _compute_correlations(sums: np.ndarray) -> np.ndarray:
    products, first_squares, second_squares = sums
    return products / np.sqrt(first_squares * second_squares + _MIN_VARIANCE_PRODUCT)


def _register_image(image: np.ndarray, target: np.ndarray) -> np.ndarray | None:
    """Return `image` under the affine transform that best maps it to `target`, or None if none does so closely."""
    margin = _REGISTRATION_MARGIN
    small_image = _reduce_for_registration(image)
    small_face = _reduce_for_registration(target)[margin:-_REGISTRATION_BOTTOM_MARGIN, margin:-margin]
    initial_transform = np.array([[1, 0, margin], [0, 1, margin]], np.float32)
    try:
        correlation, transform = cv2.findTransformECC(
            small_face, small_image, initial_transform, cv2.MOTION_AFFINE, _REGISTRATION_CRITERIA, None, 1
        )
    except cv2.error:  # It does not converge.
        return None
    if correlation <= _MIN_COARSE_CORRELATION:
        return None
    # Convert the translation to pixels of the full crops, without the margin.
    transform[:, 2] = 2 * transform[:, 2] + 0.5 - transform[:, :2].sum(axis=1) * (2 * margin + 0.5)
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image, transform, (ALIGNED_SIDE, ALIGNED_SIDE), flags=flags, borderMode=cv2.BORDER_REPLICATE)


def _reduce_for_registration(image: np.ndarray) -> np.ndarray:
    halved = cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return _filter_band(halved, _REGISTRATION_BAND)


def _sum_cell_products(
    first: np.ndarray, second: np.ndarray, blurs: tuple[float, float], band: tuple[float, float]
) -> np.ndarray:
    """Return each cell's sum of the filtered images' product, and of each one's square."""
    first_blur, second_blur = blurs
    first_detail = _filter_band(first, band, first_blur)[_FACE_REGION]
    second_detail = _filter_band(second, band, second_blur)[_FACE_REGION]
    products = np.stack([first_detail * second_detail, first_detail**2, second_detail**2])
    cells = products.reshape(3, _CELL_ROW_COUNT, _CELL_SIDE, _CELL_COLUMN_COUNT, _CELL_SIDE)
    return cells.sum(axis=(2, 4))


def _filter_band(image: np.ndarray, band: tuple[float, float], blur: float = 0) -> np.ndarray:
    """Return the difference of Gaussians `band` of `image` after a Gaussian blur with the sigma `blur`."""
    fine_sigma, coarse_sigma = band
    fine = cv2.GaussianBlur(image, (0, 0), math.hypot(fine_sigma, blur))
    coarse = cv2.GaussianBlur(image, (0, 0), math.hypot(coarse_sigma, blur))
    return fine - coarse
