"""Checking, before a job is submitted, that Dataflow's workers can read its files."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import islice

from faceworth import filesystem
from faceworth.readers.inputs import list_shards
from faceworth.readers.listing import SampleLister
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import InputSplit, Job, PathRange
from faceworth.schemas.options import JobOptions, Options

_IMAGE_REMEDY = "pass -- --sdk_container_image=IMAGE, with a worker image (docker/Dockerfile) whose environment has"


@dataclass(frozen=True)
class WorkerStorage:
    """What a job's workers can read besides gs://. Its methods raise FaceworthError with the remedy."""

    reads_local_files: bool
    has_own_environment: bool  # A user's image; Beam's has neither s3fs nor the launcher's variables.

    def validate_options(self, options: JobOptions) -> None:
        """Check the paths in `options`. The launcher copies local models and lists to the output directory."""
        paths = [*options.inputs, options.out]
        if isinstance(options, Options) and options.calibration:
            paths.append(options.calibration)
        for path in paths:
            self._validate_path(path)
        for text in _list_strings(options):
            if filesystem.is_remote(text):
                self._validate_path(text)
        if not self.has_own_environment and _accepts_requester_charges():
            raise FaceworthError(
                "Dataflow's workers do not inherit FSSPEC_GS_REQUESTER_PAYS. Copy the requester-pays files to your "
                f"own bucket and unset it, or {_IMAGE_REMEDY} that variable"
            )

    def validate_manifests(self, job: Job) -> None:
        """Check the images in the first rows of each manifest, which may be on other storage than the manifest."""
        lister = SampleLister(job)
        for source in job.inputs:
            if source.kind == "manifest":
                tables = lister.list_samples(InputSplit(0, source, list_shards(source)[0]), PathRange())
                for samples in islice(tables, 1):
                    for uri in samples["uri"].drop_null().to_pylist():
                        self._validate_path(uri)

    def _validate_path(self, path: str) -> None:
        if not filesystem.is_remote(path) and not self.reads_local_files:
            raise FaceworthError(f"Dataflow's workers cannot read {path}; copy it to gs://")
        if "s3://" in path and not self.has_own_environment:
            raise FaceworthError(
                f"Dataflow's workers have neither s3fs nor credentials for {path}. Copy it to gs://, or "
                f"{_IMAGE_REMEDY} the AWS credentials"
            )


def _list_strings(options: JobOptions) -> Iterator[str]:
    for value in asdict(options).values():
        yield from map(str, value if isinstance(value, list) else [value])


def _accepts_requester_charges() -> bool:
    from fsspec.config import conf

    return any(conf.get(protocol, {}).get("requester_pays") for protocol in ("gs", "gcs"))
