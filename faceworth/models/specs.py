"""Resolving the options that name models into ModelSpecs, downloading default weights where necessary."""

import re
from collections.abc import Iterable
from dataclasses import replace

from faceworth.models import weights
from faceworth.models.checks import check_comparator, check_detector
from faceworth.models.files import CHECKPOINT_SUFFIXES, hash_file, resolve_checkpoint, resolve_onnx_file
from faceworth.models.quality_models import get_quality_conventions, resolve_quality_models
from faceworth.models.weights_staging import fetch_staged_weights
from faceworth.schemas.columns import EMBEDDING_PREFIX, is_embedding_column, normalize_column_name
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import NO_DETECTOR, QUALITY_PREFIX, Job, ModelSpec
from faceworth.schemas.options import FUSIONS, JobOptions, Options, parse_name_value_pairs, validate_choice

_DEFAULT_COMPARATORS = ("arcface", "facenet")
_WEIGHT_FREE_COMPARATORS = ("lbp", "hog")
_DEFAULT_DROPOUT = {"onnx": 0.4, "facenet": 0.6}


def resolve_models(job: Job, manifest_columns: Iterable[str] = (), *, has_only_crops: bool = False) -> Job:
    """Return `job` with its detector, comparators and on-top models.

    Args:
        manifest_columns: The normalised columns of the job's manifests of embeddings, if it has any.
        has_only_crops: Whether all inputs are archives of aligned crops, which need no default detector.

    Raises:
        FaceworthError: If an option is invalid, or a file is missing or cannot be downloaded.
    """
    options = job.options
    comparators = _resolve_comparators(options) if job.has_images else _name_comparators(options, manifest_columns)
    if not job.has_images and options.needs_images:
        raise FaceworthError("--augment and --model need images, and the manifest has only embeddings")
    comparators += resolve_quality_models(options.quality_model_files, get_quality_conventions(options))
    job = replace(job, detector=_resolve_detector(job, has_only_crops), comparators=comparators)
    if not isinstance(options, Options):
        return job
    validate_choice("--fusion", options.fusion, (*FUSIONS, *job.comparator_names))
    return replace(job, on_top=_resolve_on_top(options, comparators))


def requires_images(options: JobOptions) -> bool:
    """Return whether `options` name a model that rules out an input of embeddings."""
    comparators = parse_name_value_pairs(options.comparators, "--comparator")
    names_model = any(file or name in _WEIGHT_FREE_COMPARATORS for name, file in comparators.items())
    return names_model or options.detector not in (None, "none")


def predict_comparator_names(options: JobOptions) -> list[str]:
    """Return the comparators of a job whose models are unresolved, assuming the defaults if it names none."""
    return list(parse_name_value_pairs(options.comparators, "--comparator") or _DEFAULT_COMPARATORS)


def _resolve_detector(job: Job, has_only_crops: bool) -> ModelSpec:
    detector = job.options.detector
    if not job.has_images or (has_only_crops and not detector) or detector == "none":
        return NO_DETECTOR
    if detector == "mtcnn":
        return ModelSpec("detector", "mtcnn")
    file = detector or weights.fetch_weights(weights.DEFAULTS["detector"])
    return check_detector(resolve_onnx_file(ModelSpec("detector", "scrfd", *hash_file(file))))


def _name_comparators(options: JobOptions, manifest_columns: Iterable[str]) -> tuple[ModelSpec, ...]:
    requested = parse_name_value_pairs(options.comparators, "--comparator")
    if any(requested.values()):
        raise FaceworthError("the manifest has embeddings and no images, so --comparator takes no file")
    available = [name.removeprefix(EMBEDDING_PREFIX) for name in manifest_columns if is_embedding_column(name)]
    names = dict.fromkeys(map(normalize_column_name, requested or available))
    return tuple(ModelSpec(_validate_name(name), "given") for name in names)


def _resolve_comparators(options: JobOptions) -> tuple[ModelSpec, ...]:
    default_files = dict.fromkeys(() if options.quality_model_files else _DEFAULT_COMPARATORS, "")
    files = parse_name_value_pairs(options.comparators, "--comparator") or default_files
    dropout_rates = parse_name_value_pairs(options.dropout, "--dropout")
    conventions = parse_name_value_pairs(options.preprocess, "--preprocess")
    unknown_names = dropout_rates.keys() - files.keys()
    if unknown_names:
        raise FaceworthError(f"--dropout names {min(unknown_names)}, which is not a comparator of this run")
    unknown_names = conventions.keys() - files.keys() - get_quality_conventions(options).keys()
    if unknown_names:
        raise FaceworthError(
            f"--preprocess names {min(unknown_names)}, which is not a comparator or a --model of this run"
        )
    if len(set(map(str.lower, files))) < len(files):
        raise FaceworthError("two comparators' names differ only in case")
    return tuple(
        resolve_comparator(_validate_name(name), file, dropout_rates.get(name), conventions.get(name))
        for name, file in files.items()
    )


def _validate_name(name: str) -> str:
    """Reject names that would make columns collide, such as the utility of `score_x` and the utility score of `x`."""
    is_reserved = name in FUSIONS or name.startswith(("score_", "on_top_", "norm_", QUALITY_PREFIX))
    if is_reserved or not re.fullmatch(r"[A-Za-z0-9][\w-]*", name, re.ASCII):
        raise FaceworthError(f"{name!r} cannot name a comparator; write --comparator NAME=FILE with another name")
    return name


def resolve_comparator(name: str, file: str, dropout_rate: str | None, convention: str | None) -> ModelSpec:
    if not file and name in _WEIGHT_FREE_COMPARATORS:
        return ModelSpec(name, "lbp" if name == "lbp" else "hog")
    if not file and name not in _DEFAULT_COMPARATORS:
        raise FaceworthError(f"--comparator {name} needs its weights: {name}=FILE")
    if file and not file.lower().endswith((".onnx", *CHECKPOINT_SUFFIXES)):
        raise FaceworthError(
            f"{file} is neither an .onnx model nor a PyTorch or safetensors checkpoint; export it to ONNX"
        )
    if dropout_rate is not None and not (
        re.fullmatch(r"0?\.\d+", dropout_rate) and 0.01 <= float(dropout_rate) <= 0.99
    ):
        raise FaceworthError(f"--dropout {name}={dropout_rate} must be a rate from 0.01 to 0.99")
    spec = ModelSpec(name, "onnx", *hash_file(file or weights.fetch_weights(weights.DEFAULTS[name])))
    spec = resolve_checkpoint(spec) if spec.path.lower().endswith(CHECKPOINT_SUFFIXES) else resolve_onnx_file(spec)
    return replace(check_comparator(spec, convention), dropout=float(dropout_rate or _DEFAULT_DROPOUT[spec.kind]))


def _resolve_on_top(options: Options, comparators: tuple[ModelSpec, ...]) -> tuple[ModelSpec, ...]:
    specs = []
    comparator_hashes = {comparator.name: comparator.sha256 for comparator in comparators}
    for name, file in parse_name_value_pairs(options.on_top, "--on-top").items():
        from faceworth.models.on_top import OnTopModel  # Imports torch

        if not (name in comparator_hashes and file):
            raise FaceworthError(f"--on-top {name}: write NAME=FILE with the name of a comparator of this run")
        specs.append(ModelSpec(name, "on_top", *hash_file(file)))
        expected_hash = OnTopModel.load(fetch_staged_weights(specs[-1]).path).comparator_sha256
        if expected_hash and comparator_hashes[name] not in ("", expected_hash):
            raise FaceworthError(f"{file} was trained on the embeddings of other weights than {name}'s")
    return tuple(specs)
