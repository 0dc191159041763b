import random

import pytest

from faceworth import FaceworthError
from faceworth.filesystem.directories import split_directory, walk_files

DIRECTORY_NAMES = ["a", "a-b", "a.b", "a0", "B", "é", "a b", ".hidden"]  # Some sort before a slash, and some after.


def create_paths(seed):
    generator = random.Random(seed)
    paths = set()
    for _ in range(generator.randint(1, 120)):
        parents = generator.choices(DIRECTORY_NAMES, k=generator.randint(0, 4))
        file_name = generator.choice(["a.jpg", "0.jpg", "z.jpg"])
        paths.add("/".join([*parents, file_name]))
    return paths


def walk_ranges(directory):
    """Return the files of all ranges of `directory` in order, and the number of ranges."""
    ranges = split_directory(directory)
    names = []
    for path_range in ranges:
        names += [name for name, _ in walk_files(directory, path_range=path_range)]
    return names, len(ranges)


@pytest.mark.parametrize("seed", range(15))
def test_local_ranges_cover_the_tree_once_and_in_order(tmp_path, seed):
    for path in create_paths(seed):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).touch()
    (tmp_path / "loop").symlink_to(tmp_path)
    actual, range_count = walk_ranges(str(tmp_path))
    assert range_count > 1
    visible_paths = [path for path in create_paths(seed) if ".hidden" not in path]
    assert actual == sorted(visible_paths, key=lambda path: path.split("/"))


def test_circular_link_is_listed_and_excessive_depth_is_an_error(tmp_path):
    (tmp_path / "self.jpg").symlink_to("self.jpg")
    assert walk_ranges(str(tmp_path))[0] == ["self.jpg"]
    (tmp_path / ("d/" * 250)).mkdir(parents=True)
    with pytest.raises(FaceworthError, match="deeper than the limit"):
        list(walk_files(str(tmp_path)))
