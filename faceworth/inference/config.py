"""Choosing a run's device and precisions, and naming the tables that they produce."""

import platform
from collections.abc import Sequence

from faceworth.inference.hardware import select_gpus
from faceworth.models.handlers import get_handler
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.fingerprints import compute_face_table_fingerprint, compute_model_table_fingerprint
from faceworth.schemas.job import FACE_TABLE, InferenceConfig, Job, ModelSpec, NumberFormat
from faceworth.schemas.options import JobOptions
from faceworth.schemas.run import Run

# For fewer, the first check of a model takes far longer than int8 saves. Whether it is cached must not decide a label.
MIN_IMAGES_FOR_INT8 = 500
_INT8_MACHINES = ("x86_64", "AMD64")  # The quantiser is written for x86's integer instructions.


def select_inference_config(options: JobOptions, comparators: Sequence[ModelSpec], image_count: int) -> InferenceConfig:
    """Resolve `auto` for this machine. The first int8 check of a model takes up to a minute."""
    # With --gpu, this worker may have none, because only those of the embedding stage do.
    requests_gpu_workers = options.device == "cuda" and bool(options.gpu)
    if requests_gpu_workers or select_gpus(options.device):
        return InferenceConfig("cuda", _select_gpu_precision(options), options.serfiq, options.seed)
    precision = _select_cpu_precision(options)
    int8_names = _select_int8_names(options, comparators, image_count)
    return InferenceConfig("cpu", precision, options.serfiq, options.seed, int8_names)


def get_published_config(options: JobOptions, run: Run) -> InferenceConfig | None:
    """Return the configuration that `run` resolved, or None if it had another `--device` or `--precision`."""
    if run.options["device"] != options.device or run.options["precision"] != options.precision:
        return None
    precisions = {name: model.get("precision") or run.precision for name, model in run.comparators.items()}
    precision: NumberFormat = "float32"
    if "float16" in precisions.values():
        precision = "float16"
    elif "bfloat16" in precisions.values():
        precision = "bfloat16"
    int8_names = frozenset(name for name in precisions if precisions[name] == "int8")
    return InferenceConfig(
        "cuda" if run.device == "cuda" else "cpu", precision, options.serfiq, options.seed, int8_names
    )


def get_model_precision(config: InferenceConfig, spec: ModelSpec) -> NumberFormat:
    """Return the precision that a comparator or a quality model is planned to run in."""
    return get_handler(spec.kind).select_precision(config.get_precision(spec.name))


def get_table_names(config: InferenceConfig, job: Job) -> dict[str, str]:
    """Return the directory in embeddings/ of the faces, of each comparator and of each quality model."""
    face_fingerprint = compute_face_table_fingerprint(
        kind=job.detector.kind,
        sha256=job.detector.sha256,
        device=config.device,
        precision=get_handler(job.detector.kind).select_precision(config.precision),
        detects_always=job.options.aligned == "no",
    )
    table_names = {FACE_TABLE: f"faces-{face_fingerprint}"}
    for spec in job.models.crop_models:
        fingerprint = compute_model_table_fingerprint(
            face_fingerprint,
            name=spec.name,
            kind=spec.kind,
            sha256=spec.sha256,
            dropout=spec.dropout,
            device=config.device,
            precision=get_model_precision(config, spec),
            serfiq=config.serfiq,
            seed=config.seed,
            preprocessing=str(spec.preprocessing or ""),
        )
        table_names[spec.name] = f"{spec.name}-{fingerprint}"
    return table_names


def _select_gpu_precision(options: JobOptions) -> NumberFormat:
    if options.precision == "int8":
        raise FaceworthError("--precision int8 runs only on a CPU; add --device cpu, or leave it out")
    return "float16" if options.precision == "auto" else "float32"


def _select_cpu_precision(options: JobOptions) -> NumberFormat:
    """Return the precision of the comparators that do not run in int8."""
    if options.precision != "auto":
        return "float32"
    from faceworth.inference.backends.openvino_runtime import has_bfloat16  # Imports OpenVINO

    return "bfloat16" if has_bfloat16() else "float32"


def _select_int8_names(options: JobOptions, comparators: Sequence[ModelSpec], image_count: int) -> frozenset[str]:
    if options.precision == "int8":
        return frozenset(spec.name for spec in comparators if spec.path)
    if options.precision == "auto" and image_count >= MIN_IMAGES_FOR_INT8 and platform.machine() in _INT8_MACHINES:
        from faceworth.inference.int8_check import select_int8_comparators  # Imports OpenVINO

        return select_int8_comparators(comparators)
    return frozenset()
