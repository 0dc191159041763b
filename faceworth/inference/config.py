"""Choosing a run's device and precisions, and naming the tables that they produce."""

import platform
from collections.abc import Sequence

from faceworth.inference.hardware import select_gpus
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.fingerprints import compute_embedding_table_fingerprint, compute_face_table_fingerprint
from faceworth.schemas.job import FACE_TABLE, InferenceConfig, Job, ModelSpec, NumberFormat
from faceworth.schemas.options import JobOptions
from faceworth.schemas.run import Run

_REDUCED_FLOAT_FORMATS: tuple[NumberFormat, ...] = ("float16", "bfloat16")
# For fewer, the first check of a model takes far longer than int8 saves. Whether it is cached must not decide a label.
MIN_IMAGES_FOR_INT8 = 500


def select_inference_config(options: JobOptions, comparators: Sequence[ModelSpec], image_count: int) -> InferenceConfig:
    """Resolve `auto` for this machine. The first int8 check of a model takes up to a minute."""
    # With --gpu, this worker may have none, because only those of the embedding stage do.
    if (options.device == "cuda" and options.gpu) or select_gpus(options.device):
        if options.precision == "int8":
            raise FaceworthError("--precision int8 runs only on a CPU; add --device cpu, or leave it out")
        gpu_precision: NumberFormat = "float16" if options.precision == "auto" else "float32"
        return InferenceConfig("cuda", gpu_precision, options.serfiq, options.seed)

    precision: NumberFormat = "float32"
    comparators = [spec for spec in comparators if spec.kind != "quality"]
    int8_names = frozenset(spec.name for spec in comparators if spec.path and options.precision == "int8")
    if options.precision == "auto":
        from faceworth.inference.backends.openvino_runtime import has_bfloat16

        precision = "bfloat16" if has_bfloat16() else "float32"
        if image_count >= MIN_IMAGES_FOR_INT8 and platform.machine() in ("x86_64", "AMD64"):
            from faceworth.inference.int8_check import select_int8_comparators

            int8_names = select_int8_comparators(comparators)
    return InferenceConfig("cpu", precision, options.serfiq, options.seed, int8_names)


def get_published_config(options: JobOptions, run: Run) -> InferenceConfig | None:
    """Return the configuration that `run` resolved the same `options.device` and `options.precision` to."""
    if (run.options["device"], run.options["precision"]) != (options.device, options.precision):
        return None
    precisions = {name: model.get("precision") or run.precision for name, model in run.comparators.items()}
    precision: NumberFormat = next((name for name in _REDUCED_FLOAT_FORMATS if name in precisions.values()), "float32")
    int8_names = frozenset(name for name in precisions if precisions[name] == "int8")
    return InferenceConfig(
        "cuda" if run.device == "cuda" else "cpu", precision, options.serfiq, options.seed, int8_names
    )


def get_table_names(config: InferenceConfig, job: Job) -> dict[str, str]:
    """Return the directory in embeddings/ of the faces and of each comparator."""
    detector = job.detector
    is_reduced = detector.kind == "scrfd" and config.precision == "float16"
    faces = compute_face_table_fingerprint(
        kind=detector.kind,
        sha256=detector.sha256,
        device=config.device,
        precision="float16" if is_reduced else "float32",
        detects_always=job.options.aligned == "no",
    )
    tables = {FACE_TABLE: f"faces-{faces}"}
    for spec in job.comparators:
        fingerprint = compute_embedding_table_fingerprint(
            faces,
            name=spec.name,
            kind=spec.kind,
            sha256=spec.sha256,
            dropout=spec.dropout,
            device=config.device,
            precision=config.get_precision(spec.name),
            serfiq=config.serfiq,
            seed=config.seed,
            preprocessing=str(spec.preprocessing or ""),
        )
        tables[spec.name] = f"{spec.name}-{fingerprint}"
    return tables
