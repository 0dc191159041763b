"""Running a network on the crops of rows of labels."""

from collections.abc import Callable, Iterator, Mapping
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
type ProgressCallback = Callable[[int], object]  # Takes the number of images that were just completed.

_BATCH_ROWS = 64  # Keeps several cores or a GPU busy, with 2.4 MB of crops.


def load_crop_function(spec: ModelSpec, device: Device) -> CropFunction:
    """Load a model with one output, in float32."""
    run_network = load_crop_network(spec, device)
    return lambda crops: run_network(crops)[0]


def create_progress_bar(description: str, image_count: int) -> tqdm:
    """Return a progress bar on stderr, whose `update` is a ProgressCallback."""
    return tqdm(desc=description, total=image_count, unit=" images", leave=False, mininterval=1)


def map_crops(function: CropFunction, rows: pa.Table, on_progress: ProgressCallback) -> Iterator[np.ndarray]:
    """Yield `function` of the crops of each consecutive batch of `rows`. Other threads read the crops ahead."""
    batches = [rows.slice(start, _BATCH_ROWS) for start in range(0, len(rows), _BATCH_ROWS)]
    for crops in prefetch(_read_crop_array, batches, thread_count=get_cpu_count() + 1):
        yield function(crops)
        on_progress(len(crops))


def predict_qualities(run_model: CropFunction, rows: pa.Table, on_progress: ProgressCallback) -> np.ndarray:
    """Return a quality model's score for each of `rows`, as float64."""
    qualities = [np.zeros(0)]
    for outputs in map_crops(run_model, rows, on_progress):
        qualities.append(outputs[:, 0])
    return np.concatenate(qualities)


def load_quality_models(
    files: Mapping[str, PathLike], conventions: Mapping[str, str], device: Device
) -> dict[str, ModelScores]:
    """Return each `--model` for an evaluation. Raises FaceworthError if a file or a convention is invalid."""
    models = {}
    for name, spec in zip(files, resolve_quality_models(files, conventions), strict=True):
        digest = read_model_digest(spec)
        notes = describe_quality_input(spec, conventions)
        if digest is None:
            notes.append(UNKNOWN_TRAINING_NOTE)
        models[name] = ModelScores(partial(_run_quality_model, spec, device), tuple(notes), digest)
    return models


def _run_quality_model(spec: ModelSpec, device: Device, rows: pa.Table) -> np.ndarray:
    """Load a model and return its score for each of `rows`. Raises FaceworthError if one is NaN."""
    run_model = load_crop_function(spec, device)
    side = inspect_quality_model(spec).side

    def resize_and_run(crops: np.ndarray) -> np.ndarray:
        return run_model(_resize_crops(crops, side))

    with create_progress_bar(f"Running {spec.name}", len(rows)) as bar:
        qualities = predict_qualities(resize_and_run, rows, bar.update)
    is_nan = np.isnan(qualities)
    if is_nan.any():
        sample_id = rows["sample_id"][np.argmax(is_nan)]
        raise FaceworthError(f"{spec.file_name} returns NaN for {sample_id}; is its input {spec.preprocessing}?")
    return qualities


def _read_crop_array(rows: pa.Table) -> np.ndarray:
    crops = list(read_crops(rows))
    return np.stack(crops)


def _resize_crops(crops: np.ndarray, side: int) -> np.ndarray:
    resized_crops = []
    for crop in crops:
        image = Image.fromarray(crop).resize((side, side), Image.Resampling.BILINEAR)
        resized_crops.append(np.asarray(image))
    return np.stack(resized_crops)
