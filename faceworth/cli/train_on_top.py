"""The command line of `faceworth train-on-top`."""

from argparse import ArgumentParser
from typing import Any

from faceworth.cli.shared_arguments import add_run_argument

SUMMARY = "train SER-FIQ's on-top model on a run's embeddings"


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `train-on-top` to `parser`."""
    add_run_argument(parser)
    add = parser.add_argument
    add("--comparator", required=True, metavar="NAME", help="train on the embeddings of this comparator")
    add("--out", dest="path", required=True, metavar="FILE", help="write the model to FILE")
    add("--epochs", type=int, metavar="N", help="train for N epochs (default: 100, and as few as 20 for a large set)")
    add("--seed", type=int, metavar="N", help="seed the sample and the training (default: 0)")


def run_command(output_directory: str, comparator: str, path: str, **options: Any) -> None:
    """Run `train-on-top` and print its result."""
    from faceworth.commands.train_on_top import train_on_top

    result = train_on_top(output_directory, comparator, path, **options)
    print(f"Trained on {result.images:,} images of {result.subjects:,} subjects; accuracy {result.accuracy:.1%}.")
    print(f"Use it with `faceworth label ... --on-top {comparator}={path}`.")
