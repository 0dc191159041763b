"""From a user's arguments to a Job that workers can run."""

import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from typing import Any

from faceworth import filesystem
from faceworth.inference.gpu.compatibility import validate_models_for_device
from faceworth.models.specs import requires_images, resolve_models
from faceworth.models.weights_staging import stage_weights
from faceworth.planning.alignment import has_aligned_size
from faceworth.readers.inputs import detect_inputs, read_manifest_columns
from faceworth.readers.recordio import sample_records
from faceworth.readers.reference_list import ReferenceList
from faceworth.schemas.errors import FaceworthError, StorageError
from faceworth.schemas.job import Input, Job
from faceworth.schemas.options import Options, PathLike
from faceworth.storage.calibration_run import CalibrationRun
from faceworth.storage.labels import find_run
from faceworth.storage.ownership import lock_output_directory, validate_output_directory
from faceworth.storage.publishing import delete_failed_job_files, recover_interrupted_run
from faceworth.storage.work_directory import get_work_directory
from faceworth.storage.write_guard import OutputKind, resolve_links, validate_output_file

_REPEATABLE_OPTIONS = ("inputs", "references", "comparators", "preprocess", "dropout", "on_top", "models", "slices")
_PATH_OPTIONS = ("out", "reference_list", "calibration")


def open_job(inputs: Any, out: PathLike, *, dataset: str | None = None, **options: Any) -> AbstractContextManager[Job]:
    """Create a job for `LabelFaces` in your own pipeline, which must run within the `with` block.

    Args:
        inputs: As for `label`, or None if the samples come from a PCollection.
        out: The output directory. It is locked until the `with` block ends.
        dataset: The `dataset` name of a PCollection's samples. The default is `samples`.
        **options: Fields of `Options`. For a cluster, set `runner`, so that the weights are copied to `out`.

    Returns:
        A context manager that yields the job.

    Raises:
        FaceworthError: If an option, an input or a model file is invalid, or another run has locked `out`.
    """
    if inputs is None:
        return lock_and_stage_job(_create_pcollection_job(parse_options([], out, options), dataset or "samples"))
    if dataset:
        raise FaceworthError("`dataset` applies only to a PCollection; name other inputs as NAME=INPUT")
    return lock_and_stage_job(create_job(parse_options(inputs, out, options)))


def parse_options(inputs: Any, output_directory: PathLike, keywords: Mapping[str, Any]) -> Options:
    """Where the command line repeats an option, `keywords` has one value, a list or a mapping of names."""
    values = {**keywords, "inputs": inputs, "out": output_directory}
    for name, value in values.items():
        if name in _REPEATABLE_OPTIONS and isinstance(value, Mapping):
            values[name] = [f"{key}={item}" if item else key for key, item in value.items()]
        elif name in _REPEATABLE_OPTIONS:
            values[name] = list(map(str, [value] if isinstance(value, str | os.PathLike) else value or []))
        elif name in _PATH_OPTIONS and value is not None:
            values[name] = filesystem.normalize_path(value)
        elif isinstance(value, os.PathLike):
            values[name] = os.fspath(value)
    return Options(**values)


def create_job(options: Options) -> Job:
    """Run every check that needs no listing, the quick ones before any download."""
    if not options.inputs:
        raise FaceworthError("no input was given")
    job = _create_unresolved_job(options, detect_inputs(options))
    manifests = () if job.has_images else job.inputs
    columns = [name for source in manifests for name in read_manifest_columns(source, options)]
    has_only_crops = options.aligned != "no" and all(map(_has_only_crops, job.inputs))
    job = resolve_models(job, columns, has_only_crops=has_only_crops)
    validate_models_for_device(job)
    if options.calibration:
        CalibrationRun(options.calibration).validate_job(job)
    return job


@contextmanager
def lock_and_stage_job(job: Job) -> Iterator[Job]:
    """Lock the output directory, and copy into it the launcher's files that a cluster's workers need."""
    with lock_output_directory(job.output_directory, job.id):
        try:
            recover_interrupted_run(job.output_directory)
            if job.options.runner != "direct":
                job = stage_weights(job)
                if job.reference_list_path:
                    filesystem.copy_file(job.reference_list_path, f"{job.work_directory}/reference-list", private=True)
                    job = replace(job, reference_list_path=f"{job.work_directory}/reference-list")
            yield job
        except Exception:
            with suppress(StorageError, OSError):
                delete_failed_job_files(job)
            raise


def _has_only_crops(source: Input) -> bool:
    return source.kind == "pairs" or (source.kind == "recordio" and has_aligned_size(sample_records(source.path)))


def _create_pcollection_job(options: Options, dataset: str) -> Job:
    job = _create_unresolved_job(options, (Input(dataset, filesystem.normalize_path("."), "manifest", ""),))
    if requires_images(options):
        job = resolve_models(job)
        validate_models_for_device(job)
    return job


def _create_unresolved_job(options: Options, inputs: tuple[Input, ...]) -> Job:
    if options.calibration and resolve_links(options.calibration) == resolve_links(options.out):
        raise FaceworthError(f"--out {options.out} would replace the run of --calibration; choose another --out")
    validate_output_directory(options.out)
    if (run := find_run(options.out)) and run.has_labels != (options.command == "label"):
        raise FaceworthError(
            f"--out {options.out} contains {run.rows_directory}, which would be lost; choose another --out"
        )
    if options.report:
        validate_output_file(f"{options.out}/report.html", "the report", OutputKind.REPORT)
    ReferenceList(options.reference_list)  # Raises if it is invalid
    job_id = uuid.uuid4().hex[:12]
    return Job(job_id, get_work_directory(options.out, job_id), options, inputs, options.reference_list)
