"""Creating the contents of run.json."""

import platform
from dataclasses import asdict
from datetime import UTC, datetime
from importlib.metadata import distributions
from typing import Any

from faceworth import __version__
from faceworth.schemas.columns import BANDS, FLAGS, REFERENCE_ORIGINS, ROLES, STATUSES
from faceworth.schemas.job import FACE_TABLE, QUALITY_PREFIX, ModelSpec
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
    "missed_portrait": REFERENCE_ORIGINS,
}


def create_run_record(run: StageResult, label_counts: LabelCounts) -> Run:
    plan = run.plan
    job = run.job
    versions = {name: package.version for name in _LIBRARIES for package in distributions(name=name)}
    comparators = {
        spec.name: _describe_model(spec)
        | {"dropout": spec.dropout, "width": run.dimensions[spec.name]}
        | {
            "preprocess": spec.preprocessing and str(spec.preprocessing),
            "has_serfiq": bool(spec.path) and spec.has_last_layer,
        }
        | _describe_runtimes(plan, spec.name, plan.config.get_precision(spec.name))
        for spec in job.comparators
    }
    precisions = {comparator["precision"] for comparator in comparators.values()} or {"float32"}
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
        versions={"faceworth": __version__, "python": platform.python_version(), **versions},
        options=asdict(job.options),
        inputs=[asdict(source) for source in job.inputs],
        detector=_describe_model(job.detector) | _describe_runtimes(plan, FACE_TABLE, None),
        comparators=comparators,
        on_top={spec.name: _describe_model(spec) for spec in job.on_top},
        device=plan.config.device,
        precision=str(precisions.pop()) if len(precisions) == 1 else "mixed",
        calibration=run.calibration if isinstance(run, CalibratedRun) else {},
        counts={
            "images": plan.counts.image_count,
            "subjects": plan.counts.subject_count,
            "expected_references": plan.counts.expected_reference_count,
            "listed_references_of_absent_subjects": plan.counts.skipped_reference_count,
            **{
                column: {value: label_counts.row_counts[column, value] for value in values}
                for column, values in _COUNTED_VALUES.items()
            },
            "variants": sum(partition.row_count for partition in plan.partitions) - plan.counts.image_count,
            "parts": len(plan.partitions),
        },
        tables=plan.table_names,
        notes=list(plan.counts.notes),
        checksums=work_directory.compute_checksums(retained_names),
        corrections=correction_counts,
        models={
            spec.name.removeprefix(QUALITY_PREFIX): _describe_model(spec)
            | {"preprocess": spec.preprocessing and str(spec.preprocessing)}
            | _describe_runtimes(plan, spec.name, "float32")
            for spec in job.quality_models
        },
    )


def _describe_model(spec: ModelSpec) -> dict[str, Any]:
    return {"kind": spec.kind, "sha256": spec.sha256}


def _describe_runtimes(plan: Plan, table: str, planned_precision: str | None) -> dict[str, Any]:
    """Return what computed the table's rows, joined by `+` if workers differed. The backend is null if unrecorded."""
    runtimes = open_embedding_store(plan).list_runtimes(table)
    return {
        "backend": "+".join(sorted({runtime.backend for runtime in runtimes})) or None,
        "precision": "+".join(sorted({runtime.precision for runtime in runtimes})) or planned_precision,
    }
