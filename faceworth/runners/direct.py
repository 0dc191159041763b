"""One machine, on FnApiRunner, which implements Beam's DirectRunner."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import apache_beam as beam
from apache_beam.options.pipeline_options import DirectOptions, PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from faceworth.inference.hardware import get_cpu_count, require_gpu_driver
from faceworth.runners.beam_options import set_defaults
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.hardware import Hardware

# The stages that decode images have their own threads, so Beam's serve only the other stages.
_MIN_THREAD_COUNT = 2  # One computes while the other reads or writes.
_MAX_THREAD_COUNT = 8  # Each thread has a partition in memory, and they share the GIL.
_CORES_PER_EXTRA_THREAD = 6


class DirectRunner:
    """Runs a graph in threads of this process. Raises FaceworthError if this machine cannot."""

    def __init__(self, beam_options: PipelineOptions, hardware: Hardware) -> None:
        if beam_options.view_as(DirectOptions).direct_running_mode != "in_memory":
            raise FaceworthError("remove --direct_running_mode: a local run already uses every core and GPU")
        if hardware.device == "cuda":
            require_gpu_driver()
        self.beam_options = beam_options
        self.hardware = hardware

    def validate_paths(self, paths: Iterable[str]) -> None:
        """Accept `paths`, because this process opens them."""

    @contextmanager
    def create_pipeline(self, job_name: str) -> Iterator[beam.Pipeline]:
        """Yield a pipeline that runs in threads of this process."""
        extra_thread_count = get_cpu_count() // _CORES_PER_EXTRA_THREAD
        thread_count = min(_MIN_THREAD_COUNT + extra_thread_count, _MAX_THREAD_COUNT)
        set_defaults(self.beam_options.view_as(DirectOptions), direct_num_workers=thread_count)
        # Beam's DirectRunner would first try to download the Prism runner.
        yield beam.Pipeline(FnApiRunner(), self.beam_options)

    def run_pipeline(self, pipeline: beam.Pipeline) -> bool:
        """Run `pipeline` to its end, and return True."""
        pipeline.run().wait_until_finish()
        return True
