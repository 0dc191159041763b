"""A directory tree of image files."""

from collections.abc import Iterator
from functools import partial
from itertools import batched

import pyarrow as pa
import pyarrow.compute as pc

from faceworth.filesystem.directories import SkipCallback, split_directory, walk_files
from faceworth.readers.image_trees import BATCH_FILE_COUNT, ImageTreeReader, filter_files
from faceworth.readers.layouts import IMAGE_NAME_PATTERN, is_image_name
from faceworth.readers.reader import InputArgument
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import Input, InputSplit, PathRange
from faceworth.schemas.skipped_files import SkippedFiles, SkipReason
from faceworth.storage.write_guard import resolve_links


class DirectoryReader(ImageTreeReader):
    """Reads a local directory or a prefix in an object store."""

    kind = "folder"
    is_directory = True

    @classmethod
    def detect_file(cls, argument: InputArgument) -> Input | None:
        """Return None, or raise FaceworthError if `argument` is one image instead of a directory."""
        if is_image_name(argument.path) and argument.is_file:
            raise FaceworthError(f"{argument.path} is a single image; pass a directory of images")
        return None

    @classmethod
    def detect_directory(cls, argument: InputArgument) -> Input | None:
        """Return the input if the directory contains an image at any depth."""
        source = argument.create_input(cls.kind, argument.file_name)
        return cls(source, argument.options).resolve_layout()

    @classmethod
    def list_path_ranges(cls, split: InputSplit) -> list[PathRange]:
        """Return consecutive ranges of subdirectories."""
        return split_directory(split.path)

    def list_image_files(self, path_range: PathRange, skipped: SkippedFiles) -> Iterator[pa.Table]:
        """Yield the image files within `path_range`, sorted by path."""
        directory = self.source.path
        count_file = create_skip_counter(directory, self.options.out, skipped)
        all_files = walk_files(directory, path_range=path_range, on_skip=count_file)
        for batch in batched(all_files, BATCH_FILE_COUNT):
            names = pa.array([_escape_invalid_utf8(name) for name, _ in batch], pa.string())
            change_tokens = pa.array([change_token for _, change_token in batch], pa.string())
            uris = pc.binary_join_element_wise(directory, names, "/")
            files = pa.table({"sample_id": names, "uri": uris, "change_token": change_tokens})
            is_image = pc.match_substring_regex(names, IMAGE_NAME_PATTERN)
            yield filter_files(files, is_image, partial(count_file, SkipReason.NOT_AN_IMAGE))


def create_skip_counter(directory: str, output_directory: str, skipped: SkippedFiles) -> SkipCallback:
    """Return a function that counts a file of `directory` in `skipped`, unless it is in `output_directory`."""
    directory_prefix = f"{resolve_links(directory)}/"
    relative_output_prefix = f"{resolve_links(output_directory)}/".removeprefix(directory_prefix)

    def count_file(reason: SkipReason, name: str) -> None:
        if not name.startswith(relative_output_prefix):
            skipped.add(reason, name)

    return count_file


def _escape_invalid_utf8(name: str) -> str:
    """Return `name` as valid UTF-8, which Parquet requires. A file with an escaped name becomes an `unreadable` row."""
    if name.isascii():
        return name
    return name.encode(errors="backslashreplace").decode()
