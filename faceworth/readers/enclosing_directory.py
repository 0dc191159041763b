"""The directory that encloses an archive's images, which is no part of their ids and subjects."""

import posixpath
from collections.abc import Sequence
from dataclasses import replace

from faceworth.readers.reader import InputArgument
from faceworth.schemas.job import Input


def create_archive_input(argument: InputArgument, kind: str, default_name: str) -> Input:
    """Return the input of an archive that is a whole data set, so that its enclosing directory can be removed."""
    source = argument.create_input(kind, default_name)
    return replace(source, strips_enclosing_directory=argument.can_strip_enclosing_directory(source.dataset))


def find_enclosing_directory(source: Input, image_names: Sequence[str]) -> str:
    """Return the prefix to remove from `image_names`, which are all those of the archive `source`.

    The prefix is empty or ends in a slash. It ends at the last common directory that has the archive's name, if there
    is one. Otherwise it is all common directories, except one that contains every image directly, which is a subject.
    """
    if not source.strips_enclosing_directory or not image_names:
        return ""
    directories = {posixpath.dirname(name) for name in image_names}
    common_prefix = posixpath.commonprefix([f"{directory}/" for directory in directories])
    common_directories = common_prefix.split("/")[:-1]
    archive_depth = _find_archive_name_depth(source.path, common_directories)
    if archive_depth is not None:
        common_directories = common_directories[:archive_depth]
    elif len(directories) == 1:
        common_directories = common_directories[:-1]
    return "".join(f"{name}/" for name in common_directories)


def _find_archive_name_depth(archive_path: str, directory_names: list[str]) -> int | None:
    """Return the depth, counted from 1, of the last directory that has the archive's name without its suffix."""
    archive_name = posixpath.basename(archive_path).lower()
    last_depth = None
    for depth, name in enumerate(directory_names, 1):
        if archive_name.startswith(f"{name.lower()}."):
            last_depth = depth
    return last_depth
