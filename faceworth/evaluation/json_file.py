"""The file that `evaluate --json` writes."""

import json
from collections.abc import Mapping
from dataclasses import asdict

import pyarrow as pa

from faceworth import filesystem
from faceworth.evaluation.edc import Curve
from faceworth.evaluation.results import CurveKey, Evaluation
from faceworth.storage.write_guard import OutputKind, validate_output_file


def validate_json_path(path: str) -> None:
    """Raise FaceworthError unless `write_evaluation_json` may write to `path`."""
    validate_output_file(path, "--json", OutputKind.EVALUATION)


def write_evaluation_json(evaluation: Evaluation, path: str) -> None:
    """Write every area, threshold and curve, and what was left out. Raises FaceworthError if `path` is another file."""
    exclusions = []
    for (unit, reason), count in sorted(evaluation.exclusions.items()):
        exclusions.append({"unit": unit, "reason": reason, "count": count})
    document = {
        "edc": [asdict(entry) for entry in evaluation.edc],  # The write guard recognises the file by this first key.
        "thresholds": [asdict(entry) for entry in evaluation.thresholds],
        "notes": evaluation.notes,
        "exclusions": exclusions,
        "curves": _list_curves(evaluation.curves),
        "image_curves": _list_curves(evaluation.image_curves),
    }
    validate_json_path(path)
    filesystem.write_bytes(path, json.dumps(document, indent=1).encode())


def _list_curves(curves: Mapping[CurveKey, Mapping[str, Curve]]) -> list[dict[str, object]]:
    """Return a JSON object for each curve."""
    entries = []
    for (pair_kind, comparator, metric), curves_by_quality in curves.items():
        for quality, curve in curves_by_quality.items():
            entry = {
                "quality": quality,
                "comparator": comparator,
                "pairs": pair_kind,
                "metric": metric,
                "discard": curve.discard_fractions.tolist(),
                "values": pa.array(curve.values, from_pandas=True).to_pylist(),  # JSON has null, but no NaN.
            }
            entries.append(entry)
    return entries
