"""The command line of `faceworth export`."""

from argparse import ArgumentParser
from typing import Any, get_args

from faceworth.cli.shared_arguments import add_run_argument
from faceworth.schemas import options
from faceworth.schemas.options import SPLITS

SUMMARY = "write crops and labels for a trainer, or the labels as CSV"


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `export` to `parser`."""
    add_run_argument(parser)
    add = parser.add_argument
    add("--format", required=True, choices=get_args(options.ExportFormat), help="export in this format")
    add("--out", dest="path", required=True, metavar="PATH", help="write to this CSV file, or to this new directory")
    add("--split", choices=SPLITS, help="export only the subjects of this split")
    add(
        "--keep-wrong-subject",
        action="store_true",
        help="include the crops that are flagged wrong_subject or wrong_reference",
    )
    add("--no-face-as-zero", action="store_true", help="include the images without a detected face, with the label 0")


def run_command(output_directory: str, path: str, **options: Any) -> None:
    """Run `export` and print its result."""
    from faceworth.commands.export import export

    print(f"Wrote {export(output_directory, path=path, **options):,} rows to {path}")
