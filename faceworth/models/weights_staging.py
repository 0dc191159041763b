"""Copying weights from the launcher to workers on other machines, through the output directory."""

import os
from dataclasses import replace

from faceworth import filesystem
from faceworth.models.cache import get_cache_directory
from faceworth.models.weights import compute_sha256
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import Job, ModelSpec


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
        comparators=tuple(map(stage_model, job.comparators)),
        on_top=tuple(map(stage_model, job.on_top)),
    )


def fetch_staged_weights(spec: ModelSpec) -> ModelSpec:
    """Return `spec` with a local path. Raises FaceworthError if that file does not have its SHA-256."""
    if not spec.path:
        return spec
    path = str(get_cache_directory() / spec.sha256) if filesystem.is_remote(spec.path) else spec.path
    if not os.path.exists(path):
        filesystem.copy_file(spec.path, path)
    if compute_sha256(path) != spec.sha256:
        filesystem.delete_files([path] if path != spec.path else [])
        raise FaceworthError(f"{spec.path} changed during the run; rerun")
    return replace(spec, path=path, source_path=spec.file_name)
