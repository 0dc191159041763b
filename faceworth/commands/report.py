"""faceworth report"""

from collections.abc import Mapping, Sequence

from faceworth.commands.evaluate import read_qualities
from faceworth.report.html import Report
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.options import PathLike
from faceworth.storage import filesystem
from faceworth.storage.run_reader import RunReader
from faceworth.storage.write_guard import OutputKind, validate_output_file


def write_report(
    output_directory: PathLike,
    *,
    qualities: Mapping[str, PathLike] | None = None,
    thumbnails: bool = False,
    slices: Sequence[str] = (),
    plots: PathLike | None = None,
    plot_format: str = "svg",
) -> str:
    """Rewrite report.html, and save each figure in the directory `plots`. Return the report's path."""
    reader = RunReader.open(output_directory, "report")
    validate_output_file(path := f"{reader.output_directory}/report.html", "the report", OutputKind.REPORT)
    if not reader.run.has_labels:
        raise FaceworthError(f"{output_directory} is the output of `faceworth score`; a report needs labels")
    report = Report(reader, read_qualities(reader, qualities or {}))
    files = {path: report.render_html(thumbnails, slices or reader.run.options.get("slices", [])).encode()}
    for name, figure in report.render_figures(plot_format).items() if plots else ():
        files[figure_path := f"{filesystem.normalize_path(plots or '')}/{name}.{plot_format}"] = figure
        validate_output_file(figure_path, "--plots", OutputKind.FIGURE)
    for file_path, data in files.items():
        filesystem.write_bytes(file_path, data, private=thumbnails and file_path == path)
    return path
