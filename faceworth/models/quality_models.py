"""Resolving each `--model`: checking its file, and choosing its input convention."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from faceworth.models.cache import Arrays, load_cached_arrays
from faceworth.models.files import hash_file, resolve_onnx_file
from faceworth.models.weights_staging import fetch_staged_weights
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import QUALITY_PREFIX, ModelSpec
from faceworth.schemas.options import JobOptions, PathLike, parse_name_value_pairs
from faceworth.schemas.preprocessing import RAW_PIXELS, UNIT_RANGE, Preprocessing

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
    specs = []
    for name, file in files.items():
        if not (file and re.fullmatch(r"[\w-]+", name, re.ASCII)):
            raise FaceworthError(f"--model {name}: write NAME=FILE.onnx, with letters, digits, - and _ in the name")
        spec = resolve_onnx_file(ModelSpec(QUALITY_PREFIX + name, "quality", *hash_file(file), has_last_layer=False))
        preprocessing = inspect_quality_model(spec).default_preprocessing
        convention = _get_stated_convention(spec, conventions or {})
        specs.append(
            replace(spec, preprocessing=preprocessing if convention is None else preprocessing.update(convention))
        )
    return tuple(specs)


def get_quality_conventions(options: JobOptions) -> dict[str, str]:
    """Return each `--preprocess` that names a `--model`. A name that a comparator has too is the comparator's."""
    model_names = options.quality_model_files.keys()
    comparator_names = parse_name_value_pairs(options.comparators, "--comparator").keys()
    names = (model_names - comparator_names) | {QUALITY_PREFIX + name for name in model_names}
    conventions = parse_name_value_pairs(options.preprocess, "--preprocess")
    return {name: convention for name, convention in conventions.items() if name in names}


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
    arrays = load_cached_arrays("quality-model-info", [spec.sha256], lambda: _analyze_model(spec))
    return QualityModelInfo(
        bool(arrays["is_from_train"]),
        UNIT_RANGE.update(str(arrays["convention"])),
        int(arrays["side"]),
        json.loads(arrays["metadata"].tobytes()),
    )


def _get_stated_convention(spec: ModelSpec, conventions: Mapping[str, str]) -> str | None:
    return conventions.get(spec.name, conventions.get(spec.name.removeprefix(QUALITY_PREFIX)))


def _analyze_model(spec: ModelSpec) -> Arrays:
    import onnx

    from faceworth.models import onnx_graph

    spec = fetch_staged_weights(spec)
    with onnx_graph.convert_model_errors(spec.file_name):
        graph, inferred = onnx_graph.load_complete_comparator(spec)
        if onnx_graph.run_on_noise(graph)[0].shape[1] != 1:
            raise FaceworthError(f"{spec.file_name} is not a quality model: that returns one number for each crop")
        model = onnx.load(spec.path, format="protobuf", load_external_data=False)
    is_from_train = model.producer_name == TRAIN_PRODUCER_NAME
    takes_raw_pixels = inferred == RAW_PIXELS and not is_from_train
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    return {
        "is_from_train": np.array(is_from_train),
        "convention": np.array(str(RAW_PIXELS if takes_raw_pixels else UNIT_RANGE)),
        "side": np.array(graph.side),
        "metadata": np.frombuffer(json.dumps(metadata).encode(), np.uint8),
    }
