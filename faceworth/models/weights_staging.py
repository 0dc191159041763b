"""Copying weights from the launcher to workers on other machines, through the output directory."""

import os
from dataclasses import replace

from faceworth import filesystem
from faceworth.models.cache import get_cache_directory
from faceworth.models.file_hash import compute_sha256
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import Job, ModelSet, ModelSpec


def stage_weights(job: Job) -> Job:
    """Copy the job's local weights to `embeddings/weights`, and return the job with the new paths."""

    def stage_model(spec: ModelSpec) -> ModelSpec:
        if not spec.path or filesystem.is_remote(spec.path):
            return spec
        path = f"{job.output_directory}/embeddings/weights/{spec.sha256}"
        if not filesystem.is_file(path):
            filesystem.copy_file(spec.path, path, private=True)
        return replace(spec, path=path, source_path=spec.file_name)

    return replace(
        job,
        detector=stage_model(job.detector),
        comparators=tuple(stage_model(spec) for spec in job.comparators),
        quality_models=tuple(stage_model(spec) for spec in job.quality_models),
        on_top=tuple(stage_model(spec) for spec in job.on_top),
    )


def fetch_staged_weights(spec: ModelSpec) -> ModelSpec:
    """Return `spec` with a local path. Raises FaceworthError if that file does not have its SHA-256."""
    if not spec.path:
        return spec
    is_remote = filesystem.is_remote(spec.path)
    local_path = str(get_cache_directory() / spec.sha256) if is_remote else spec.path
    if not os.path.exists(local_path):
        filesystem.copy_file(spec.path, local_path)
    if compute_sha256(local_path) != spec.sha256:
        if is_remote:
            filesystem.delete_files([local_path])
        raise FaceworthError(f"{spec.path} changed during the run; rerun")
    return replace(spec, path=local_path, source_path=spec.file_name)


def fetch_staged_models(models: ModelSet) -> ModelSet:
    """Return `models` with a local path for each file. Raises FaceworthError if one has changed."""
    return ModelSet(
        fetch_staged_weights(models.detector),
        [fetch_staged_weights(spec) for spec in models.comparators],
        [fetch_staged_weights(spec) for spec in models.quality_models],
    )
