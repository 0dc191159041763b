"""How far an image is from a passport (ICAO) portrait."""

import numpy as np
import pyarrow as pa

from faceworth.schemas.columns import MEASURES

PORTRAIT_COLUMNS = (*MEASURES, "face_count")
_MIN_PROFILE_YAW = 45  # Degrees. Beyond it, one eye is hidden and every comparator's scores fall.
_PITCH_UNCERTAINTY = 10  # Degrees. Five landmarks confound pitch with the length of the nose.


def find_portrait_violations(faces: pa.Table) -> dict[str, np.ndarray]:
    """Return a mask of the rows that exceed each portrait limit that the measures can check."""
    measures = _get_measures(faces)
    return {
        "yaw": np.abs(measures["yaw"]) > 5,
        "pitch": np.abs(measures["pitch"]) > 5 + _PITCH_UNCERTAINTY,
        "roll": np.abs(measures["roll"]) > 8,
        "eye_distance": measures["eye_distance"] < 90,
        "single_face": measures["face_count"] > 1,
        "occlusion": measures["occlusion"] > 1,
        "expression": measures["expression"] > 1,
    }


def find_portraits(faces: pa.Table) -> np.ndarray:
    """Return a mask of the rows that are roughly frontal, and show no clear occlusion or expression."""
    measures = _get_measures(faces)
    return ~((np.abs(measures["yaw"]) > 25) | (measures["occlusion"] > 1.2) | (measures["expression"] > 1.3))


def find_profiles(faces: pa.Table) -> np.ndarray:
    """Return a mask of the rows that are known to show a profile."""
    return np.abs(faces["yaw"].to_numpy()) >= _MIN_PROFILE_YAW


def compute_portrait_penalty(faces: pa.Table) -> np.ndarray:
    """Return 0 for an ideal portrait. One unit equals 5 degrees of yaw, and a null measure adds nothing."""
    measures = _get_measures(faces)
    terms = [
        np.abs(measures["yaw"]) / 5,
        np.abs(measures["pitch"]) / 10,
        np.abs(measures["roll"]) / 16,  # Alignment removes roll.
        2 * np.maximum(np.log2(90 / np.maximum(measures["eye_distance"], 1)), 0),
        2 * np.maximum(np.log2(0.25 / np.maximum(measures["sharpness"], 1e-3)), 0),
        np.maximum(np.abs(measures["exposure"] - 0.5) - 0.2, 0) * 20,
        measures["asymmetry"] * 5,  # The only indicator of pose in aligned crops
        measures["face_count"] > 1,
        20 * np.clip((measures["occlusion"] - 0.8) / 0.6, 0, 1),
        10 * np.clip((measures["expression"] - 0.8) / 0.6, 0, 1) + 2 * measures["expression"],
    ]
    return np.nansum(terms, axis=0)


def _get_measures(faces: pa.Table) -> dict[str, np.ndarray]:
    return {name: faces[name].cast(pa.float64()).to_numpy() for name in PORTRAIT_COLUMNS}
