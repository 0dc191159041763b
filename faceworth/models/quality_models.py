"""Resolving each `--model`: checking its file, and choosing its input convention."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from faceworth.models.cache import Arrays, load_cached_arrays
from faceworth.models.files import hash_file, resolve_onnx_file
from faceworth.models.network import OnnxGraph, convert_model_errors
from faceworth.models.weights_staging import fetch_staged_weights
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import QUALITY_PREFIX, ModelSpec
from faceworth.schemas.options import JobOptions, PathLike, parse_name_value_pairs
from faceworth.schemas.preprocessing import RAW_PIXELS, UNIT_RANGE, Preprocessing

QUALITY_KIND = "quality"
TRAIN_PRODUCER_NAME = "faceworth train"  # The write guard overwrites only a model with this producer.


@dataclass(frozen=True)
class QualityModelInfo:
    """What a quality model's file says about itself."""

    is_from_train: bool
    default_preprocessing: Preprocessing  # That of `train`, unless the graph evidently takes raw pixels
    side: int  # Of its input crops
    metadata: dict[str, str]


def resolve_quality_models(
    files: Mapping[str, PathLike], conventions: Mapping[str, str] | None = None
) -> tuple[ModelSpec, ...]:
    """Return each `--model`, named as its column is.

    Args:
        files: Each model's name and file.
        conventions: The `--preprocess` of some models, by their name or their column's.

    Raises:
        FaceworthError: If a name or a convention is invalid, or a file is not a quality model.
    """
    return tuple(_resolve_quality_model(name, file, conventions or {}) for name, file in files.items())


def get_quality_conventions(options: JobOptions) -> dict[str, str]:
    """Return each `--preprocess` that names a `--model`. A name that a comparator has too is the comparator's."""
    model_names = options.quality_model_files.keys()
    comparator_names = parse_name_value_pairs(options.comparators, "--comparator").keys()
    column_names = {QUALITY_PREFIX + name for name in model_names}
    accepted_names = (model_names - comparator_names) | column_names
    conventions = parse_name_value_pairs(options.preprocess, "--preprocess")
    return {name: convention for name, convention in conventions.items() if name in accepted_names}


def describe_quality_input(spec: ModelSpec, conventions: Mapping[str, str]) -> list[str]:
    """Return a note on a model's input convention, unless that is certain because `train` wrote the model."""
    if _get_stated_convention(spec, conventions) is not None:
        return [f"its input is {spec.preprocessing}, as --preprocess states."]
    if inspect_quality_model(spec).is_from_train:
        return []
    pixel_range = "[0, 255]" if spec.preprocessing == RAW_PIXELS else "[0, 1]"
    return [
        f"its input is assumed to be RGB in {pixel_range}. If it takes another, its scores are wrong: for [-1, 1], "
        f"pass --preprocess {spec.name.removeprefix(QUALITY_PREFIX)}=mean=127.5,std=127.5"
    ]


def inspect_quality_model(spec: ModelSpec) -> QualityModelInfo:
    """Run a model once, and cache the result. Raises FaceworthError unless it returns one number for each crop."""
    arrays = load_cached_arrays("quality-model-info", [spec.sha256], partial(_analyze_model, spec))
    return QualityModelInfo(
        is_from_train=bool(arrays["is_from_train"]),
        default_preprocessing=UNIT_RANGE.update(str(arrays["convention"])),
        side=int(arrays["side"]),
        metadata=json.loads(arrays["metadata"].tobytes()),
    )


def load_quality_graph(spec: ModelSpec) -> tuple[OnnxGraph, Preprocessing]:
    """Return a local model's graph with one output, and its default input convention, which the graph applies."""
    from faceworth.models import onnx_graph, onnx_outputs

    graph, inferred = onnx_graph.load_crop_graph(spec.path, spec.file_name)
    takes_raw_pixels = inferred == RAW_PIXELS and graph.model.producer_name != TRAIN_PRODUCER_NAME
    preprocessing = RAW_PIXELS if takes_raw_pixels else UNIT_RANGE
    # Selecting the output runs the model, and one from `train` returns NaN for input outside [0, 1].
    graph = onnx_graph.apply_preprocessing(graph, preprocessing)
    return onnx_outputs.select_quality_output(graph), preprocessing


def _resolve_quality_model(name: str, file: PathLike, conventions: Mapping[str, str]) -> ModelSpec:
    if not file or not re.fullmatch(r"[\w-]+", name, re.ASCII):
        raise FaceworthError(f"--model {name}: write NAME=FILE.onnx, with letters, digits, - and _ in the name")
    path, sha256 = hash_file(file)
    spec = resolve_onnx_file(ModelSpec(QUALITY_PREFIX + name, QUALITY_KIND, path, sha256, has_last_layer=False))
    preprocessing = inspect_quality_model(spec).default_preprocessing
    convention = _get_stated_convention(spec, conventions)
    if convention is not None:
        preprocessing = preprocessing.update(convention)
    return replace(spec, preprocessing=preprocessing)


def _get_stated_convention(spec: ModelSpec, conventions: Mapping[str, str]) -> str | None:
    if spec.name in conventions:
        return conventions[spec.name]
    return conventions.get(spec.name.removeprefix(QUALITY_PREFIX))


def _analyze_model(spec: ModelSpec) -> Arrays:
    from faceworth.models.onnx_graph import run_on_noise

    local_spec = fetch_staged_weights(spec)
    with convert_model_errors(spec.file_name):
        graph, preprocessing = load_quality_graph(local_spec)
        (scores,) = run_on_noise(graph)
    if scores.shape[1] != 1:
        raise FaceworthError(f"{spec.file_name} is not a quality model: that returns one number for each crop")
    metadata = {entry.key: entry.value for entry in graph.model.metadata_props}
    return {
        "is_from_train": np.array(graph.model.producer_name == TRAIN_PRODUCER_NAME),
        "convention": np.array(str(preprocessing)),
        "side": np.array(graph.side),
        "metadata": np.frombuffer(json.dumps(metadata).encode(), np.uint8),
    }
