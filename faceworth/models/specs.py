"""Resolving the options that name models into ModelSpecs, downloading default weights where necessary."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace

from faceworth.models import weights
from faceworth.models.files import hash_file
from faceworth.models.handlers import COMPARATOR_HANDLERS, DETECTOR_HANDLERS, get_comparator_handler
from faceworth.models.handlers.base import ComparatorHandler, ComparatorRequest
from faceworth.models.handlers.given_embeddings import GivenEmbeddingsHandler
from faceworth.models.quality_models import describe_quality_input, get_quality_conventions, resolve_quality_models
from faceworth.models.weights_staging import fetch_staged_weights
from faceworth.schemas.columns import EMBEDDING_PREFIX, is_embedding_column, normalize_column_name
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import NO_DETECTOR, QUALITY_PREFIX, Job, ModelSpec
from faceworth.schemas.options import FUSIONS, JobOptions, parse_name_value_pairs, validate_choice

_DEFAULT_COMPARATORS = ("arcface", "facenet")
# With one of these, two columns could have one name: the utility of `score_x` and the utility score of `x`.
_RESERVED_NAME_PREFIXES = ("score_", "on_top_", "norm_", QUALITY_PREFIX)
# Outside this range, SER-FIQ's masks drop almost no feature or almost all.
_MIN_DROPOUT = 0.01
_MAX_DROPOUT = 0.99


def resolve_models(job: Job, manifest_columns: Iterable[str] = (), *, has_only_crops: bool = False) -> Job:
    """Return `job` with its detector, comparators, quality models and on-top models.

    Args:
        job: A job whose inputs are detected.
        manifest_columns: The normalised columns of the job's manifests of embeddings, if it has any.
        has_only_crops: Whether all inputs are archives of aligned crops, which need no default detector.

    Raises:
        FaceworthError: If an option is invalid, or a file is missing or cannot be downloaded.
    """
    options = job.options
    if job.has_images:
        comparators = _resolve_comparators(options)
    else:
        comparators = _resolve_given_comparators(options, manifest_columns)
        if options.needs_images:
            raise FaceworthError("--augment and --model need images, and the manifest has only embeddings")
    quality_models = resolve_quality_models(options.quality_model_files, get_quality_conventions(options))
    needs_detector = job.has_images and (bool(options.detector) or not has_only_crops)
    detector = resolve_detector(options.detector) if needs_detector else NO_DETECTOR
    job = replace(job, detector=detector, comparators=comparators, quality_models=quality_models)
    if not job.has_labels:
        return job
    validate_choice("--fusion", job.label_options.fusion, (*FUSIONS, *job.comparator_names))
    return replace(job, on_top=_resolve_on_top_models(job))


def resolve_detector(argument: str | None) -> ModelSpec:
    """Return the checked model that `--detector argument` names, or without an argument the default one.

    Raises:
        FaceworthError: If the file is missing, cannot be downloaded, or is not a detector.
    """
    if not argument:
        argument = os.fspath(weights.fetch_weights(weights.DEFAULTS["detector"]))
    for handler in DETECTOR_HANDLERS:
        spec = handler.resolve(argument)
        if spec is not None:
            return spec
    raise FaceworthError(f"--detector {argument} is not a known detector")


def resolve_comparator(name: str, file: str, dropout_rate: str | None, convention: str | None) -> ModelSpec:
    """Return the checked model that `--comparator name=file` names.

    Args:
        name: The comparator's name in the columns.
        file: Its weights. It is empty for a default or a weight-free comparator.
        dropout_rate: Its `--dropout`, if any.
        convention: Its `--preprocess`, if any.

    Raises:
        FaceworthError: If an argument is invalid, or the file is missing, cannot be downloaded, or cannot run.
    """
    dropout = None if dropout_rate is None else _parse_dropout(name, dropout_rate)
    if not file and name in _DEFAULT_COMPARATORS:
        file = os.fspath(weights.fetch_weights(weights.DEFAULTS[name]))
    handlers = _list_accepting_handlers(name, file)
    if not handlers and not file:
        raise FaceworthError(f"--comparator {name} needs its weights: {name}=FILE")
    path = ""
    sha256 = ""
    if handlers and file:
        path, sha256 = hash_file(file)
    for handler in handlers:
        spec = handler.resolve(ComparatorRequest(name, path, sha256, dropout, convention))
        if spec is not None:
            return spec
    raise FaceworthError(f"{file} is neither an .onnx model nor a PyTorch or safetensors checkpoint; export it to ONNX")


def requires_images(options: JobOptions) -> bool:
    """Return whether `options` name a model that rules out an input of embeddings."""
    if options.detector not in (None, "none"):
        return True
    files = parse_name_value_pairs(options.comparators, "--comparator")
    return any(file or _list_accepting_handlers(name, file) for name, file in files.items())


def predict_comparator_names(options: JobOptions) -> list[str]:
    """Return the comparators of a job whose models are unresolved, assuming the defaults if it names none."""
    return list(parse_name_value_pairs(options.comparators, "--comparator") or _DEFAULT_COMPARATORS)


def describe_models(job: Job) -> list[str]:
    """Return a note on each model with another or an assumed input convention, and on each without SER-FIQ."""
    notes = [f"{spec.name}: its input is {spec.preprocessing}" for spec in job.comparators if spec.preprocessing]
    conventions = get_quality_conventions(job.options)
    for spec in job.quality_models:
        notes.extend(f"{spec.name}: {note}" for note in describe_quality_input(spec, conventions))
    for spec in job.comparators:
        if not spec.has_last_layer:
            notes.append(
                f"serfiq_{spec.name} is null, because {spec.file_name} does not end in a linear layer; "
                "`faceworth train-on-top` gives SER-FIQ for any comparator"
            )
    return notes


def validate_on_top_dimension(job: Job, comparator_name: str, dimension: int) -> None:
    """Raise FaceworthError if that comparator has an `--on-top` model that takes another `dimension`."""
    for spec in job.on_top:
        if spec.name == comparator_name:
            from faceworth.models.on_top import OnTopModel  # Imports torch

            OnTopModel.load(fetch_staged_weights(spec).path).validate_dimension(comparator_name, dimension)


def _list_accepting_handlers(name: str, file: str) -> list[ComparatorHandler]:
    return [handler for handler in COMPARATOR_HANDLERS if handler.accepts(name, file)]


def _resolve_given_comparators(options: JobOptions, manifest_columns: Iterable[str]) -> tuple[ModelSpec, ...]:
    """Return the comparators that `--comparator` selects among a manifest's columns, or else all of them."""
    requested_files = parse_name_value_pairs(options.comparators, "--comparator")
    if any(requested_files.values()):
        raise FaceworthError("the manifest has embeddings and no images, so --comparator takes no file")
    names = list(requested_files)
    if not names:
        names = [column.removeprefix(EMBEDDING_PREFIX) for column in manifest_columns if is_embedding_column(column)]
    unique_names = dict.fromkeys(normalize_column_name(name) for name in names)
    for name in unique_names:
        _validate_comparator_name(name)
    return tuple(ModelSpec(name, GivenEmbeddingsHandler.kind) for name in unique_names)


