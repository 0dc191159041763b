"""Running any Beam graph locally, on Flink or on Dataflow."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import apache_beam as beam

from faceworth.runners.beam_options import parse_beam_options
from faceworth.runners.errors import unwrap_worker_errors
from faceworth.schemas.hardware import CPU_WITHOUT_MODELS, Hardware
from faceworth.schemas.options import RunnerName, validate_device, validate_runner

__all__ = ["Hardware", "Runner", "create_runner", "run_graph"]


class Runner(Protocol):
    """Where a graph runs. Its constructor validates Beam's options and the requested hardware."""

    hardware: Hardware  # The requested hardware, completed for this runner

    def validate_paths(self, paths: Iterable[str]) -> None:
        """Raise FaceworthError if the workers evidently cannot access one of `paths`.

        A runner that cannot know this does not iterate `paths`, so a generator may read files to produce them.
        """

    def create_pipeline(self, job_name: str) -> AbstractContextManager[beam.Pipeline]:
        """Yield an empty pipeline. Its servers and staged files exist until the context exits."""

    def run_pipeline(self, pipeline: beam.Pipeline) -> bool:
        """Run `pipeline` to its end. Return False if Beam's --dry_run prevented its submission."""


def create_runner(name: RunnerName, beam_arguments: Sequence[str], hardware: Hardware = CPU_WITHOUT_MODELS) -> Runner:
    """Return the runner, and apply the storage options among `beam_arguments` to this process, as Beam does.

    Raises:
        FaceworthError: If an option is invalid, or the runner cannot provide `hardware`. Nothing is written.
    """
    validate_runner(name, hardware.gpu)
    validate_device(hardware.device)
    beam_options = parse_beam_options(beam_arguments, name)
    beam.io.filesystems.FileSystems.set_options(beam_options)
    match name:
        case "direct":
            from faceworth.runners.direct import DirectRunner

            return DirectRunner(beam_options, hardware)
        case "flink":
            from faceworth.runners.flink import FlinkRunner

            return FlinkRunner(beam_options, hardware)
        case "dataflow":
            from faceworth.runners.dataflow import DataflowRunner

            return DataflowRunner(beam_options, hardware)


def run_graph(runner: Runner, graph: beam.PTransform, job_name: str) -> bool:
    """Apply `graph` to a new pipeline and run it to its end.

    Args:
        runner: A result of `create_runner`.
        graph: A transform without an input.
        job_name: Lower-case letters, digits and hyphens. It must differ from those of other running jobs.

    Returns:
        False if Beam's --dry_run prevented the submission.

    Raises:
        FaceworthError: If the job fails. A worker's FaceworthError keeps its message.
    """
    with unwrap_worker_errors(), runner.create_pipeline(job_name) as pipeline:
        _ = pipeline | graph
        return runner.run_pipeline(pipeline)
