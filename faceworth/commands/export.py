"""faceworth export"""

import logging
from collections.abc import Sequence
from typing import get_args

from faceworth import filesystem
from faceworth.exporting.summary import ExportSummary
from faceworth.filesystem.csv_files import write_csv
from faceworth.readers.row_selection import RowSelection
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.options import ExportFormat, PathLike, RunnerName, validate_choice, validate_runner
from faceworth.storage.labels import iter_labels, read_run
from faceworth.storage.write_guard import OutputKind, validate_output_file

_logger = logging.getLogger(__name__)


def export(
    out: PathLike,
    format: ExportFormat,
    path: PathLike,
    *,
    split: str | None = None,
    min_label: float | None = None,
    keep_wrong_subject: bool = False,
    no_face_as_zero: bool = False,
    runner: RunnerName = "direct",
    beam_options: Sequence[str] = (),
) -> int:
    """Export a run's labels as a CSV file, or its aligned crops for a trainer.

    Args:
        out: The run's output directory.
        format: `csv`, `sdd-fiqa`, `webdataset` or `imagefolder`.
        path: The CSV file, or a directory that is new, is empty, or has an incomplete part of this same export.
        split: `train`, `validation` or `test`, to export only that split.
        min_label: The lowest label to export. References have no label and stay; other rows without one do not.
        keep_wrong_subject: Whether to include the crops that are flagged `wrong_subject` or `wrong_reference`.
        no_face_as_zero: Whether to include the probes without a detected face, with the label 0.
        runner: `direct`, `flink` or `dataflow`: where the images are cropped.
        beam_options: Beam's own command-line options, such as `["--flink_master=host:8081"]`.

    Returns:
        The number of exported rows, which is 0 after Beam's --dry_run.

    Raises:
        FaceworthError: If the run is incomplete or has no images to crop, an image has changed, or `path` has other
            contents. The same call resumes an export of crops that has failed or was killed.
    """
    selection = RowSelection(split, keep_wrong_subject, no_face_as_zero, min_label)
    summary = run_export(out, format, path, selection, runner, beam_options)
    return summary.row_count if summary else 0


def run_export(
    out: PathLike,
    export_format: ExportFormat,
    path: PathLike,
    selection: RowSelection,
    runner_name: RunnerName,
    beam_options: Sequence[str],
) -> ExportSummary | None:
    """Export as `export` does. Return None if Beam's own --dry_run prevented the job's submission."""
    validate_choice("--format", export_format, get_args(ExportFormat))
    validate_runner(runner_name)
    if export_format == "imagefolder" and selection.no_face_as_zero:
        raise FaceworthError("--no-face-as-zero does not apply to --format imagefolder, which has only aligned faces")
    runner = None
    if runner_name != "direct" or beam_options:  # Importing Beam takes longer than a small export.
        from faceworth.runners import create_runner

        runner = create_runner(runner_name, beam_options)
    target = filesystem.normalize_path(path)
    if export_format == "csv":
        if runner_name != "direct":
            _logger.warning("A CSV export reads no image, so this process writes it, not --runner %s.", runner_name)
        return _export_csv(out, selection, target)
    from faceworth.commands.export_crops import export_crops  # A CSV export needs no image library.

    return export_crops(out, export_format, selection, target, runner)


def _export_csv(out: PathLike, selection: RowSelection, path: str) -> ExportSummary:
    run = read_run(out)
    if selection.min_label is not None and not run.has_labels:
        raise FaceworthError(f"--min-label needs labels, but {out} is the output of `faceworth score`")
    validate_output_file(path, "--out", OutputKind.LABELS_CSV, run)
    tables = (selection.apply_min_label(labels) for labels in iter_labels(out, selection.split))
    return ExportSummary(write_csv(tables, path))
