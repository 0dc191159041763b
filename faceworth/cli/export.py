"""The command line of `faceworth export`."""

from argparse import ArgumentParser
from collections.abc import Sequence
from typing import Any, get_args

from faceworth.cli.shared_arguments import add_run_argument
from faceworth.schemas.options import SPLITS, ExportFormat, RunnerName

SUMMARY = "write crops for a trainer, or the labels as CSV; Beam's own options follow --"


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `export` to `parser`."""
    add_run_argument(parser)
    add = parser.add_argument
    add(
        "--format",
        dest="export_format",
        required=True,
        choices=get_args(ExportFormat),
        help="write labelled crops for a quality model (sdd-fiqa, webdataset), the cleaned set for a recognition "
        "model (imagefolder), or all rows (csv)",
    )
    add(
        "--out",
        dest="path",
        required=True,
        metavar="PATH",
        help="write to this CSV file, or to this new directory; an incomplete export there is resumed",
    )
    add("--split", choices=SPLITS, help="export only the subjects of this split")
    add(
        "--min-label",
        type=float,
        metavar="N",
        help="omit the rows whose label is below N or missing, except for the references",
    )
    add(
        "--keep-wrong-subject",
        action="store_true",
        help="include the crops that are flagged wrong_subject or wrong_reference",
    )
    add("--no-face-as-zero", action="store_true", help="include the images without a detected face, with the label 0")
    add("--runner", choices=get_args(RunnerName), help="crop the images on this Beam runner (default: direct)")


def run_command(
    output_directory: str,
    export_format: ExportFormat,
    path: str,
    runner: RunnerName = "direct",
    beam_options: Sequence[str] = (),
    **selection_options: Any,
) -> None:
    """Run `export` and print its result."""
    from faceworth.commands.export import run_export
    from faceworth.readers.row_selection import RowSelection

    selection = RowSelection(**selection_options)
    summary = run_export(output_directory, export_format, path, selection, runner, beam_options)
    if summary is None:
        print("Beam's --dry_run built the job and submitted nothing.")
        return
    print(f"Wrote {summary.row_count:,} rows to {path}")
    if summary.class_count:
        print(f"Classes: {summary.class_count:,}, of which {summary.single_image_class_count:,} have only one image")
