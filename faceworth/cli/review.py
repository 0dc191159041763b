"""The command line of `faceworth review`."""

from argparse import ArgumentParser
from typing import TYPE_CHECKING, Any

from faceworth.cli.shared_arguments import add_run_argument

if TYPE_CHECKING:
    from faceworth.commands.review import Review

SUMMARY = "write a page on which to keep, drop or move the flagged photos, and merge duplicate subjects"


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `review` to `parser`."""
    add_run_argument(parser)
    parser.add_argument(
        "--out", dest="path", required=True, metavar="FILE.html", help="write the page, which has faces, to this file"
    )
    parser.add_argument(
        "--limit", type=int, metavar="N", help="show up to N photos and N pairs of subjects (default: 5000)"
    )


def run_command(output_directory: str, path: str, **options: Any) -> None:
    """Run `review` and print its result."""
    from faceworth.commands.review import review

    print(_format_review(review(output_directory, path, **options)))


def _format_review(result: "Review") -> str:
    if result.photo_count == 0 and result.pair_count == 0:
        return f"Nothing to review: the run has no suspect photo and no duplicate subject. {result.path} says so."
    lines = [
        f"Wrote {result.path}, which contains faces.",
        f"Suspect photos: {_format_counts(result.photo_count, result.omitted_photo_count)}",
        f"Pairs of duplicate subjects: {_format_counts(result.pair_count, result.omitted_pair_count)}",
    ]
    if result.unavailable_image_count:
        lines.append(f"Missing or changed images, shown as placeholders: {result.unavailable_image_count:,}")
    if result.label_command:
        lines.append(f"Open it in a browser, save the corrections, then run:\n  {result.label_command} FILE.csv")
    else:
        lines.append("Open it in a browser, save the corrections, then pass that file to open_job as `corrections`.")
    return "\n".join(lines)


def _format_counts(shown_count: int, omitted_count: int) -> str:
    if omitted_count:
        return f"{shown_count:,}, and {omitted_count:,} more that are left for a later review"
    return f"{shown_count:,}"
