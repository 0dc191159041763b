"""faceworth train"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from faceworth.evaluation.qualities import Evaluation, Evaluator
from faceworth.inference.model_files import hash_file
from faceworth.inference.model_specs import resolve_comparator, resolve_quality_models
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import ModelSpec
from faceworth.schemas.options import PathLike, parse_name_value_pairs, validate_seed
from faceworth.schemas.run import Run
from faceworth.storage import filesystem
from faceworth.storage.run_reader import RunReader
from faceworth.storage.write_guard import OutputKind, validate_output_file
from faceworth.training.prediction import load_crop_function, predict_qualities
from faceworth.training.quality_model import TrainingSplit, fit_quality_model

_MIN_TRAINING_ROWS = 10


@dataclass(frozen=True)
class TrainedModel:
    """The result of `faceworth.train`.

    Attributes:
        train_count: The number of images that it was fitted to, with the variants.
        validation_count: The number of images that it was selected on, with the variants.
        test_count: The number of test images, without variants.
        test_error: The mean absolute difference from their labels. NaN if there are none.
        constant_error: That of always predicting the mean label of the training photos.
        evaluations: For each run, the EDC on its test subjects, in which the new quality is named `model`.
    """

    train_count: int
    validation_count: int
    test_count: int
    test_error: float
    constant_error: float
    evaluations: dict[str, Evaluation]


def train(
    runs: PathLike | Sequence[PathLike], out: PathLike, *, backbone: PathLike | None = None, seed: int = 0
) -> TrainedModel:
    """Fit a quality model to the `train` split of runs, select it on `validation`, and test it on `test`.

    Args:
        runs: One or more output directories of `label`.
        out: The ONNX file to write. It maps N x 3 x 112 x 112 RGB crops in [0, 1] to N scores in [0, 100].
        backbone: The face recognition model whose activations it reads. The default is the first ONNX comparator.
        seed: The seed of the sample on which a large run is evaluated. The fit itself is deterministic.

    Returns:
        The model's errors and pAUC on the test subjects.

    Raises:
        FaceworthError: If a run, an image or the backbone is missing or has changed, or there are too few labels.
    """
    paths = [runs] if isinstance(runs, str | os.PathLike) else runs
    readers = {path: RunReader.open(path, "train") for path in dict.fromkeys(map(filesystem.normalize_path, paths))}
    validate_seed(seed)
    validate_output_file(target := filesystem.normalize_path(out), "--out", OutputKind.QUALITY_MODEL)
    directories = list(readers)
    train_split, validation_split = (TrainingSplit(directories, name) for name in ("train", "validation"))
    if train_split.row_count < _MIN_TRAINING_ROWS:
        raise FaceworthError(
            f"the train split has {train_split.row_count} labelled images; training needs at least {_MIN_TRAINING_ROWS}"
        )
    backbone_spec = _resolve_backbone(backbone, [reader.run for reader in readers.values()])
    filesystem.write_bytes(target, fit_quality_model(backbone_spec, train_split, validation_split).SerializeToString())

    (spec,), test_split = resolve_quality_models({"model": target}), TrainingSplit(directories, "test", False)
    photos, errors = TrainingSplit(directories, "train", False), np.zeros(2)
    mean_label = sum(rows["label"].to_numpy().sum() for rows in photos) / max(photos.row_count, 1)
    for scores, labels, _ in test_split.map_crops(load_crop_function(spec)):
        errors += np.abs(scores[:, 0] - labels).sum(), np.abs(mean_label - labels).sum()
    models = {"model": partial(predict_qualities, spec)}
    test_error, constant_error = (errors / (test_split.row_count or np.nan)).tolist()
    return TrainedModel(
        train_split.row_count,
        validation_split.row_count,
        test_split.row_count,
        test_error,
        constant_error,
        {
            directory: Evaluator(reader, models=models, split="test", seed=seed).evaluate_subjects()
            for directory, reader in readers.items()
            if TrainingSplit([directory], "test").row_count
        },
    )


def _resolve_backbone(file: PathLike | None, runs: list[Run]) -> ModelSpec:
    """A comparator of the runs keeps the input convention that it had there."""
    candidates = [
        (name, parse_name_value_pairs(run.options["comparators"], "--comparator").get(name, ""), comparator)
        for run in runs
        for name, comparator in run.comparators.items()
        if comparator["kind"] == "onnx"
    ]
    if file:
        conventions = {comparator["sha256"]: comparator.get("preprocess") for _, _, comparator in candidates}
        return resolve_comparator("backbone", os.fspath(file), None, conventions.get(hash_file(file)[1]))
    if not candidates:
        raise FaceworthError("the runs have no ONNX comparator to build on; pass --backbone FILE.onnx")
    name, path, comparator = candidates[0]
    if path and not filesystem.is_file(filesystem.normalize_path(path)):
        raise FaceworthError(f"{path}, the comparator {name} of the run, is missing; pass it as --backbone FILE")
    if (spec := resolve_comparator(name, path, None, comparator.get("preprocess"))).sha256 != comparator["sha256"]:
        raise FaceworthError(f"{spec.file_name} has changed since the run; to use it anyway, pass it as --backbone")
    return spec
