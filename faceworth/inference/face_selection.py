"""Choosing each image's primary face among a detector's candidates, on batches."""

import math

from array_api_compat import array_namespace

from faceworth.imaging.arrays import Array
from faceworth.models.detectors import MIN_CONFIDENCE

_MAX_IOU = 0.4
_SUPPRESSION_ROUNDS = 6  # Equals greedy suppression for chains of up to this many overlapping boxes


def suppress_overlaps(confidences: Array, faces: Array) -> Array:
    """Return a mask of the candidates that survive non-maximum suppression. `confidences` must be descending."""
    xp, areas = array_namespace(faces), _compute_areas(faces)
    intersections = _compute_intersections(faces[:, :, None], faces[:, None])
    suppresses = xp.triu(intersections > _MAX_IOU * (areas[:, :, None] + areas[:, None] - intersections), k=1)
    is_kept = is_confident = confidences > MIN_CONFIDENCE
    for _ in range(_SUPPRESSION_ROUNDS):
        is_kept = is_confident & ~xp.any(suppresses & is_kept[:, :, None], axis=1)
    return is_kept


def select_primary_faces(
    faces: Array, is_kept: Array, image_sizes: Array, hints: Array, ranks: Array
) -> tuple[Array, Array]:
    """Return each image's largest, most central face, and whether it has one.

    Where an image's row of `hints` is a box instead of NaN, its face is the one that overlaps that box best. A rank
    above 0 skips that many better faces.
    """
    xp, areas, hints = array_namespace(faces), _compute_areas(faces), hints[:, None]
    centre_offsets = (faces[..., :2] + faces[..., 2:4] - image_sizes[:, None]) / 2
    intersections, hint_areas = _compute_intersections(faces, hints), _compute_areas(hints)
    has_no_hint = xp.isnan(hint_areas)
    is_eligible = is_kept & (has_no_hint | (intersections > 0.5 * xp.minimum(areas, hint_areas)))
    scores = xp.where(
        has_no_hint,
        areas - 2 * xp.sum(centre_offsets**2, axis=2),
        intersections / xp.clip(areas + hint_areas - intersections, min=1e-9),
    )
    order = xp.argsort(xp.where(is_eligible, -scores, math.inf), axis=1)
    indices = xp.take_along_axis(order, xp.clip(ranks, max=order.shape[1] - 1)[:, None], axis=1)
    return xp.take_along_axis(faces, indices[:, :, None], axis=1)[:, 0], xp.sum(is_eligible, axis=1) > ranks


def _compute_areas(boxes: Array) -> Array:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def _compute_intersections(first: Array, second: Array) -> Array:
    xp = array_namespace(first)
    sides = xp.clip(xp.minimum(first[..., 2:4], second[..., 2:4]) - xp.maximum(first[..., :2], second[..., :2]), min=0)
    return sides[..., 0] * sides[..., 1]
