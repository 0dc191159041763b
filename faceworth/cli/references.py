"""The command line of `faceworth references`."""

from argparse import ArgumentParser
from typing import Any

from faceworth.cli.shared_arguments import add_input_group, add_model_group, add_runner_group

SUMMARY = "select a reference for each subject, and write an editable list"


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `references` to `parser`."""
    add = parser.add_argument
    add(
        "--out",
        dest="path",
        required=True,
        metavar="FILE",
        help="write the list to FILE, and a contact sheet beside it",
    )
    add("--keep", metavar="DIR", help="keep the embeddings in DIR, so that `label --out DIR` reuses them")
    add_input_group(parser)
    add_model_group(parser)
    add_runner_group(parser)


def run_command(path: str, **options: Any) -> None:
    """Run `references` and print its result."""
    from faceworth.commands.label_command import format_label_command
    from faceworth.commands.references import write_reference_list

    files = write_reference_list(path=path, **options)
    label_options = options | {"out": options.get("keep", "out"), "reference_list": path}
    command = format_label_command(label_options, options.get("beam_options", ()))
    print(f"Wrote {files.reference_count:,} references to {path}. Edit it, then run:\n  {command}")
    for page_path in files.contact_sheet_paths:
        print(f"Contact sheet: {page_path}")
