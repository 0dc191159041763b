"""One machine, on FnApiRunner, which implements Beam's DirectRunner."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import apache_beam as beam
from apache_beam.options.pipeline_options import DirectOptions, PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from faceworth.inference.hardware import get_cpu_count, require_gpu_driver
from faceworth.runners.beam_options import set_defaults
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import Job
from faceworth.schemas.options import JobOptions


@dataclass(frozen=True)
class DirectRunner:
    beam_options: PipelineOptions

    def validate_options(self, options: JobOptions) -> JobOptions:
        """Return `options` if this machine can run them."""
        if self.beam_options.view_as(DirectOptions).direct_running_mode != "in_memory":
            raise FaceworthError("remove --direct_running_mode: a local run already uses every core and GPU")
        if options.device == "cuda":
            require_gpu_driver()
        return options

    def validate_job(self, job: Job) -> None:
        """Accept `job`, because this process reads its files."""

    @contextmanager
    def create_pipeline(self, job: Job) -> Iterator[beam.Pipeline]:
        """Yield a pipeline that runs in threads of this process."""
        # The embedding stage has its own threads, so these serve the other stages.
        set_defaults(self.beam_options.view_as(DirectOptions), direct_num_workers=min(2 + get_cpu_count() // 6, 8))
        # Beam's DirectRunner would first try to download the Prism runner.
        yield beam.Pipeline(FnApiRunner(), self.beam_options)

    def run_pipeline(self, pipeline: beam.Pipeline) -> bool:
        """Run `pipeline` to its end."""
        pipeline.run().wait_until_finish()
        return True
