"""faceworth report"""

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import add
from typing import Any

from faceworth import filesystem
from faceworth.commands.evaluate import evaluate
from faceworth.report.drawing import IMAGE_FORMATS
from faceworth.report.html import Report
from faceworth.report.label_scan import LabelScan, scan_labels
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.options import PathLike, validate_choice
from faceworth.storage.run_reader import RunReader
from faceworth.storage.write_guard import OutputKind, validate_output_file


def write_report(
    output_directory: PathLike,
    *,
    curves: Mapping[str, str] | None = None,
    slices: Sequence[str] = (),
    thumbnails: bool = False,
    plots: PathLike | None = None,
    plot_format: str = "svg",
    keep_flagged: bool = False,
    **evaluate_options: Any,
) -> str:
    """Rewrite a run's report.html, and return its path.

    Args:
        output_directory: The output of `label`, or that of `score` if it has pairs to evaluate.
        curves: The qualities to draw, and their titles. An empty title is the quality's name. The default is all.
        slices: The columns by whose values the labels are shown. The default is the run's.
        thumbnails: Whether to show faces.
        plots: A directory in which to save each figure, and each of its panels.
        plot_format: `svg`, `pdf` or `png`.
        keep_flagged: Whether to include the rows that the run has flagged.
        **evaluate_options: Those of `evaluate`, such as `qualities`, `models` and `pairs`.

    Raises:
        FaceworthError: If the run cannot be evaluated, an option is invalid, or another file would be overwritten.
    """
    validate_choice("--plot-format", plot_format, IMAGE_FORMATS)
    reader = RunReader.open(output_directory, "report")
    run = reader.run
    path = f"{reader.output_directory}/report.html"
    validate_output_file(path, "the report", OutputKind.REPORT)
    if slices and not run.has_labels:
        raise FaceworthError(f"--slice needs labels, and {output_directory} is the output of `faceworth score`")

    evaluate_options.setdefault("seed", run.options["seed"])
    evaluation = evaluate(output_directory, keep_flagged=keep_flagged, **evaluate_options)
    scan = _scan_run(reader, keep_flagged) if run.has_labels else None
    slice_columns = slices or run.options.get("slices", [])
    report = Report(reader, evaluation, scan, curves=curves or {}, slices=slice_columns, thumbnails=thumbnails)
    html = report.render_html()
    if plots:
        _write_figures(report, filesystem.normalize_path(plots), plot_format)
    filesystem.write_bytes(path, html.encode(), private=thumbnails)
    return path


def _scan_run(reader: RunReader, keep_flagged: bool) -> LabelScan:
    scans = (scan_labels(labels, reader.run, keep_flagged) for labels in reader.iter_tables())
    return reduce(add, scans)


def _write_figures(report: Report, directory: str, image_format: str) -> None:
    """Write all figures, or none if any would replace a user's file."""
    figures = {f"{directory}/{figure.name}.{image_format}": figure for figure in report.render_figures(image_format)}
    for path in figures:
        validate_output_file(path, "--plots", OutputKind.FIGURE)
    for path, figure in figures.items():
        filesystem.write_bytes(path, figure.data, private=figure.shows_faces)
