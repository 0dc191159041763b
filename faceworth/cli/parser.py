"""The list of commands. An omitted option takes the default of the Python function."""

from argparse import SUPPRESS, ArgumentParser
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from faceworth import __version__
from faceworth.cli import demo, evaluate, export, label, references, report, review, score, train, train_on_top

# Each module has SUMMARY, add_arguments and run_command. The last imports what it needs, so that `--help` is quick.
COMMANDS: dict[str, ModuleType] = {
    "demo": demo,
    "label": label,
    "train": train,
    "score": score,
    "references": references,
    "review": review,
    "report": report,
    "evaluate": evaluate,
    "export": export,
    "train-on-top": train_on_top,
}
_BEAM_COMMANDS = ("label", "score", "references", "train", "export")


def parse_arguments(argv: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """Return the command's name and the keywords of its `run_command`. Arguments after `--` become `beam_options`."""
    separator_index = argv.index("--") if "--" in argv else len(argv)
    parser = create_parser()
    keywords = vars(parser.parse_args(argv[:separator_index]))
    command = keywords.pop("command")
    beam_options = argv[separator_index + 1 :]
    if beam_options:
        if command not in _BEAM_COMMANDS:
            parser.error(f"{command} takes no Beam options")
        keywords["beam_options"] = beam_options
    return command, keywords


def create_parser() -> ArgumentParser:
    """Return the parser of every command."""
    description = "Label face images by their utility for recognition, to train face image quality (FIQA) models."
    parser = ArgumentParser("faceworth", description=description)
    parser.add_argument("--version", action="version", version=f"faceworth {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(
            name, help=command.SUMMARY, description=command.SUMMARY, argument_default=SUPPRESS, allow_abbrev=False
        )
        command.add_arguments(subparser)
    return parser
