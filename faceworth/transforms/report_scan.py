"""Scanning the staged labels for the report, in parallel tasks with results of a bounded size."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import batched
from operator import add

import apache_beam as beam

from faceworth.evaluation.qualities import Evaluator
from faceworth.evaluation.sampling import SubjectScan
from faceworth.report.label_files import LabelFile, locate_label_files
from faceworth.report.label_scan import LabelScan, scan_labels
from faceworth.storage.run_reader import RunReader
from faceworth.transforms.fan_out import DistributeTasks

_MIN_FILES_PER_TASK = 16  # With fewer rows, a task's samples would not be much smaller than its input.


@dataclass(frozen=True)
class ReportScan:
    """What the report and its evaluation need of some label files. `+` merges two."""

    labels: LabelScan
    subjects: SubjectScan

    def __add__(self, other: "ReportScan") -> "ReportScan":
        return ReportScan(self.labels + other.labels, self.subjects + other.subjects)


@dataclass(frozen=True)
class ScanTask:
    """Consecutive label files of a run."""

    reader: RunReader
    files: tuple[LabelFile, ...]


class ScanLabels(beam.PTransform):
    """Scans a run's staged labels. The sum of the resulting ReportScans is that of the run."""

    def expand(self, readers: beam.PCollection[RunReader]) -> beam.PCollection[ReportScan]:
        """Return one scan for each task."""
        tasks = readers | "ListTasks" >> beam.FlatMap(list_scan_tasks) | DistributeTasks()
        return tasks | beam.Map(scan_files)


def create_evaluator(reader: RunReader) -> Evaluator:
    """Return the evaluator of the report that `label` writes."""
    return Evaluator(reader, seed=reader.run.options["seed"])


def list_scan_tasks(reader: RunReader) -> Iterator[ScanTask]:
    """Yield the tasks, or none for a run without a report.

    Their number is about the square root of the number of files, so that neither a task nor the merge is long.
    """
    if not reader.run.options.get("report"):
        return
    files = locate_label_files(reader)
    files_per_task = max(math.isqrt(len(files)), _MIN_FILES_PER_TASK)
    for task_files in batched(files, files_per_task):
        yield ScanTask(reader, task_files)


def scan_files(task: ScanTask) -> ReportScan:
    """Return the scan of the task's files, of which one at a time is in memory."""
    evaluator = create_evaluator(task.reader)

    def scan_file(file: LabelFile) -> ReportScan:
        labels = file.read_table()
        return ReportScan(scan_labels(labels, task.reader.run), evaluator.scan_labels(labels))

    return reduce(add, map(scan_file, task.files))
