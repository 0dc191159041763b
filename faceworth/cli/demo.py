"""The command line of `faceworth demo`."""

from argparse import ArgumentParser
from typing import Any

from faceworth.cli import formatting
from faceworth.cli.shared_arguments import add_model_group

SUMMARY = "label degraded copies of packaged portraits, without any input"


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `demo` to `parser`."""
    add = parser.add_argument
    add("--out", dest="output_directory", default="demo", metavar="DIR", help="write the run to DIR (default: demo)")
    add("--offline", action="store_true", help="download nothing, and use weight-free comparators")
    add_model_group(parser)


def run_command(output_directory: str, **options: Any) -> None:
    """Run `demo` and print its result."""
    from faceworth.commands.demo import compute_mean_labels, run_demo
    from faceworth.imaging.degradations import SEVERITIES

    run = run_demo(output_directory, **options)
    print(formatting.format_summary(run))

    rows = [["severity"] + [str(severity) for severity in SEVERITIES]]
    for degradation, mean_labels in compute_mean_labels(output_directory).items():
        rows.append([degradation] + [f"{label:.0f}" for label in mean_labels])
    print("\nMean label by degradation (an image without a detectable face counts as 0):")
    print(formatting.format_table(rows))
