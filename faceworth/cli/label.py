"""The command line of `faceworth label`."""

from argparse import ArgumentParser
from collections.abc import Sequence
from typing import Any, get_args

from faceworth.cli import formatting
from faceworth.cli.shared_arguments import (
    SLICE_OPTION,
    add_input_group,
    add_model_group,
    add_output_arguments,
    add_runner_group,
)
from faceworth.schemas import options

SUMMARY = "label images or embeddings; Beam's own options follow --"


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `label` to `parser`."""
    add_output_arguments(parser)
    add = add_input_group(parser).add_argument
    add(
        "--references",
        action="append",
        metavar="GLOB",
        help="treat images whose sample_id matches GLOB as references; repeatable (default: select them)",
    )
    add("--reference-list", metavar="FILE", help="read the references from FILE, as `faceworth references` writes it")
    add("--corrections", metavar="FILE", help="keep, drop or move the images in FILE, as `faceworth review` saves it")
    add("--allow-copies", action="store_true", help="label resized or edited copies of a reference as probes")
    add = add_model_group(parser).add_argument
    add("--on-top", action="append", metavar="NAME=FILE", help="also compute SER-FIQ with a model from train-on-top")
    add = parser.add_argument_group("labels").add_argument
    add(
        "--fusion",
        metavar="min|max|mean|NAME",
        help="fuse the comparators by this function, or use NAME alone (default: mean)",
    )
    add(
        "--scale", choices=get_args(options.Scale), help="map utilities to [0, 100] with this scale (default: anchored)"
    )
    add("--augment", type=int, metavar="K", help="also label K degraded variants of each probe (default: 0)")
    add("--calibration", metavar="DIR", help="reuse the scale and the references of the run in DIR")
    add = parser.add_argument_group("output").add_argument
    add("--write-scores", action="store_true", help="also write every mated (genuine) and non-mated (impostor) score")
    add("--thumbnails", action="store_true", help="show example faces in the report")
    add("--slice", **SLICE_OPTION)
    add("--no-report", dest="report", action="store_false", help="do not write report.html")
    add_runner_group(parser)


def run_command(
    inputs: list[str], output_directory: str, beam_options: Sequence[str] = (), dry_run: bool = False, **keywords: Any
) -> None:
    """Run `label` and print its result."""
    from faceworth.cli.dry_run_formatting import format_dry_run
    from faceworth.commands.keywords import parse_options
    from faceworth.commands.label import plan_job, run_job

    options = parse_options(inputs, output_directory, keywords)
    if dry_run:
        print(format_dry_run(plan_job(options, beam_options)))
        return
    run = run_job(options, beam_options, show_progress=True)
    print(formatting.format_summary(run) if run else formatting.UNSUBMITTED_JOB_MESSAGE)
