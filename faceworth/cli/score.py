"""The command line of `faceworth score`."""

from argparse import ArgumentParser
from collections.abc import Sequence
from typing import Any

from faceworth.cli import formatting
from faceworth.cli.shared_arguments import add_inputs, add_model_group, add_output_arguments, add_runner_group

SUMMARY = "compute the qualities of any photos, without subjects or references"


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `score` to `parser`."""
    add_inputs(parser)
    add_output_arguments(parser)
    add_model_group(parser).add_argument(
        "--model",
        dest="models",
        action="append",
        metavar="NAME=FILE",
        help="write this quality model's scores, and then run no default comparator; repeatable",
    )
    add_runner_group(parser)


def run_command(
    inputs: list[str], output_directory: str, beam_options: Sequence[str] = (), dry_run: bool = False, **keywords: Any
) -> None:
    """Run `score` and print its result."""
    from faceworth.cli.dry_run_formatting import format_dry_run
    from faceworth.commands.keywords import parse_score_options
    from faceworth.commands.label import plan_job
    from faceworth.commands.score import run_score_job

    options = parse_score_options(inputs, output_directory, keywords)
    if dry_run:
        print(format_dry_run(plan_job(options, beam_options)))
        return
    run = run_score_job(options, beam_options, show_progress=True)
    print(formatting.format_score_summary(run) if run else formatting.UNSUBMITTED_JOB_MESSAGE)
