"""faceworth export, in the formats that have crops"""

import uuid
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

from faceworth import filesystem
from faceworth.exporting import steps
from faceworth.exporting.job import ExportJob
from faceworth.exporting.summary import ExportSummary
from faceworth.readers.crops import list_crop_parts
from faceworth.readers.row_selection import RowSelection
from faceworth.schemas.options import ExportFormat, PathLike
from faceworth.storage.label_parts import LabelPart, iter_sample_uris
from faceworth.storage.labels import read_run
from faceworth.storage.write_guard import validate_outside_inputs, validate_outside_runs

if TYPE_CHECKING:
    from faceworth.runners import Runner


def export_crops(
    out: PathLike, export_format: ExportFormat, selection: RowSelection, directory: str, runner: "Runner | None"
) -> ExportSummary | None:
    """Write or resume the export in `directory`, on `runner` or else in this process.

    Returns:
        What was written, or None if Beam's own --dry_run prevented the job's submission.
    """
    run = read_run(out)
    validate_outside_runs(directory, "--out")
    validate_outside_inputs(directory, "--out", run)
    parts = list_crop_parts(out)
    if runner:
        runner.validate_paths(chain([filesystem.normalize_path(out), directory], iter_sample_uris(parts)))
    job = steps.create_export_job(run, export_format, selection, directory)
    with job.work_directory.acquire():
        if runner is None:
            steps.export_in_process(job, parts)
            was_submitted = True
        else:
            was_submitted = _run_export_graph(job, parts, runner)
    # The lock is released first, because NFS and Windows cannot delete a directory with an open file.
    if not was_submitted:
        job.work_directory.delete_if_unused()
        return None
    summary = steps.read_summary(job)
    job.work_directory.delete()
    return summary


def _run_export_graph(job: ExportJob, parts: Sequence[LabelPart], runner: "Runner") -> bool:
    """Return False if Beam's own --dry_run prevented the submission."""
    from faceworth.pipelines.export import ExportCrops
    from faceworth.runners import run_graph
    from faceworth.runners.progress_bar import show_task_progress

    job_name = f"export-{uuid.uuid4().hex[:12]}"
    with show_task_progress(partial(steps.read_shard_progress, job), "Exporting", " shards"):
        return run_graph(runner, ExportCrops(job, parts), job_name)
