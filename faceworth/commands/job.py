"""From a user's arguments to a Job that workers can run."""

import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from typing import Any

from faceworth import filesystem
from faceworth.commands.keywords import parse_options
from faceworth.inference.gpu.compatibility import validate_models_for_device
from faceworth.models.specs import requires_images, resolve_models
from faceworth.models.weights_staging import stage_weights
from faceworth.planning.alignment_checks import has_only_crops
from faceworth.readers.corrections import read_correction_rows
from faceworth.readers.inputs import detect_inputs, read_manifest_columns
from faceworth.readers.reference_list import ReferenceList
from faceworth.schemas.errors import FaceworthError, StorageError
from faceworth.schemas.job import Input, Job
from faceworth.schemas.options import JobOptions, PathLike
from faceworth.storage.calibration_run import CalibrationRun
from faceworth.storage.corrections import inherit_corrections
from faceworth.storage.labels import find_run
from faceworth.storage.ownership import lock_output_directory, validate_output_directory
from faceworth.storage.publishing import delete_failed_job_files, recover_interrupted_run
from faceworth.storage.work_directory import get_work_directory
from faceworth.storage.write_guard import OutputKind, resolve_links, validate_output_file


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
        job = _create_pcollection_job(parse_options([], out, options), dataset or "samples")
    elif dataset:
        raise FaceworthError("`dataset` applies only to a PCollection; name other inputs as NAME=INPUT")
    else:
        job = create_job(parse_options(inputs, out, options))
    return lock_and_stage_job(job)


def create_job(options: JobOptions) -> Job:
    """Return the job of `options`, after every check that needs no listing. The quick ones precede any download."""
    if not options.inputs:
        raise FaceworthError("no input was given")
    job = _create_unresolved_job(options, detect_inputs(options))
    manifests = () if job.has_images else job.inputs
    columns = [name for source in manifests for name in read_manifest_columns(source, options)]
    job = resolve_models(job, columns, has_only_crops=has_only_crops(job))
    validate_models_for_device(job)
    if job.calibration_directory:
        CalibrationRun(job.calibration_directory).validate_job(job)
    return job


@contextmanager
def lock_and_stage_job(job: Job) -> Iterator[Job]:
    """Lock the output directory, and copy into it the launcher's files that a cluster's workers need."""
    with lock_output_directory(job.output_directory, job.id):
        try:
            recover_interrupted_run(job.output_directory)
            job = inherit_corrections(job)
            if job.options.runner != "direct":
                job = _stage_launcher_files(job)
            yield job
        except Exception:
            with suppress(StorageError, OSError):
                delete_failed_job_files(job)
            raise


def _stage_launcher_files(job: Job) -> Job:
    """Copy the weights and the user's tables to the output directory, and return a job that reads the copies."""
    return replace(
        stage_weights(job),
        reference_list_path=_stage_file(job.reference_list_path, f"{job.work_directory}/reference-list"),
        corrections_path=_stage_file(job.corrections_path, f"{job.work_directory}/corrections-table"),
    )


def _stage_file(source_path: str | None, staged_path: str) -> str | None:
    if source_path is None:
        return None
    filesystem.copy_file(source_path, staged_path, private=True)
    return staged_path


def _create_pcollection_job(options: JobOptions, dataset: str) -> Job:
    job = _create_unresolved_job(options, (Input(dataset, filesystem.normalize_path("."), "manifest", ""),))
    if requires_images(options):
        job = resolve_models(job)
        validate_models_for_device(job)
    return job


def _create_unresolved_job(options: JobOptions, inputs: tuple[Input, ...]) -> Job:
    job_id = uuid.uuid4().hex[:12]
    job = Job(job_id, get_work_directory(options.out, job_id), options, inputs)
    _validate_output(job)
    if not job.has_labels:
        return job
    ReferenceList(job.label_options.reference_list)  # Raises if it is invalid
    if job.label_options.corrections:
        read_correction_rows(job.label_options.corrections)  # Likewise
    return replace(
        job, reference_list_path=job.label_options.reference_list, corrections_path=job.label_options.corrections
    )


def _validate_output(job: Job) -> None:
    """Raise FaceworthError if `job` would overwrite anything but its own earlier results."""
    directory = job.output_directory
    if job.calibration_directory and resolve_links(job.calibration_directory) == resolve_links(directory):
        raise FaceworthError(f"--out {directory} would replace the run of --calibration; choose another --out")
    validate_output_directory(directory)
    earlier_run = find_run(directory)
    if earlier_run and earlier_run.has_labels != job.has_labels:
        raise FaceworthError(
            f"--out {directory} contains {earlier_run.rows_directory}, which would be lost; choose another --out"
        )
    if job.writes_report:
        validate_output_file(f"{directory}/report.html", "the report", OutputKind.REPORT)
