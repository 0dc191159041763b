"""The command line of `faceworth report`."""

from argparse import ArgumentParser
from typing import Any

from faceworth.cli.shared_arguments import (
    SLICE_OPTION,
    add_evaluation_group,
    add_run_argument,
    parse_mappings,
)

SUMMARY = "rewrite a run's report, and optionally save its plots"


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `report` to `parser`."""
    add_run_argument(parser)
    add_evaluation_group(parser)
    add = parser.add_argument
    add(
        "--curve",
        dest="curves",
        action="append",
        default=[],
        metavar="QUALITY[=TITLE]",
        help="draw only this quality, under this title; repeatable",
    )
    add("--thumbnails", action="store_true", help="show example faces in the report")
    add("--slice", **SLICE_OPTION)
    add("--plots", metavar="DIR", help="also save each figure, and each panel alone, in this directory")
    add("--plot-format", choices=("svg", "pdf", "png"), help="save the figures in this format (default: svg)")


def run_command(**options: Any) -> None:
    """Run `report` and print its result."""
    from faceworth.commands.report import write_report

    path = write_report(**parse_mappings(options))
    print(f"Wrote {path}")
