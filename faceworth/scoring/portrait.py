"""How far an image is from a passport (ICAO) portrait."""

import numpy as np
import pyarrow as pa

from faceworth.schemas.columns import MEASURES

PORTRAIT_COLUMNS = (*MEASURES, "face_count")
_MIN_PROFILE_YAW = 45  # Degrees. Beyond it, one eye is hidden and every comparator's scores fall.

# The limits of a portrait, after ICAO's. Angles are in degrees.
_MAX_YAW = 5
_MAX_PITCH = 15  # 5, and 10 for the estimate's error: five landmarks confound pitch with the length of the nose.
_MAX_ROLL = 8
_MIN_EYE_DISTANCE = 90  # Pixels
_MAX_OCCLUSION = 1  # Few unoccluded faces exceed it.
_MAX_EXPRESSION = 1  # Few neutral faces exceed it.

# Looser limits, which enough photos in the wild meet to give a subject several references
_MAX_ROUGH_YAW = 25
_MAX_ROUGH_OCCLUSION = 1.2
_MAX_ROUGH_EXPRESSION = 1.3

# The terms of the penalty, whose unit is 5 degrees of yaw. Only their proportions matter.
_DEGREES_PER_UNIT = {"yaw": 5, "pitch": 10, "roll": 16}  # The pitch is uncertain, and alignment removes the roll.
_PENALTY_PER_HALVING = 2  # Of the eye distance or the sharpness, below its sufficient value
_SUFFICIENT_SHARPNESS = 0.25
_MIN_SHARPNESS = 1e-3  # Keeps the logarithm finite
_IDEAL_EXPOSURE = 0.5
_EXPOSURE_TOLERANCE = 0.2  # Leaves the range of skin tones without a penalty
_EXPOSURE_WEIGHT = 20
_ASYMMETRY_WEIGHT = 5  # Asymmetry is the only indicator of pose in aligned crops.
_RAMP_START = 0.8  # From here, an occlusion or an expression becomes likely.
_RAMP_WIDTH = 0.6  # This much further, it is certain.
_OCCLUSION_PENALTY = 20  # An occluded face is worse than any pose but a profile.
_EXPRESSION_PENALTY = 10
_EXPRESSION_WEIGHT = 2  # Prefers the more neutral of two faces below the ramp


def find_portrait_violations(faces: pa.Table) -> dict[str, np.ndarray]:
    """Return a mask of the rows that exceed each portrait limit that the measures can check."""
    measures = _get_measures(faces)
    return {
        "yaw": np.abs(measures["yaw"]) > _MAX_YAW,
        "pitch": np.abs(measures["pitch"]) > _MAX_PITCH,
        "roll": np.abs(measures["roll"]) > _MAX_ROLL,
        "eye_distance": measures["eye_distance"] < _MIN_EYE_DISTANCE,
        "single_face": measures["face_count"] > 1,
        "occlusion": measures["occlusion"] > _MAX_OCCLUSION,
        "expression": measures["expression"] > _MAX_EXPRESSION,
    }


def find_portraits(faces: pa.Table) -> np.ndarray:
    """Return a mask of the rows that are roughly frontal, and show no clear occlusion or expression."""
    measures = _get_measures(faces)
    is_turned = np.abs(measures["yaw"]) > _MAX_ROUGH_YAW
    is_occluded = measures["occlusion"] > _MAX_ROUGH_OCCLUSION
    has_expression = measures["expression"] > _MAX_ROUGH_EXPRESSION
    return ~(is_turned | is_occluded | has_expression)


def find_profiles(faces: pa.Table) -> np.ndarray:
    """Return a mask of the rows that are known to show a profile."""
    return np.abs(faces["yaw"].to_numpy()) >= _MIN_PROFILE_YAW


def compute_portrait_penalty(faces: pa.Table) -> np.ndarray:
    """Return 0 for an ideal portrait. One unit equals 5 degrees of yaw, and a null measure adds nothing."""
    measures = _get_measures(faces)
    terms = [np.abs(measures[angle_name]) / degrees for angle_name, degrees in _DEGREES_PER_UNIT.items()]
    eye_distances = np.maximum(measures["eye_distance"], 1)
    sharpnesses = np.maximum(measures["sharpness"], _MIN_SHARPNESS)
    exposure_errors = np.abs(measures["exposure"] - _IDEAL_EXPOSURE)
    expressions = measures["expression"]
    terms += [
        _PENALTY_PER_HALVING * _count_halvings(_MIN_EYE_DISTANCE, eye_distances),
        _PENALTY_PER_HALVING * _count_halvings(_SUFFICIENT_SHARPNESS, sharpnesses),
        _EXPOSURE_WEIGHT * np.maximum(exposure_errors - _EXPOSURE_TOLERANCE, 0),
        _ASYMMETRY_WEIGHT * measures["asymmetry"],
        np.where(measures["face_count"] > 1, 1.0, 0.0),
        _OCCLUSION_PENALTY * _apply_ramp(measures["occlusion"]),
        _EXPRESSION_PENALTY * _apply_ramp(expressions) + _EXPRESSION_WEIGHT * expressions,
    ]
    return np.nansum(terms, axis=0)


def _count_halvings(sufficient_value: float, values: np.ndarray) -> np.ndarray:
    """Return how often `sufficient_value` must be halved to reach each of `values`, or 0 for a larger one."""
    return np.maximum(np.log2(sufficient_value / values), 0)


def _apply_ramp(values: np.ndarray) -> np.ndarray:
    return np.clip((values - _RAMP_START) / _RAMP_WIDTH, 0, 1)


def _get_measures(faces: pa.Table) -> dict[str, np.ndarray]:
    return {name: faces[name].cast(pa.float64()).to_numpy() for name in PORTRAIT_COLUMNS}
