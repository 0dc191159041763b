"""Recognising a local rerun on large directories that has nothing to do, without building the graph."""

from dataclasses import asdict

import pyarrow as pa

from faceworth import filesystem
from faceworth.inference.hardware import get_cpu_count
from faceworth.planning.plan import create_plan
from faceworth.readers.directory_digests import has_only_directories, scan_directories
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import Job
from faceworth.schemas.run import FORMAT_VERSION, Run
from faceworth.schemas.stages import InputCounts
from faceworth.storage.labels import find_run
from faceworth.storage.partitions import read_published_partitions

_MIN_IMAGE_COUNT = 100_000  # With fewer, the graph finds the same as quickly as the scan's processes start.


def find_unchanged_run(job: Job) -> Run | None:
    """Return the published run if it is the complete result of `job`. With None, the graph must decide."""
    run = find_run(job.output_directory)
    if run is None or not _is_worth_scanning(job, run):
        return None
    try:
        partitions = read_published_partitions(job.output_directory, run)
    except FaceworthError:
        return None
    # The same files give the same partitions. The plan's other fields do not decide whether it is up to date.
    counts = InputCounts(run.counts["images"], run.counts["subjects"], 0, 0)
    plan = create_plan(job, partitions, counts, pa.schema([]), scan_directories(job, get_cpu_count()))
    return run if plan.is_up_to_date else None


def _is_worth_scanning(job: Job, run: Run) -> bool:
    is_local = job.options.runner == "direct" and not any(filesystem.is_remote(source.path) for source in job.inputs)
    has_same_options = asdict(job.options) == {**run.options, "allow_removal": job.options.allow_removal}
    return (
        is_local
        and has_only_directories(job)
        and has_same_options
        and run.format_version == FORMAT_VERSION
        and run.counts["images"] >= _MIN_IMAGE_COUNT
    )
