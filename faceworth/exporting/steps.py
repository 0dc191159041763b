"""The steps of an export of crops, which `export_in_process` and the Beam graph both call.

scan_part      for each label file: count the selected rows
plan_shards    once: divide the rows into shards
write_shard    for each shard: crop and write
finish_export  once: write the lists or the index
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

import pyarrow as pa
from tqdm.auto import tqdm

from faceworth import __version__, filesystem
from faceworth.exporting.exporter import Exporter
from faceworth.exporting.imagefolder import ImageFolderExporter
from faceworth.exporting.job import ROWS_PER_SHARD, ExportJob, RowRange, Shard
from faceworth.exporting.sdd_fiqa import SddFiqaExporter
from faceworth.exporting.shard_writer import ProgressCallback, ShardWriter
from faceworth.exporting.subjects import SubjectScan
from faceworth.exporting.summary import ExportSummary
from faceworth.exporting.webdataset import WebDatasetExporter
from faceworth.exporting.work_directory import ExportWorkDirectory
from faceworth.filesystem.prefetch import prefetch
from faceworth.readers.crops import read_crop_rows
from faceworth.readers.row_selection import RowSelection
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.options import ExportFormat
from faceworth.schemas.run import Run
from faceworth.storage.label_parts import LabelPart
from faceworth.storage.labels import has_value

_EXPORTER_TYPES: dict[str, type[Exporter]] = {
    "sdd-fiqa": SddFiqaExporter,
    "webdataset": WebDatasetExporter,
    "imagefolder": ImageFolderExporter,
}
# In the work directory
_PLAN_FILE = "plan.json"
_SUMMARY_FILE = "summary.json"
_SHARDS_DIRECTORY = "shards"


class PartCounts(NamedTuple):
    """The number of selected rows of one label file, by split."""

    part: LabelPart
    row_counts: Counter[str]


@dataclass
class LabelScan:
    """What `plan_shards` needs to know of some label files."""

    part_counts: list[PartCounts] = field(default_factory=list)
    subjects: SubjectScan = field(default_factory=SubjectScan)

    def update(self, other: "LabelScan") -> None:
        """Add the scan of other label files. Their order does not affect the plan."""
        self.part_counts += other.part_counts
        self.subjects.update(other.subjects)


def create_export_job(run: Run, export_format: ExportFormat, selection: RowSelection, directory: str) -> ExportJob:
    """Return the job that exports `run` to `directory`. Nothing is written."""
    settings = {"faceworth": __version__, "run": run.id, "format": export_format, **asdict(selection)}
    settings = json.loads(json.dumps(settings, default=float))  # A NumPy number becomes the value that is stored.
    return ExportJob(export_format, selection, directory, ExportWorkDirectory(directory, settings))


def export_in_process(job: ExportJob, parts: Sequence[LabelPart]) -> None:
    """Run all steps in this process. Each shard uses every core."""
    scan = LabelScan()
    for part in parts:
        scan.update(scan_part(part, job))
    shards = plan_shards(scan, job)
    row_count = sum(shard.row_count for shard in shards)
    completed_count = 0
    with tqdm(desc="Cropping", total=row_count, unit=" images", leave=False, disable=None) as bar:
        for shard in shards:
            write_shard(shard, job, bar.update)
            completed_count += shard.row_count
            bar.update(completed_count - bar.n)  # The files that existed
    finish_export(job, shards)


def scan_part(part: LabelPart, job: ExportJob) -> LabelScan:
    """Count the rows that the export selects from `part`."""
    exporter = _create_exporter(job)
    rows = exporter.select_rows(read_crop_rows(part))
    counts = PartCounts(part, Counter(rows["split"].to_pylist()))
    return LabelScan([counts], exporter.scan_subjects(part, rows))


def plan_shards(scan: LabelScan, job: ExportJob) -> list[Shard]:
    """Return the shards of the export, from the scan of all label files."""
    job.work_directory.assert_owner()
    exporter = _create_exporter(job)
    exporter.prepare_shards(scan.subjects)
    part_counts = sorted(scan.part_counts, key=lambda counts: counts.part.path)  # In input order
    shards: list[Shard] = []
    for split in exporter.list_shard_splits():
        for index, ranges in enumerate(_divide_rows(part_counts, split)):
            shards.append(Shard(split, index, index * ROWS_PER_SHARD, tuple(ranges)))
    job.work_directory.write_json(_PLAN_FILE, {"shard_count": len(shards)})
    return shards


def _ignore_progress(_image_count: int) -> None:
    pass


def write_shard(shard: Shard, job: ExportJob, on_progress: ProgressCallback = _ignore_progress) -> Shard:
    """Write those files of `shard` that do not exist yet, and return it.

    Raises:
        FaceworthError: If an image has changed, a file cannot be written, or the export was deleted.
    """
    exporter = _create_exporter(job)
    tables = []
    for row_range in shard.ranges:
        rows = exporter.select_rows(read_crop_rows(row_range.part))
        if shard.split:
            rows = rows.filter(has_value(rows, "split", shard.split))
        tables.append(rows.slice(row_range.offset, row_range.row_count))
    shard_table = exporter.write_shard(shard, pa.concat_tables(tables), ShardWriter(job, on_progress))
    job.work_directory.assert_owner()
    job.work_directory.write_table(_get_table_name(shard), shard_table)
    return shard


def finish_export(job: ExportJob, shards: Iterable[Shard]) -> None:
    """Write the files that describe all of `shards`, which may be in any order, and store the summary."""
    work_directory = job.work_directory
    work_directory.assert_owner()
    ordered_shards = sorted(shards, key=lambda shard: shard.first_row_index)
    table_names = [_get_table_name(shard) for shard in ordered_shards]
    shard_tables = prefetch(work_directory.read_table, table_names, filesystem.get_io_concurrency(job.directory))
    summary = _create_exporter(job).write_index(shard_tables)
    work_directory.delete_temporary_files()
    work_directory.write_json(_SUMMARY_FILE, asdict(summary))


def read_summary(job: ExportJob) -> ExportSummary:
    """Return the summary that `finish_export` has stored. Raises FaceworthError if there is none."""
    values = job.work_directory.read_json(_SUMMARY_FILE)
    if values is None:
        raise FaceworthError(f"the job ended without completing {job.directory}; do its workers share that path?")
    return ExportSummary(**values)


def read_shard_progress(job: ExportJob) -> tuple[int, int] | None:
    """Return the numbers of written and of planned shards, or None before they are planned."""
    plan = job.work_directory.read_json(_PLAN_FILE)
    if plan is None:
        return None
    return job.work_directory.count_files(_SHARDS_DIRECTORY), plan["shard_count"]


def _create_exporter(job: ExportJob) -> Exporter:
    return _EXPORTER_TYPES[job.format](job)


def _get_table_name(shard: Shard) -> str:
    return f"{_SHARDS_DIRECTORY}/{shard.name}"


def _divide_rows(part_counts: Iterable[PartCounts], split: str | None) -> Iterator[list[RowRange]]:
    """Yield the ranges of each shard of `split`. All shards but the last have ROWS_PER_SHARD rows."""
    ranges: list[RowRange] = []
    free_row_count = ROWS_PER_SHARD
    for part, row_counts in part_counts:
        part_row_count = row_counts[split] if split else row_counts.total()
        offset = 0
        while offset < part_row_count:
            row_count = min(part_row_count - offset, free_row_count)
            ranges.append(RowRange(part, offset, row_count))
            offset += row_count
            free_row_count -= row_count
            if free_row_count == 0:
                yield ranges
                ranges = []
                free_row_count = ROWS_PER_SHARD
    if ranges:
        yield ranges
