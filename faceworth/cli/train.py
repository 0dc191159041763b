"""The command line of `faceworth train`."""

from argparse import ArgumentParser
from typing import Any

from faceworth.cli.shared_arguments import DEVICE_OPTION, add_runner_group

SUMMARY = "train a quality model on the labels of runs, and write it as ONNX"


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `train` to `parser`."""
    add = parser.add_argument
    add("runs", nargs="+", metavar="DIR", help="train on the labels in these output directories")
    add("--out", dest="path", required=True, metavar="FILE.onnx", help="write the model to this file")
    add("--target", metavar="COLUMN", help="predict this column (default: pooled_label, or label in a run without it)")
    add("--device", **DEVICE_OPTION)
    add("--backbone", metavar="FILE", help="build on this recognition model (default: the first ONNX comparator)")
    add("--seed", type=int, metavar="N", help="seed the evaluated sample of a large run (default: 0)")
    add_runner_group(parser)


def run_command(path: str, **options: Any) -> None:
    """Run `train` and print its result."""
    from faceworth.cli.formatting import UNSUBMITTED_JOB_MESSAGE
    from faceworth.cli.training_formatting import format_training
    from faceworth.commands.train import train

    result = train(out=path, **options)
    if result is None:
        print(UNSUBMITTED_JOB_MESSAGE)
    else:
        print(format_training(result, path))
