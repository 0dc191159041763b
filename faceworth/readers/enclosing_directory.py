"""The directory that encloses an archive's images, which is no part of their ids and subjects."""

import posixpath
from collections.abc import Sequence

from faceworth.schemas.columns import normalize_text
from faceworth.schemas.job import Input
from faceworth.storage.labels import find_run


def can_strip_enclosing_directory(dataset: str, output_directory: str) -> bool:
    """Return False if the run in `output_directory` has ids of `dataset` that include that directory.

    Other ids would lose that run's embeddings and splits.
    """
    run = find_run(output_directory)
    stored_inputs = [source for source in run.inputs if source["dataset"] == normalize_text(dataset)] if run else []
    return all(source["kind"] == "folder" or source.get("strips_enclosing_directory") for source in stored_inputs)


def find_enclosing_directory(source: Input, image_names: Sequence[str]) -> str:
    """Return the prefix to remove from `image_names`, all those of the archive `source`: empty, or ending in a slash.

    It ends at the common directory that is named as the archive, if there is one. Otherwise it is all of the common
    directories, except one that contains every image directly, which is a subject.
    """
    if not source.strips_enclosing_directory or not image_names:
        return ""
    directories = {posixpath.dirname(name) for name in image_names}
    components = posixpath.commonprefix([f"{directory}/" for directory in directories]).split("/")[:-1]
    archive_name = posixpath.basename(source.path).lower()
    depths = [depth for depth, name in enumerate(components, 1) if archive_name.startswith(f"{name.lower()}.")]
    if depths:
        components = components[: depths[-1]]
    elif len(directories) == 1:
        components = components[:-1]
    return "".join(f"{name}/" for name in components)
