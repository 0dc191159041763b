"""Google Cloud Dataflow."""

import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import apache_beam as beam
from apache_beam.options.pipeline_options import (
    GoogleCloudOptions,
    PipelineOptions,
    SetupOptions,
    TestOptions,
    WorkerOptions,
)
from apache_beam.options.pipeline_options_validator import PipelineOptionsValidator

from faceworth.runners.beam_options import set_defaults
from faceworth.runners.dataflow_monitoring import MonitoredJob, show_job_messages
from faceworth.runners.dataflow_storage import WorkerStorage
from faceworth.runners.dataflow_workers import configure_workers
from faceworth.runners.errors import wait_for_job
from faceworth.runners.packaging import build_wheel, list_pinned_requirements
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.hardware import Hardware

_REQUIRED_OPTIONS = ("project", "region", "temp_location")


class DataflowRunner:
    """Submits a graph to Dataflow. Raises FaceworthError if a cloud option is missing or the hardware is invalid."""

    def __init__(self, beam_options: PipelineOptions, hardware: Hardware) -> None:
        self.beam_options = beam_options
        self._cloud_options = beam_options.view_as(GoogleCloudOptions)
        self._validate_cloud_options()
        self.hardware = configure_workers(beam_options, hardware)

    def validate_paths(self, paths: Iterable[str]) -> None:
        """Raise FaceworthError, with the remedy, if the workers lack the access to one of `paths`."""
        storage = WorkerStorage(reads_local_files=not self._reaches_service, has_own_environment=self._has_own_image)
        storage.validate_paths(paths)

    @contextmanager
    def create_pipeline(self, job_name: str) -> Iterator[beam.Pipeline]:
        """Yield a pipeline that installs this faceworth on its workers, unless they have their own image."""
        setup = self.beam_options.view_as(SetupOptions)
        set_defaults(self._cloud_options, job_name=f"faceworth-{job_name}")
        set_defaults(setup, sdk_location="container")
        with tempfile.TemporaryDirectory() as directory:
            if not (self._has_own_image or setup.setup_file):
                _stage_packages(setup, directory)
            try:
                pipeline = beam.Pipeline("DataflowRunner", self.beam_options)
            except ValueError as error:
                raise FaceworthError(" ".join(str(error).split())) from None
            yield pipeline

    def run_pipeline(self, pipeline: beam.Pipeline) -> bool:
        """Submit `pipeline` and wait for its end. Return False after Beam's --dry_run."""
        from google.api_core.exceptions import GoogleAPICallError

        try:
            result = pipeline.run()
        except GoogleAPICallError as error:
            raise FaceworthError(f"Dataflow rejected the job: {error}") from None
        if self._is_dry_run:
            return False
        cloud = self._cloud_options
        url = f"https://console.cloud.google.com/dataflow/jobs/{cloud.region}/{result.job_id()}?project={cloud.project}"
        print(f"Dataflow job: {url}", file=sys.stderr, flush=True)
        with show_job_messages():
            wait_for_job(MonitoredJob(result), "Dataflow")
        return True

    def _validate_cloud_options(self) -> None:
        missing_options = [f"--{name}" for name in _REQUIRED_OPTIONS if not getattr(self._cloud_options, name)]
        if missing_options:
            raise FaceworthError(f"--runner dataflow needs {', '.join(missing_options)}, after --")
        if not find_spec("apitools"):
            raise FaceworthError("--runner dataflow requires faceworth's gcp extra")
        if self._reaches_service and not self._cloud_options.temp_location.startswith("gs://"):
            raise FaceworthError("--temp_location must be a gs:// path")

    @property
    def _is_dry_run(self) -> bool:
        return self.beam_options.view_as(TestOptions).dry_run

    @property
    def _has_own_image(self) -> bool:
        return bool(self.beam_options.view_as(WorkerOptions).sdk_container_image)

    @property
    def _reaches_service(self) -> bool:
        """Whether real workers will run the job. On this condition Beam validates its own paths."""
        validator = PipelineOptionsValidator(self.beam_options, beam.runners.create_runner("DataflowRunner"))
        return validator.is_service_runner() and not self._is_dry_run


def _stage_packages(setup: SetupOptions, directory: str) -> None:
    """Write faceworth's wheel and its pinned requirements into `directory`, and add both to `setup`."""
    requirements_path = f"{directory}/requirements.txt"
    Path(requirements_path).write_text("\n".join(list_pinned_requirements()) + "\n")
    set_defaults(setup, requirements_file=requirements_path, requirements_cache="skip")
    user_packages = setup.extra_packages or []
    setup.extra_packages = [*user_packages, build_wheel(directory)]
