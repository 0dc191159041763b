"""The work of `train` on the images, as functions of independent tasks. A loop or a Beam graph calls them."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx
import pyarrow as pa

from faceworth import filesystem
from faceworth.models.files import hash_file
from faceworth.models.quality_models import QUALITY_KIND
from faceworth.schemas.columns import VARIANT_COLUMNS
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import ModelSpec
from faceworth.schemas.options import Device
from faceworth.schemas.preprocessing import UNIT_RANGE
from faceworth.storage.label_parts import LabelPart
from faceworth.storage.labels import find_variants
from faceworth.training.prediction import CropFunction, ProgressCallback, map_crops, predict_qualities
from faceworth.training.quality_graph import append_head
from faceworth.training.ridge import RidgeSums, fit_ridge
from faceworth.training.splits import RowSelector

# docs/training.md compares other values of these two.
_PENALTY = 10_000  # A weaker one fits the training data sets better, and predicts errors on others worse.
_VARIANT_WEIGHT = 0.1  # Relative to a photo. Variants have extreme targets, which would dominate the squared error.

_ROWS_PER_UPDATE = 1024  # Each update passes over all sums, which take up to 67 MB.
_CROP_COLUMNS = ("sample_id", "uri", "box", "landmarks", "image_digest", *VARIANT_COLUMNS)


@dataclass(frozen=True, eq=False)
class TrainingTask:
    """One file of labels.

    Attributes:
        run_index: The position of its run among the arguments of `train`.
        part: The file.
        selector: Selects its training and test rows.
        first_row: The `_row` of its first row, which is that row's index in the run.
        evaluated_rows: The `_row` of those of its rows whose scores the evaluation needs.
    """

    run_index: int
    part: LabelPart
    selector: RowSelector
    first_row: int
    evaluated_rows: np.ndarray

    def read_labels(self) -> pa.Table:
        """Return all rows, with the columns of `selector` and of `read_crops`."""
        columns = dict.fromkeys([*self.selector.columns, *_CROP_COLUMNS])
        return self.part.read_rows(list(columns))

    def find_scored_rows(self, labels: pa.Table) -> np.ndarray:
        """Return a mask of the rows of the file's `labels` that the model's test error or its evaluation needs."""
        mask = self.selector.find_test_rows(labels)
        mask[self.evaluated_rows - self.first_row] = True
        return mask


@dataclass(frozen=True, eq=False)
class TrainingJob:
    """All that the workers need.

    Attributes:
        tasks: One for each file of labels of each run.
        mean_target: That of the training photos. The model's test error is compared with this constant's.
        feature_model: The stored result of `build_feature_model`.
        work_directory: A temporary directory that the launcher and every worker can write to.
        device: The device that runs the networks.
    """

    tasks: list[TrainingTask]
    mean_target: float
    feature_model: ModelSpec
    work_directory: str
    device: Device

    @property
    def fitted_model_path(self) -> str:
        """Where `fit_model` writes the model."""
        return f"{self.work_directory}/fitted-model.onnx"

    @property
    def result_path(self) -> str:
        """Where a Beam graph writes the merged HeldOutResult."""
        return f"{self.work_directory}/held-out-result.json"


@dataclass(frozen=True, eq=False)
class HeldOutResult:
    """A model's results on the test split. `+` merges them, and `HeldOutResult()` has no rows.

    Attributes:
        model_error_sum: The sum of the absolute differences between the scores and the targets.
        constant_error_sum: The same for the job's `mean_target`.
        scores: The run's index, the `_row` and the score of each evaluated row.
    """

    model_error_sum: float = 0.0
    constant_error_sum: float = 0.0
    scores: list[tuple[int, int, float]] = field(default_factory=list)

    def __add__(self, other: "HeldOutResult") -> "HeldOutResult":
        return HeldOutResult(
            self.model_error_sum + other.model_error_sum,
            self.constant_error_sum + other.constant_error_sum,
            self.scores + other.scores,
        )

    @classmethod
    def read(cls, path: str) -> "HeldOutResult":
        """Read what `write` has stored."""
        return cls(**json.loads(filesystem.read_bytes(path)))

    def write(self, path: str) -> None:
        """Store the result as JSON."""
        filesystem.write_bytes(path, json.dumps(vars(self)).encode(), private=True)

    def get_run_scores(self, run_index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the `_row` and the score of one run's evaluated rows."""
        row_indices = [row_index for index, row_index, _ in self.scores if index == run_index]
        scores = [score for index, _, score in self.scores if index == run_index]
        return np.array(row_indices, np.int64), np.array(scores)


