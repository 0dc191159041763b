"""Fitting a quality model to the labels of runs, which are streamed."""

import tempfile
from collections.abc import Iterator
from itertools import batched

import numpy as np
import onnx

from faceworth.evaluation.training_digest import METADATA_KEY, TrainingDigest
from faceworth.models.files import hash_file
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import ModelSpec
from faceworth.schemas.options import Device
from faceworth.schemas.preprocessing import UNIT_RANGE
from faceworth.storage.labels import find_variants
from faceworth.training.prediction import CropFunction, load_crop_function, map_crops
from faceworth.training.quality_graph import append_head, build_feature_model
from faceworth.training.ridge import RidgeAccumulator
from faceworth.training.splits import TARGET_COLUMN, TrainingSplit

# Weaker penalties fit the validation subjects better, and other data sets worse.
_PENALTIES = (3e4, 1e5, 3e5)
_VARIANT_WEIGHT = 0.3  # Two variants together weigh less than the photo that they are made from.
_BATCHES_PER_UPDATE = 16  # Each update passes over the whole Gram matrix.


def map_split(function: CropFunction, split: TrainingSplit) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield batches of the outputs of `function` for the crops of `split`, the targets and the rows' weights."""
    for rows, outputs in map_crops(function, split, f"Split {split.name}", split.row_count):
        yield outputs, rows[TARGET_COLUMN].to_numpy(), np.where(find_variants(rows), _VARIANT_WEIGHT, 1)


def fit_quality_model(
    backbone: ModelSpec, train: TrainingSplit, validation: TrainingSplit, device: Device
) -> onnx.ModelProto:
    """Return the model with the least squared error on `validation`, or the first if that is empty."""
    model = build_feature_model(backbone)
    with tempfile.NamedTemporaryFile() as file:
        onnx.save(model, file.name, format="protobuf")
        spec = ModelSpec("features", "quality", *hash_file(file.name), preprocessing=UNIT_RANGE, has_last_layer=False)
        compute_features = load_crop_function(spec, device)
    accumulator = None
    for batches in batched(map_split(compute_features, train), _BATCHES_PER_UPDATE):  # noqa: B911
        features, labels, weights = map(np.concatenate, zip(*batches, strict=True))
        if not np.isfinite(features).all():
            raise FaceworthError(f"{backbone.file_name} computes values that are not finite; pass another --backbone")
        accumulator = accumulator or RidgeAccumulator(features.shape[1])
        accumulator.add_rows(features, labels, weights)
    assert accumulator
    heads = accumulator.fit_models(_PENALTIES)
    errors = np.zeros(len(_PENALTIES))
    for features, labels, weights in map_split(compute_features, validation):
        errors += [weights @ (head.predict(features) - labels) ** 2 for head in heads]
    append_head(model, heads[errors.argmin()])
    onnx.helper.set_model_props(model, {METADATA_KEY: TrainingDigest.from_rows(train).encode()})
    return model
