"""Selecting each image's primary face among a detector's candidates, on batches."""

import math

from array_api_compat import array_namespace

from faceworth.imaging.arrays import Array
from faceworth.models.detectors import MIN_CONFIDENCE

_MAX_IOU = 0.4  # InsightFace's threshold for the intersection over union of two separate faces
_SUPPRESSION_ROUNDS = 6  # Equals greedy suppression for chains of up to this many overlapping boxes
_CENTRE_WEIGHT = 2  # InsightFace's penalty for each squared pixel between a face and the image's centre
_MIN_HINT_OVERLAP = 0.5  # As a fraction of the smaller box, because detectors draw boxes of different sizes
_MIN_UNION_AREA = 1e-9  # Avoids a division by zero


def suppress_overlaps(confidences: Array, faces: Array) -> Array:
    """Return a mask of the candidates that survive non-maximum suppression. `confidences` must be descending."""
    xp = array_namespace(faces)
    areas = _compute_areas(faces)
    intersections = _compute_intersections(faces[:, :, None], faces[:, None])
    unions = areas[:, :, None] + areas[:, None] - intersections
    suppresses = xp.triu(intersections > _MAX_IOU * unions, k=1)  # (images, better candidate, worse candidate)
    is_confident = confidences > MIN_CONFIDENCE
    is_kept = is_confident
    for _ in range(_SUPPRESSION_ROUNDS):
        is_suppressed = xp.any(suppresses & is_kept[:, :, None], axis=1)
        is_kept = is_confident & ~is_suppressed
    return is_kept


def select_primary_faces(
    faces: Array, is_kept: Array, image_sizes: Array, hints: Array, ranks: Array
) -> tuple[Array, Array]:
    """Return each image's largest, most central face, and whether it has one.

    Args:
        faces: The candidates of each image.
        is_kept: Whether each candidate survived the suppression.
        image_sizes: Each image's width and height.
        hints: A box for each image, or NaN. With a box, the face is the one that overlaps that box best.
        ranks: The number of better faces to skip in each image.
    """
    xp = array_namespace(faces)
    areas = _compute_areas(faces)
    centre_offsets = (faces[..., :2] + faces[..., 2:4] - image_sizes[:, None]) / 2
    prominences = areas - _CENTRE_WEIGHT * xp.sum(centre_offsets**2, axis=2)

    hint_areas = _compute_areas(hints[:, None])
    intersections = _compute_intersections(faces, hints[:, None])
    hint_ious = intersections / xp.clip(areas + hint_areas - intersections, min=_MIN_UNION_AREA)
    matches_hint = intersections > _MIN_HINT_OVERLAP * xp.minimum(areas, hint_areas)
    has_no_hint = xp.isnan(hint_areas)

    is_eligible = is_kept & (has_no_hint | matches_hint)
    scores = xp.where(has_no_hint, prominences, hint_ious)
    order = xp.argsort(xp.where(is_eligible, -scores, math.inf), axis=1)
    valid_ranks = xp.clip(ranks, max=order.shape[1] - 1)
    indices = xp.take_along_axis(order, valid_ranks[:, None], axis=1)
    selected_faces = xp.take_along_axis(faces, indices[:, :, None], axis=1)[:, 0]
    is_found = xp.sum(is_eligible, axis=1) > ranks
    return selected_faces, is_found


def _compute_areas(boxes: Array) -> Array:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def _compute_intersections(first: Array, second: Array) -> Array:
    xp = array_namespace(first)
    starts = xp.maximum(first[..., :2], second[..., :2])
    stops = xp.minimum(first[..., 2:4], second[..., 2:4])
    sides = xp.clip(stops - starts, min=0)
    return sides[..., 0] * sides[..., 1]
