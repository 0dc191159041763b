"""Running a network on the crops of rows of labels."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

import numpy as np
import pyarrow as pa
from PIL import Image
from tqdm.auto import tqdm

from faceworth.evaluation.sources import ModelScores
from faceworth.evaluation.training_digest import UNKNOWN_TRAINING_NOTE, read_model_digest
from faceworth.filesystem.prefetch import prefetch
from faceworth.inference.crop_network import load_crop_network
from faceworth.inference.hardware import get_cpu_count
from faceworth.models.quality_models import describe_quality_input, inspect_quality_model, resolve_quality_models
from faceworth.readers.crops import read_crops
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import ModelSpec
from faceworth.schemas.options import Device, PathLike

type CropFunction = Callable[[np.ndarray], np.ndarray]  # uint8 crops (rows, side, side, 3) -> (rows, outputs)

_BATCH_ROWS = 64


def load_crop_function(spec: ModelSpec, device: Device) -> CropFunction:
    """Load a model with one output, in float32."""
    run_network = load_crop_network(spec, device)
    return lambda crops: run_network(crops)[0]


def map_crops(
    function: CropFunction, tables: Iterable[pa.Table], description: str, row_count: int
) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """Yield each batch of rows with `function` of its crops, which other threads read ahead."""
    batches = (table.slice(start, _BATCH_ROWS) for table in tables for start in range(0, len(table), _BATCH_ROWS))
    with tqdm(desc=description, total=row_count, unit=" images", leave=False, mininterval=1) as bar:
        for rows, crops in prefetch(
            lambda rows: (rows, np.stack(list(read_crops(rows)))), batches, get_cpu_count() + 1
        ):
            yield rows, function(crops)
            bar.update(len(rows))


def load_quality_models(
    files: Mapping[str, PathLike], conventions: Mapping[str, str], device: Device
) -> dict[str, ModelScores]:
    """Return each `--model` for an evaluation. Raises FaceworthError."""
    models = {}
    for name, spec in zip(files, resolve_quality_models(files, conventions), strict=True):
        digest = read_model_digest(spec)
        notes = describe_quality_input(spec, conventions)
        if digest is None:
            notes.append(UNKNOWN_TRAINING_NOTE)
        models[name] = ModelScores(partial(_predict_qualities, spec, device), tuple(notes), digest)
    return models


def _predict_qualities(spec: ModelSpec, device: Device, rows: pa.Table) -> np.ndarray:
    run_model = load_crop_function(spec, device)
    side = inspect_quality_model(spec).side
    batches = map_crops(lambda crops: run_model(_resize_crops(crops, side)), [rows], f"Running {spec.name}", len(rows))
    qualities = np.concatenate([np.zeros(0), *(scores[:, 0] for _, scores in batches)])
    if np.isnan(qualities).any():
        sample_id = rows["sample_id"][np.argmax(np.isnan(qualities))]
        raise FaceworthError(f"{spec.file_name} returns NaN for {sample_id}; is its input {spec.preprocessing}?")
    return qualities


def _resize_crops(crops: np.ndarray, side: int) -> np.ndarray:
    images = (Image.fromarray(crop).resize((side, side), Image.Resampling.BILINEAR) for crop in crops)
    return np.stack(list(map(np.asarray, images)))
