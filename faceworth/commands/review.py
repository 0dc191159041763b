"""faceworth review"""

from dataclasses import dataclass

from faceworth import filesystem
from faceworth.commands.label_command import format_label_command
from faceworth.report.review.page import ReviewPage
from faceworth.report.review.suspects import select_suspects
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.options import PathLike
from faceworth.schemas.run import Run
from faceworth.storage.corrections import read_corrections
from faceworth.storage.labels import read_run
from faceworth.storage.write_guard import OutputKind, validate_output_file

_DEFAULT_LIMIT = 5000  # A day's work at a few seconds for each decision
_MAX_LIMIT = 10_000  # The page's data then stays below the 512 MB that Chromium allows for one string.


@dataclass(frozen=True)
class Review:
    """What `review` has written.

    Attributes:
        path: The page.
        photo_count: The number of suspect photos on it.
        pair_count: The number of pairs of duplicate subjects on it.
        omitted_photo_count: The number of suspect photos beyond its limit.
        omitted_pair_count: The number of pairs beyond its limit.
        unavailable_image_count: The number of its images that are missing or changed, and shown as placeholders.
        label_command: The shell command that applies a saved table, up to the table's path. It is None for a run
            whose samples came from a PCollection.
    """

    path: str
    photo_count: int
    pair_count: int
    omitted_photo_count: int
    omitted_pair_count: int
    unavailable_image_count: int
    label_command: str | None


def review(out: PathLike, path: PathLike, *, limit: int = _DEFAULT_LIMIT) -> Review:
    """Write a page on which to decide on a run's suspect photos and duplicate subjects.

    The page contains faces, so on a local disk only its owner can read it.

    Args:
        out: The run's output directory.
        path: The HTML file to write. It may replace an earlier review page, and no other file.
        limit: The maximum number of photos to show, and of pairs of subjects.

    Returns:
        What the page shows and omits, and the command that applies its decisions.

    Raises:
        FaceworthError: If `out` has no labels of images, `limit` is invalid, or another file would be replaced.
    """
    if not (isinstance(limit, int) and 1 <= limit <= _MAX_LIMIT):
        raise FaceworthError(f"--limit must be an integer from 1 to {_MAX_LIMIT}, not {limit}")
    run = read_run(out)
    output_directory = filesystem.normalize_path(out)
    page_path = filesystem.normalize_path(path)
    _validate_run(run, output_directory)
    validate_output_file(page_path, "--out", OutputKind.REVIEW_PAGE, run)

    earlier_corrections = read_corrections(output_directory)
    suspects = select_suspects(output_directory, earlier_corrections, limit)
    page = ReviewPage(run, suspects, earlier_corrections, _format_next_command(run, output_directory))
    filesystem.write_bytes(page_path, page.render_html().encode(), private=True)
    return Review(
        path=page_path,
        photo_count=len(suspects.photos),
        pair_count=len(suspects.pairs),
        omitted_photo_count=suspects.omitted_photo_count,
        omitted_pair_count=suspects.omitted_pair_count,
        unavailable_image_count=page.count_unavailable_images(),
        label_command=page.label_command,
    )


def _validate_run(run: Run, output_directory: str) -> None:
    if not run.has_labels:
        raise FaceworthError(f"{output_directory} is the output of `faceworth score`, which flags nothing to review")
    if not run.has_images:
        raise FaceworthError(
            f"{output_directory} was labelled from embeddings, so it has no images to show. Sort its labels by "
            "subject_similarity, and write the table for `faceworth label --corrections` yourself"
        )


def _format_next_command(run: Run, output_directory: str) -> str | None:
    if not run.options["inputs"]:
        return None
    # The run may have been moved, and a consent to remove images applied only to the earlier run.
    options = run.options | {"out": output_directory, "corrections": None, "allow_removal": False}
    return f"{format_label_command(options)} --corrections"
