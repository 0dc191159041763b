"""Checking, before a job is submitted, that Dataflow's workers can access its files."""

from collections.abc import Iterable
from dataclasses import dataclass

from faceworth import filesystem
from faceworth.schemas.errors import FaceworthError

_IMAGE_REMEDY = "pass -- --sdk_container_image=IMAGE, with a worker image (docker/Dockerfile) whose environment has"


@dataclass(frozen=True)
class WorkerStorage:
    """What a job's workers can access besides gs://."""

    reads_local_files: bool
    has_own_environment: bool  # A user's image; Beam's has neither s3fs nor the launcher's variables.

    def validate_paths(self, paths: Iterable[str]) -> None:
        """Raise FaceworthError, with the remedy, if the workers cannot access one of `paths`."""
        for path in paths:
            self._validate_path(path)
        if not self.has_own_environment and _accepts_requester_charges():
            raise FaceworthError(
                "Dataflow's workers do not inherit FSSPEC_GS_REQUESTER_PAYS. Copy the requester-pays files to your "
                f"own bucket and unset it, or {_IMAGE_REMEDY} that variable"
            )

    def _validate_path(self, path: str) -> None:
        if not filesystem.is_remote(path) and not self.reads_local_files:
            raise FaceworthError(f"Dataflow's workers cannot access {path}; it must be on gs://")
        if "s3://" in path and not self.has_own_environment:
            raise FaceworthError(
                f"Dataflow's workers have neither s3fs nor credentials for {path}. Copy it to gs://, or "
                f"{_IMAGE_REMEDY} the AWS credentials"
            )


def _accepts_requester_charges() -> bool:
    from fsspec.config import conf

    return any(conf.get(protocol, {}).get("requester_pays") for protocol in ("gs", "gcs"))
