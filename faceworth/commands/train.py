"""faceworth train"""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from faceworth import filesystem
from faceworth.evaluation.qualities import Evaluator
from faceworth.evaluation.results import Evaluation
from faceworth.inference.hardware import require_gpus
from faceworth.models.files import hash_file
from faceworth.models.handlers import get_comparator_handler
from faceworth.models.quality_models import resolve_quality_models
from faceworth.models.specs import resolve_comparator
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import ModelSpec
from faceworth.schemas.options import Device, PathLike, parse_name_value_pairs, validate_device, validate_seed
from faceworth.schemas.run import Run
from faceworth.storage.run_reader import RunReader
from faceworth.storage.write_guard import OutputKind, validate_output_file
from faceworth.training.prediction import load_crop_function, load_quality_models
from faceworth.training.quality_model import fit_quality_model, map_split
from faceworth.training.splits import TARGET_COLUMN, TrainingSplit, describe_training_runs, open_training_runs

_MIN_TRAINING_ROWS = 10


@dataclass(frozen=True)
class TrainedModel:
    """The result of `faceworth.train`.

    Attributes:
        train_count: The number of images that it was fitted to, with the variants.
        validation_count: The number of images that it was selected on, with the variants.
        test_count: The number of test images, without variants.
        test_error: The mean absolute difference from their targets. NaN if there are none.
        constant_error: That of always predicting the mean target of the training photos.
        evaluations: For each run, the EDC on its test subjects, in which the new quality is named `model`.
        notes: The target, and what was left out so that no person is in two splits.
    """

    train_count: int
    validation_count: int
    test_count: int
    test_error: float
    constant_error: float
    evaluations: dict[str, Evaluation]
    notes: list[str]


def train(
    runs: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    target: str | None = None,
    backbone: PathLike | None = None,
    device: Device = "auto",
    seed: int = 0,
) -> TrainedModel:
    """Fit a quality model to the `train` split of runs, select it on `validation`, and test it on `test`.

    Args:
        runs: One or more output directories of `label`. A person whom one of them holds out is not trained on.
        out: The ONNX file to write. It maps N x 3 x 112 x 112 RGB crops in [0, 1] to N scores in [0, 100].
        target: The column to predict. The default is `pooled_label`, or `label` in a run without that.
        backbone: The face recognition model whose activations it reads. The default is the first ONNX comparator.
        device: `auto`, `cpu` or `cuda`, to run the backbone on.
        seed: The seed of the sample on which a large run is evaluated. The fit itself is deterministic.

    Returns:
        The model's errors and pAUC on the test subjects.

    Raises:
        FaceworthError: If a run, an image or the backbone is missing or has changed, or there are too few labels.
    """
    validate_seed(seed)
    validate_device(device)
    if device == "cuda":
        require_gpus()  # Fails before anything is read.
    paths = [runs] if isinstance(runs, str | os.PathLike) else runs
    readers = [RunReader.open(path, "train") for path in dict.fromkeys(map(filesystem.normalize_path, paths))]
    model_path = filesystem.normalize_path(out)
    validate_output_file(model_path, "--out", OutputKind.QUALITY_MODEL)
    training_runs = open_training_runs(readers, target)
    train_split = TrainingSplit(training_runs, "train")
    validation_split = TrainingSplit(training_runs, "validation")
    if train_split.row_count < _MIN_TRAINING_ROWS:
        raise FaceworthError(
            f"the train split has {train_split.row_count} labelled images; training needs at least {_MIN_TRAINING_ROWS}"
        )
    backbone_spec = _resolve_backbone(backbone, [reader.run for reader in readers])
    model = fit_quality_model(backbone_spec, train_split, validation_split, device=device)
    filesystem.write_bytes(model_path, model.SerializeToString())

    test_split = TrainingSplit(training_runs, "test", includes_variants=False)
    test_error, constant_error = _compute_test_errors(model_path, test_split, device)
    models = load_quality_models({"model": model_path}, {}, device)
    return TrainedModel(
        train_split.row_count,
        validation_split.row_count,
        test_split.row_count,
        test_error,
        constant_error,
        {
            run.reader.output_directory: Evaluator(run.reader, models=models, split="test", seed=seed).evaluate()
            for run in training_runs
            if TrainingSplit([run], "test").row_count
        },
        describe_training_runs(training_runs),
    )


def _compute_test_errors(model_path: str, test_split: TrainingSplit, device: Device) -> tuple[float, float]:
    """Return the mean absolute error of the model, and that of the mean target of the training photos."""
    if test_split.row_count == 0:
        return math.nan, math.nan
    photos = TrainingSplit(test_split.runs, "train", includes_variants=False)
    mean_target = sum(rows[TARGET_COLUMN].to_numpy().sum() for rows in photos) / max(photos.row_count, 1)
    (spec,) = resolve_quality_models({"model": model_path})
    model_error = 0.0
    constant_error = 0.0
    for scores, targets, _ in map_split(load_crop_function(spec, device), test_split):
        model_error += float(np.abs(scores[:, 0] - targets).sum())
        constant_error += float(np.abs(mean_target - targets).sum())
    return model_error / test_split.row_count, constant_error / test_split.row_count


def _resolve_backbone(file: PathLike | None, runs: list[Run]) -> ModelSpec:
    """A comparator of the runs keeps the input convention that it had there."""
    candidates = [
        (name, parse_name_value_pairs(run.options["comparators"], "--comparator").get(name, ""), comparator)
        for run in runs
        for name, comparator in run.comparators.items()
        if get_comparator_handler(comparator["kind"]).can_be_backbone
    ]
    if file:
        conventions = {comparator["sha256"]: comparator.get("preprocess") for _, _, comparator in candidates}
        return resolve_comparator("backbone", os.fspath(file), None, conventions.get(hash_file(file)[1]))
    if not candidates:
        raise FaceworthError("the runs have no ONNX comparator to build on; pass --backbone FILE.onnx")
    name, path, comparator = candidates[0]
    if path and not filesystem.is_file(filesystem.normalize_path(path)):
        raise FaceworthError(f"{path}, the comparator {name} of the run, is missing; pass it as --backbone FILE")
    spec = resolve_comparator(name, path, None, comparator.get("preprocess"))
    if spec.sha256 != comparator["sha256"]:
        raise FaceworthError(f"{spec.file_name} has changed since the run; to use it anyway, pass it as --backbone")
    return spec
