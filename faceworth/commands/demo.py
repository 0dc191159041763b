"""faceworth demo"""

from typing import Any

import numpy as np

from faceworth import filesystem
from faceworth.commands.demo_data import write_demo_data
from faceworth.commands.label import label
from faceworth.imaging.degradations import DEGRADATIONS, SEVERITIES
from faceworth.schemas.errors import FaceworthError, WeightsDownloadError
from faceworth.schemas.options import PathLike
from faceworth.schemas.run import Run
from faceworth.storage.labels import has_value, read_labels, read_run
from faceworth.storage.ownership import lock_output_directory


def run_demo(output_directory: PathLike, *, offline: bool = False, **model_options: Any) -> Run:
    """Label degraded copies of packaged portraits. Without the default weights, say so and use weight-free models."""
    directory = filesystem.normalize_path(output_directory)
    has_run = filesystem.is_file(f"{directory}/run.json")
    if has_run and read_run(directory).inputs[0]["path"] != f"{directory}/photos/demo.csv":
        raise FaceworthError(f"--out {directory} contains a run that is not a demo; choose another directory")
    with lock_output_directory(directory, "demo"):
        manifest_path = write_demo_data(f"{directory}/photos")
    # The probes are degraded copies of the references on purpose.
    model_options |= {"allow_copies": True, "slices": ["degradation", "severity"]}
    if not offline:
        try:
            return label(manifest_path, directory, thumbnails=True, **model_options)
        except WeightsDownloadError as error:
            print(f"The default weights are not available: {error}.")
    if "comparators" not in model_options:
        print("Using MTCNN and the weight-free comparators lbp and hog, which are far weaker than ArcFace and FaceNet.")
    model_options = {"detector": "mtcnn", "comparators": ["lbp", "hog"], **model_options}
    return label(manifest_path, directory, thumbnails=True, **model_options)


def compute_mean_labels(output_directory: PathLike) -> dict[str, list[float]]:
    """Return each degradation's mean label by severity. An image without a detected face counts as 0."""
    table = read_labels(output_directory)
    labels = table["label"].fill_null(0).to_numpy()
    return {
        name: [
            np.mean(labels[has_value(table, "degradation", name) & has_value(table, "severity", str(severity))])
            for severity in SEVERITIES
        ]
        for name in DEGRADATIONS
    }
