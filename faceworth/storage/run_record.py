"""Creating the contents of run.json."""

import platform
from dataclasses import asdict
from datetime import UTC, datetime
from importlib.metadata import distributions
from typing import Any

from faceworth import __version__
from faceworth.schemas.columns import BANDS, FLAGS, REFERENCE_ORIGINS, ROLES, STATUSES
from faceworth.schemas.job import FACE_TABLE, QUALITY_PREFIX, ModelSpec, PartitionKind
from faceworth.schemas.options import SPLITS
from faceworth.schemas.run import FORMAT_VERSION, Run
from faceworth.schemas.stages import CalibratedRun, LabelCounts, Plan, StageResult
from faceworth.storage.corrections import count_corrections
from faceworth.storage.embedding_store import open_embedding_store
from faceworth.storage.work_directory import CORRECTIONS_FILE, PARTITIONS_FILE, WorkFile, open_work_directory

_LIBRARIES = ("apache-beam", "numpy", "pyarrow", "torch", "openvino", "pillow", "facenet-pytorch")
_COUNTED_VALUES = {
    "status": STATUSES,
    "role": ROLES,
    "usable_role": ROLES,
    "band": BANDS,
    "split": SPLITS,
    "flags": FLAGS,
    "reference_origin": REFERENCE_ORIGINS,
    "variant_band": BANDS,
    "variant_flags": FLAGS,
    "missed_portrait": REFERENCE_ORIGINS,
}


def create_run_record(run: StageResult, label_counts: LabelCounts) -> Run:
    """Return the contents of run.json for a run whose rows are staged and whose retained files are written."""
    plan = run.plan
    job = run.job
    comparators = {spec.name: _describe_comparator(run, spec) for spec in job.comparators}
    quality_models = {}
    for spec in job.quality_models:
        quality_models[spec.name.removeprefix(QUALITY_PREFIX)] = _describe_quality_model(plan, spec)
    work_directory = open_work_directory(job)
    retained_names = [PARTITIONS_FILE]
    correction_counts = {}
    if job.corrections_path:
        retained_names.append(CORRECTIONS_FILE)
        correction_counts = count_corrections(work_directory.read_table(WorkFile.CORRECTIONS))
    return Run(
        format_version=FORMAT_VERSION,
        id=job.id,
        fingerprint=plan.fingerprint,
        finished=datetime.now(UTC).isoformat(timespec="seconds"),
        versions=_list_versions(),
        options=asdict(job.options),
        inputs=[asdict(source) for source in job.inputs],
        detector=_describe_model(job.detector) | _describe_runtimes(plan, FACE_TABLE, None),
        comparators=comparators,
        on_top={spec.name: _describe_model(spec) for spec in job.on_top},
        device=plan.config.device,
        precision=_summarize_precision(comparators),
        calibration=run.calibration if isinstance(run, CalibratedRun) else {},
        counts=_collect_counts(plan, label_counts),
        tables=plan.table_names,
        notes=list(plan.counts.notes),
        checksums=work_directory.compute_checksums(retained_names),
        models=quality_models,
        corrections=correction_counts,
    )


def _list_versions() -> dict[str, str]:
    """Return the versions of faceworth, of Python and of those of _LIBRARIES that are installed."""
    versions = {"faceworth": __version__, "python": platform.python_version()}
    for name in _LIBRARIES:
        for package in distributions(name=name):
            versions[name] = package.version
    return versions


def _collect_counts(plan: Plan, label_counts: LabelCounts) -> dict[str, Any]:
    counts: dict[str, Any] = {
        "images": plan.counts.image_count,
        "subjects": plan.counts.subject_count,
        "expected_references": plan.counts.expected_reference_count,
        "listed_references_of_absent_subjects": plan.counts.skipped_reference_count,
    }
    for column, values in _COUNTED_VALUES.items():
        counts[column] = {value: label_counts.row_counts[column, value] for value in values}
    variant_partitions = [partition for partition in plan.partitions if partition.kind is PartitionKind.VARIANTS]
    counts["variants"] = sum(partition.row_count for partition in variant_partitions)
    counts["parts"] = len(plan.partitions)
    return counts


def _summarize_precision(comparators: dict[str, dict[str, Any]]) -> str:
    """Return the precision that all `comparators` share, or `mixed`. Quality models alone run in float32."""
    precisions = {comparator["precision"] for comparator in comparators.values()}
    if not precisions:
        return "float32"
    return precisions.pop() if len(precisions) == 1 else "mixed"


def _describe_comparator(run: StageResult, spec: ModelSpec) -> dict[str, Any]:
    description = _describe_model(spec)
    description["dropout"] = spec.dropout
    description["width"] = run.dimensions[spec.name]
    description["preprocess"] = format_preprocessing(spec)
    description["has_serfiq"] = bool(spec.path) and spec.has_last_layer
    return description | _describe_runtimes(run.plan, spec.name, run.plan.config.get_precision(spec.name))


def _describe_quality_model(plan: Plan, spec: ModelSpec) -> dict[str, Any]:
    description = _describe_model(spec)
    description["preprocess"] = format_preprocessing(spec)
    return description | _describe_runtimes(plan, spec.name, "float32")


def format_preprocessing(spec: ModelSpec) -> str | None:
    """Return a model's `preprocess` in run.json, which is null for the default of its kind."""
    return None if spec.preprocessing is None else str(spec.preprocessing)


def _describe_model(spec: ModelSpec) -> dict[str, Any]:
    return {"kind": spec.kind, "sha256": spec.sha256}


def _describe_runtimes(plan: Plan, table: str, planned_precision: str | None) -> dict[str, Any]:
    """Return what computed the table's rows, joined by `+` if workers differed. The backend is null if unrecorded."""
    runtimes = open_embedding_store(plan).list_runtimes(table)
    backends = sorted({runtime.backend for runtime in runtimes})
    precisions = sorted({runtime.precision for runtime in runtimes})
    return {"backend": "+".join(backends) or None, "precision": "+".join(precisions) or planned_precision}
