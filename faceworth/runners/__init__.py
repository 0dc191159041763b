"""Each runner's options and staging."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import apache_beam as beam

from faceworth.runners.beam_options import parse_beam_options
from faceworth.schemas.job import Job
from faceworth.schemas.options import JobOptions, RunnerName


class Runner(Protocol):
    """Where a job's graph runs."""

    def validate_options(self, options: JobOptions) -> JobOptions:
        """Return `options`, completed for this runner, or raise FaceworthError. Nothing is written."""

    def validate_job(self, job: Job) -> None:
        """Raise FaceworthError if the workers evidently cannot read the inputs of `job`. Nothing is written."""

    def create_pipeline(self, job: Job) -> AbstractContextManager[beam.Pipeline]:
        """Yield an empty pipeline. Its servers and staged files exist until the context exits."""

    def run_pipeline(self, pipeline: beam.Pipeline) -> bool:
        """Run `pipeline` to its end. Return False if Beam's --dry_run prevented its submission."""


def create_runner(name: RunnerName, beam_arguments: Sequence[str]) -> Runner:
    """Return the runner, and apply the storage options among `beam_arguments` to this process, as Beam does."""
    beam_options = parse_beam_options(beam_arguments, name)
    beam.io.filesystems.FileSystems.set_options(beam_options)
    match name:
        case "direct":
            from faceworth.runners.direct import DirectRunner

            return DirectRunner(beam_options)
        case "flink":
            from faceworth.runners.flink import FlinkRunner

            return FlinkRunner(beam_options)
        case "dataflow":
            from faceworth.runners.dataflow import DataflowRunner

            return DataflowRunner(beam_options)
