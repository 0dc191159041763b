"""Recognising given landmarks that are in another order than the required one, or are not those of a face."""

import numpy as np

from faceworth.imaging.alignment import TEMPLATE

_MIN_TEMPLATE_FIT = 0.7  # A frontal face fits the template with 0.99, and a profile with 0.8.
_MIN_FIT_GAIN = 0.1  # Another order must fit clearly better to be named.
_MIN_REORDERED_FIT = 0.9  # It must also fit better than a profile does.
_NORM_EPSILON = 1e-9  # Prevents a division by zero if all points coincide
# A description of each common mistake, and the indices that would restore the required order
_OTHER_ORDERS = {
    "x1 to x5 and then y1 to y5": [0, 5, 1, 6, 2, 7, 3, 8, 4, 9],
    "y before x, or right before left": [2, 3, 0, 1, 4, 5, 8, 9, 6, 7],
    "with the corners of the mouth exchanged": [0, 1, 2, 3, 4, 5, 8, 9, 6, 7],
    "with the nose first": [2, 3, 4, 5, 0, 1, 6, 7, 8, 9],
    "with the nose last": [0, 1, 2, 3, 8, 9, 4, 5, 6, 7],
}
_REQUIRED_ORDER = "the order must be x, y of the left eye, right eye, nose, and left and right corner of the mouth"


def find_order_errors(landmarks: np.ndarray, row_indices: np.ndarray) -> dict[int, str]:
    """Return a message for each row that does not have the shape of a face, or has it clearly more in another order.

    Args:
        landmarks: Ten coordinates in each row.
        row_indices: The key of each row in the result.
    """
    fits = _compute_template_fit(landmarks)
    other_fits = np.array([_compute_template_fit(landmarks[:, order]) for order in _OTHER_ORDERS.values()])
    min_other_fits = np.maximum(fits + _MIN_FIT_GAIN, _MIN_REORDERED_FIT)
    is_reordered = other_fits.max(axis=0) > min_other_fits
    is_invalid = is_reordered | (fits < _MIN_TEMPLATE_FIT)
    order_descriptions = list(_OTHER_ORDERS)
    errors = {}
    for index in np.flatnonzero(is_invalid):
        if is_reordered[index]:
            best_order_index = other_fits[:, index].argmax()
            cause = f"seem to be {order_descriptions[best_order_index]}"
        else:
            cause = "do not have the shape of a face"
        errors[int(row_indices[index])] = f"the landmarks {cause}; {_REQUIRED_ORDER}"
    return errors


def _compute_template_fit(landmarks: np.ndarray) -> np.ndarray:
    """Return the Procrustes correlation with the alignment template, which ignores position, scale and rotation."""
    points = _convert_to_centred_complex(landmarks.reshape(-1, 5, 2))
    template = _convert_to_centred_complex(TEMPLATE)
    inner_products = np.abs(points @ template.conj())
    norm_products = np.linalg.norm(points, axis=1) * np.linalg.norm(template)
    return inner_products / (norm_products + _NORM_EPSILON)


def _convert_to_centred_complex(points: np.ndarray) -> np.ndarray:
    """Return each point (x, y) as x + iy, relative to the mean of its face's points."""
    complex_points = points @ [1, 1j]
    return complex_points - complex_points.mean(axis=-1, keepdims=True)
