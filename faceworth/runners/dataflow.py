"""Google Cloud Dataflow."""

import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import apache_beam as beam
from apache_beam.options.pipeline_options import (
    DebugOptions,
    GoogleCloudOptions,
    PipelineOptions,
    SetupOptions,
    StandardOptions,
    TestOptions,
    WorkerOptions,
)
from apache_beam.options.pipeline_options_validator import PipelineOptionsValidator

from faceworth.runners.accelerators import format_accelerator, parse_accelerator
from faceworth.runners.beam_options import set_defaults
from faceworth.runners.dataflow_monitoring import MonitoredJob, show_job_messages
from faceworth.runners.dataflow_storage import WorkerStorage
from faceworth.runners.errors import wait_for_job
from faceworth.runners.packaging import build_wheel, list_pinned_requirements
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import Job
from faceworth.schemas.options import JobOptions

_CPU_MACHINE_TYPE = "c3d-standard-8"  # Has bfloat16 instructions
_MIN_MEMORY_HINT = "min_ram=16GB"
_THREADS_PER_GPU = 3  # So that the GPU has work while a thread waits for the last blocks of its bundle


@dataclass(frozen=True)
class DataflowRunner:
    beam_options: PipelineOptions

    def validate_options(self, options: JobOptions) -> JobOptions:
        """Check the cloud options and the paths, and return `options` with the GPU as Dataflow takes it."""
        cloud = self.beam_options.view_as(GoogleCloudOptions)
        missing = [f"--{name}" for name in ("project", "region", "temp_location") if not getattr(cloud, name)]
        if missing:
            raise FaceworthError(f"--runner dataflow needs {', '.join(missing)}, after --")
        if not find_spec("apitools"):
            raise FaceworthError("--runner dataflow requires faceworth's gcp extra")
        if self._reaches_service and not cloud.temp_location.startswith("gs://"):
            raise FaceworthError("--temp_location must be a gs:// path")
        self._worker_storage.validate_options(options)
        return self._configure_workers(options)

    def validate_job(self, job: Job) -> None:
        """Check that the workers can read the images that the manifests of `job` begin with."""
        self._worker_storage.validate_manifests(job)

    @contextmanager
    def create_pipeline(self, job: Job) -> Iterator[beam.Pipeline]:
        """Yield a pipeline that installs this faceworth on its workers, unless they have their own image."""
        self.validate_job(job)
        setup = self.beam_options.view_as(SetupOptions)
        set_defaults(self.beam_options.view_as(GoogleCloudOptions), job_name=f"faceworth-{job.id}")
        set_defaults(setup, sdk_location="container")
        with tempfile.TemporaryDirectory() as directory:
            if not (self.beam_options.view_as(WorkerOptions).sdk_container_image or setup.setup_file):
                Path(directory, "requirements.txt").write_text("\n".join(list_pinned_requirements()) + "\n")
                set_defaults(setup, requirements_file=f"{directory}/requirements.txt", requirements_cache="skip")
                setup.extra_packages = [*(setup.extra_packages or []), build_wheel(directory)]
            try:
                pipeline = beam.Pipeline("DataflowRunner", self.beam_options)
            except ValueError as error:
                raise FaceworthError(" ".join(str(error).split())) from None
            yield pipeline

    def run_pipeline(self, pipeline: beam.Pipeline) -> bool:
        """Submit `pipeline` and wait for it. Return False after Beam's --dry_run."""
        from google.api_core.exceptions import GoogleAPICallError

        try:
            result = pipeline.run()
        except GoogleAPICallError as error:
            raise FaceworthError(f"Dataflow rejected the job: {error}") from None
        if self._is_dry_run:
            return False
        cloud = self.beam_options.view_as(GoogleCloudOptions)
        url = f"https://console.cloud.google.com/dataflow/jobs/{cloud.region}/{result.job_id()}?project={cloud.project}"
        print(f"Dataflow job: {url}", file=sys.stderr, flush=True)
        with show_job_messages():
            wait_for_job(MonitoredJob(result), "Dataflow")
        return True

    @property
    def _is_dry_run(self) -> bool:
        return self.beam_options.view_as(TestOptions).dry_run

    @property
    def _reaches_service(self) -> bool:
        """Whether real workers will run the job. On this condition Beam validates its own paths."""
        validator = PipelineOptionsValidator(self.beam_options, beam.runners.create_runner("DataflowRunner"))
        return validator.is_service_runner() and not self._is_dry_run

    @property
    def _worker_storage(self) -> WorkerStorage:
        has_own_image = bool(self.beam_options.view_as(WorkerOptions).sdk_container_image)
        return WorkerStorage(reads_local_files=not self._reaches_service, has_own_environment=has_own_image)

    def _configure_workers(self, options: JobOptions) -> JobOptions:
        """With GPUs, return `options` with `gpu` as a resource hint, or as a bare type if every step has them."""
        views = GoogleCloudOptions, WorkerOptions, DebugOptions, StandardOptions
        cloud, workers, debug, standard = map(self.beam_options.view_as, views)
        service_options = cloud.dataflow_service_options or []
        hints = standard.resource_hints
        all_options = [*service_options, *(debug.experiments or []), *hints]
        if any(option.startswith("use_nvidia_mps") for option in all_options):
            raise FaceworthError("remove use_nvidia_mps: one process drives all GPUs of a worker")
        given = [option.partition("=")[2] for option in all_options if re.match(r"(worker_)?accelerator=", option)]
        text = given[0] if given else options.gpu
        if options.device == ("cpu" if text else "cuda"):
            raise FaceworthError("--gpu contradicts --device cpu" if text else "--device cuda needs --gpu TYPE")
        # Otherwise each vCPU would have a process with its own copy of the models.
        debug.add_experiment("no_use_multiple_sdk_containers")
        set_defaults(workers, disk_size_gb=100)
        if not text:
            set_defaults(workers, machine_type=_CPU_MACHINE_TYPE)
            set_defaults(debug, number_of_worker_harness_threads=_THREADS_PER_GPU)
            return options

        accelerator = parse_accelerator(text, workers.machine_type)
        set_defaults(debug, number_of_worker_harness_threads=_THREADS_PER_GPU * int(accelerator["count"]))
        # Right fitting does not support FlexRS, and `provisioning_model` is an option of worker_accelerator.
        if not (given or cloud.flexrs_goal or "provisioning_model" in accelerator):
            workers.machine_type = None  # It is in the hint. The other steps get theirs from their memory.
            if not any("min_ram" in hint for hint in hints):
                standard.resource_hints = [*hints, _MIN_MEMORY_HINT]
            return replace(options, device="cuda", gpu=format_accelerator(accelerator))
        workers.machine_type = accelerator.pop("machine_type", None)
        if not given:
            cloud.dataflow_service_options = [*service_options, f"worker_accelerator={format_accelerator(accelerator)}"]
        return replace(options, device="cuda", gpu=accelerator["type"])