def _resolve_comparators(options: JobOptions) -> tuple[ModelSpec, ...]:
    files = parse_name_value_pairs(options.comparators, "--comparator")
    if not files and not options.quality_model_files:
        files = dict.fromkeys(_DEFAULT_COMPARATORS, "")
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
    lowercase_names = {name.lower() for name in files}
    if len(lowercase_names) < len(files):
        raise FaceworthError("two comparators' names differ only in case")

    specs = []
    for name, file in files.items():
        _validate_comparator_name(name)
        specs.append(resolve_comparator(name, file, dropout_rates.get(name), conventions.get(name)))
    return tuple(specs)


def _validate_comparator_name(name: str) -> None:
    is_reserved = name in FUSIONS or name.startswith(_RESERVED_NAME_PREFIXES)
    if is_reserved or not re.fullmatch(r"[A-Za-z0-9][\w-]*", name, re.ASCII):
        raise FaceworthError(f"{name!r} cannot name a comparator; write --comparator NAME=FILE with another name")


def _parse_dropout(comparator_name: str, text: str) -> float:
    if re.fullmatch(r"0?\.\d+", text) and _MIN_DROPOUT <= float(text) <= _MAX_DROPOUT:
        return float(text)
    raise FaceworthError(f"--dropout {comparator_name}={text} must be a rate from {_MIN_DROPOUT} to {_MAX_DROPOUT}")


def _resolve_on_top_models(job: Job) -> tuple[ModelSpec, ...]:
    comparators = {spec.name: spec for spec in job.comparators}
    specs = []
    for name, file in parse_name_value_pairs(job.label_options.on_top, "--on-top").items():
        if name not in comparators or not file:
            raise FaceworthError(f"--on-top {name}: write NAME=FILE with the name of a comparator of this run")
        specs.append(_resolve_on_top_model(comparators[name], file))
    return tuple(specs)


def _resolve_on_top_model(comparator: ModelSpec, file: str) -> ModelSpec:
    from faceworth.models.on_top import OnTopModel  # Imports torch

    path, sha256 = hash_file(file)
    spec = ModelSpec(comparator.name, "on_top", path, sha256)
    model = OnTopModel.load(fetch_staged_weights(spec).path)
    # A comparator that is known only by its embeddings has no hash.
    if model.comparator_sha256 and comparator.sha256 and model.comparator_sha256 != comparator.sha256:
        raise FaceworthError(f"{file} was trained on the embeddings of other weights than {comparator.name}'s")
    dimension = get_comparator_handler(comparator.kind).get_dimension(comparator)
    if dimension is not None:  # Given embeddings are checked once they are listed.
        model.validate_dimension(comparator.name, dimension)
    return spec