def store_model(model: onnx.ModelProto, path: str, backbone_file: str) -> ModelSpec:
    """Write a network of crops in [0, 1] to `path`, and return its spec. Error messages name `backbone_file`."""
    filesystem.write_bytes(path, model.SerializeToString(), private=True)
    path, sha256 = hash_file(path)
    return ModelSpec(
        "model", QUALITY_KIND, path, sha256, preprocessing=UNIT_RANGE, has_last_layer=False, source_path=backbone_file
    )


def sum_training_rows(task: TrainingTask, compute_features: CropFunction, on_progress: ProgressCallback) -> RidgeSums:
    """Return the sums of the features and targets of the task's training rows. Each data set of a run is a group.

    Raises:
        FaceworthError: If an image has changed, or a feature is not finite.
    """
    labels = task.read_labels()
    training_rows = labels.filter(task.selector.find_training_rows(labels))
    sums = RidgeSums()
    for rows, features in _iter_features(training_rows, compute_features, on_progress):
        is_finite = np.isfinite(features).all(axis=1)
        if not is_finite.all():
            sample_id = rows["sample_id"][np.argmin(is_finite)]
            raise FaceworthError(f"the backbone's activations for {sample_id} are not finite; pass another --backbone")
        groups = [f"{task.run_index}/{dataset}" for dataset in rows["dataset"].to_pylist()]
        sums += RidgeSums.from_rows(
            features=features,
            targets=task.selector.get_targets(rows),
            weights=np.where(find_variants(rows), _VARIANT_WEIGHT, 1),
            groups=np.array(groups),
        )
    return sums


def fit_model(sums: RidgeSums, job: TrainingJob) -> ModelSpec:
    """Fit the head to the sums of all tasks, and store the complete model in the work directory."""
    head = fit_ridge(sums, _PENALTY)
    model = onnx.load_from_string(filesystem.read_bytes(job.feature_model.path))
    append_head(model, head)
    return store_model(model, job.fitted_model_path, job.feature_model.file_name)


def score_test_rows(
    task: TrainingTask, run_model: CropFunction, mean_target: float, on_progress: ProgressCallback
) -> HeldOutResult:
    """Run the model once on each of the task's rows that its error or its evaluation needs.

    Raises:
        FaceworthError: If an image has changed.
    """
    labels = task.read_labels()
    needs_score = task.find_scored_rows(labels)
    scores = np.full(len(labels), np.nan)
    scores[needs_score] = predict_qualities(run_model, labels.filter(needs_score), on_progress)

    is_test_row = task.selector.find_test_rows(labels)
    targets = task.selector.get_targets(labels)[is_test_row]
    evaluated_scores = []
    for row_index in task.evaluated_rows.tolist():
        score = float(scores[row_index - task.first_row])
        evaluated_scores.append((task.run_index, row_index, score))
    return HeldOutResult(
        model_error_sum=float(np.abs(scores[is_test_row] - targets).sum()),
        constant_error_sum=float(np.abs(mean_target - targets).sum()),
        scores=evaluated_scores,
    )


def _iter_features(
    rows: pa.Table, compute_features: CropFunction, on_progress: ProgressCallback
) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """Yield consecutive slices of about _ROWS_PER_UPDATE of `rows`, each with its features."""
    start = 0
    stop = 0
    pending_features = []
    for features in map_crops(compute_features, rows, on_progress):
        pending_features.append(features)
        stop += len(features)
        if stop - start >= _ROWS_PER_UPDATE or stop == len(rows):
            yield rows[start:stop], np.concatenate(pending_features)
            pending_features = []
            start = stop
