"""The command line of `faceworth evaluate`."""

from argparse import ArgumentParser
from typing import Any

from faceworth.cli.shared_arguments import add_evaluation_group, add_run_argument, parse_mappings

SUMMARY = "rank quality measures by their error-versus-discard curves (EDC), and list thresholds"


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `evaluate` to `parser`."""
    add_run_argument(parser)
    add_evaluation_group(parser)
    add = parser.add_argument
    add("--seed", type=int, metavar="N", help="seed the sample on which a large run is evaluated (default: 0)")
    add("--json", metavar="FILE", help="also write every pAUC, threshold and curve to FILE")
    add("--table", metavar="FILE.csv|FILE.tex", help="also write every pAUC as CSV or as LaTeX tables")


def run_command(output_directory: str, json: str | None = None, table: str | None = None, **options: Any) -> None:
    """Run `evaluate` and print its result."""
    from faceworth.cli.evaluation_formatting import format_evaluation
    from faceworth.commands.evaluate import evaluate

    evaluation = evaluate(output_directory, json_path=json, table=table, **parse_mappings(options))
    print(format_evaluation(evaluation))
