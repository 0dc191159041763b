"""faceworth label"""

import tempfile
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import pyarrow as pa

from faceworth.commands.job import create_job, lock_and_stage_job
from faceworth.commands.keywords import parse_options
from faceworth.commands.unchanged_run import find_unchanged_run
from faceworth.pipelines.label import LabelFaces
from faceworth.pipelines.score import ScoreFaces
from faceworth.planning.corrections.application import correct_samples_serially
from faceworth.planning.sample_summaries import (
    KEY_RANGE_COUNT,
    ListedSamples,
    collect_summaries,
    merge_key_range,
    summarize_partition,
)
from faceworth.readers.inputs import split_inputs
from faceworth.readers.listing import SampleLister
from faceworth.runners import run_graph
from faceworth.runners.errors import unwrap_worker_errors
from faceworth.runners.jobs import apply_hardware, create_job_runner, iter_manifest_uris
from faceworth.runners.progress_bar import show_progress_bar
from faceworth.schemas.job import Job, Partition, PathRange
from faceworth.schemas.options import JobOptions, PathLike
from faceworth.schemas.run import Run
from faceworth.schemas.skipped_files import SkippedFiles
from faceworth.schemas.stages import Plan
from faceworth.storage.corrections import inherit_corrections
from faceworth.storage.labels import read_run
from faceworth.storage.listing_files import plan_partitions, write_listing_files
from faceworth.storage.partitions import split_into_partitions, write_samples
from faceworth.storage.publishing import delete_temporary_files
from faceworth.transforms.list_images import run_partition_task
from faceworth.transforms.plan import validate_and_plan


def label(
    inputs: Any, out: PathLike, *, beam_options: Sequence[str] = (), show_progress: bool = True, **options: Any
) -> Run:
    """Label images or embeddings. With an existing `out`, compute only what has changed.

    Args:
        inputs: A path, a list of paths, or a mapping from data set names to paths.
        out: The output directory.
        beam_options: Beam's own command-line options, such as `["--flink_master=host:8081"]`.
        show_progress: Whether to show a progress bar on stderr.
        **options: Fields of `Options`. A repeatable option takes one value, a list or a mapping.

    Returns:
        The run's run.json.

    Raises:
        FaceworthError: If an option or an input is invalid, or the job fails. Earlier results in `out` remain.
    """
    return run_job(parse_options(inputs, out, options), beam_options, show_progress) or read_run(out)


def run_job(options: JobOptions, beam_options: Sequence[str], show_progress: bool) -> Run | None:
    """Run the graph to its end. Return None if Beam's own --dry_run prevented its submission."""
    with unwrap_worker_errors():
        runner = create_job_runner(options, beam_options)
        with lock_and_stage_job(create_job(apply_hardware(options, runner.hardware))) as job:
            unchanged_run = find_unchanged_run(job)
            if unchanged_run is not None:
                delete_temporary_files(job, unchanged_run)
                return unchanged_run
            runner.validate_paths(iter_manifest_uris(job))
            graph = LabelFaces(job) if job.has_labels else ScoreFaces(job)
            progress_bar = show_progress_bar(job) if show_progress else nullcontext()
            with progress_bar:
                was_submitted = run_graph(runner, graph, job.id)
    return read_run(options.out) if was_submitted else None


def plan_job(options: JobOptions, beam_options: Sequence[str]) -> Plan:
    """Return the plan for `--dry-run`. It lists and validates on this machine, and writes no output."""
    with unwrap_worker_errors(), tempfile.TemporaryDirectory() as work_directory:
        runner = create_job_runner(options, beam_options)
        job = create_job(apply_hardware(options, runner.hardware))
        runner.validate_paths(iter_manifest_uris(job))
        # The device of a cluster's workers cannot be checked from here.
        options = job.options if options.runner == "direct" else replace(job.options, device="cpu", gpu=None)
        job = replace(inherit_corrections(job), work_directory=work_directory, options=options)
        return validate_and_plan(job, _list_samples_serially(job))


def _list_samples_serially(job: Job) -> ListedSamples:
    """Do the work of the listing's tasks in one thread, without storing given embeddings."""
    lister = SampleLister(job)
    partitions = []
    skipped_files = []
    for split in split_inputs(job):
        skipped = SkippedFiles()
        partitions += _write_partitions(job, split.index, lister.list_samples(split, PathRange(), skipped))
        skipped_files.append((split.source.dataset, skipped))
    correct_samples_serially(job, partitions)
    summaries = [summarize_partition(partition, job) for partition in partitions]
    names = [summary.partition.name for summary in summaries]
    key_ranges = [merge_key_range(job, index, names) for index in range(KEY_RANGE_COUNT)] if names else []
    return collect_summaries(job, summaries, key_ranges, skipped_files)


def _write_partitions(job: Job, split_index: int, tables: Iterable[pa.Table]) -> list[Partition]:
    if not job.has_images:
        return [write_samples(job, name, samples) for name, samples in split_into_partitions(split_index, tables)]
    files = list(write_listing_files(job, str(split_index), tables))
    return [run_partition_task(task, job) for task in plan_partitions(split_index, files)]
