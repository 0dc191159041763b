"""faceworth demo"""

from typing import Any

import numpy as np

from faceworth import filesystem
from faceworth.commands.demo_data import MANIFEST_FILE, write_demo_data
from faceworth.commands.label import label
from faceworth.imaging.degradations import DEGRADATIONS, SEVERITIES
from faceworth.schemas.errors import FaceworthError, WeightsDownloadError
from faceworth.schemas.options import PathLike
from faceworth.schemas.run import Run
from faceworth.storage.labels import has_value, read_labels, read_run
from faceworth.storage.ownership import lock_output_directory

_DEMO_OPTIONS: dict[str, Any] = {
    "allow_copies": True,  # The probes are degraded copies of the references.
    "slices": ["degradation", "severity"],
    "thumbnails": True,
}
_OFFLINE_MODELS: dict[str, Any] = {"detector": "mtcnn", "comparators": ["lbp", "hog"]}


def run_demo(output_directory: PathLike, *, offline: bool = False, **model_options: Any) -> Run:
    """Label degraded copies of packaged portraits. Without the default weights, say so and use weight-free models."""
    directory = filesystem.normalize_path(output_directory)
    photo_directory = f"{directory}/photos"
    has_run = filesystem.is_file(f"{directory}/run.json")
    if has_run and read_run(directory).inputs[0]["path"] != f"{photo_directory}/{MANIFEST_FILE}":
        raise FaceworthError(f"--out {directory} contains a run that is not a demo; choose another directory")
    with lock_output_directory(directory, "demo"):
        manifest_path = write_demo_data(photo_directory)
    options = model_options | _DEMO_OPTIONS
    if not offline:
        try:
            return label(manifest_path, directory, **options)
        except WeightsDownloadError as error:
            print(f"The default weights are not available: {error}.")
    if "comparators" not in model_options:
        print("Using MTCNN and the weight-free comparators lbp and hog, which are far weaker than ArcFace and FaceNet.")
    offline_options = _OFFLINE_MODELS | options
    return label(manifest_path, directory, **offline_options)


def compute_mean_labels(output_directory: PathLike) -> dict[str, list[float]]:
    """Return each degradation's mean label by severity. An image without a detected face counts as 0."""
    table = read_labels(output_directory)
    labels = table["label"].fill_null(0).to_numpy()
    mean_labels: dict[str, list[float]] = {}
    for degradation in DEGRADATIONS:
        has_degradation = has_value(table, "degradation", degradation)
        mean_labels[degradation] = []
        for severity in SEVERITIES:
            is_selected = has_degradation & has_value(table, "severity", str(severity))
            mean_labels[degradation].append(np.mean(labels[is_selected]))
    return mean_labels
