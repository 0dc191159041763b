import os
import pickle
import random
import struct
from functools import partial

import numpy as np
import pytest

from faceworth import FaceworthError
from faceworth.readers.formats.pair_set import read_pair_set
from faceworth.readers.images import read_images
from tests.readers.helpers import read_photos, read_samples


def pickle_lists(images, flags, protocol):
    return pickle.dumps((images, flags), protocol)


def pickle_images_as_arrays(images, flags):
    arrays = [np.frombuffer(image, np.uint8).reshape(-1, 1).copy() for image in images]
    return pickle.dumps((arrays, flags), 4)


def pickle_flags_as_array(images, flags):
    return pickle.dumps((images, np.array(flags)), 2)


def pickle_flags_as_numpy_scalars(images, flags):
    return pickle.dumps((images, [np.bool_(flag) for flag in flags]), 4)


def pickle_like_python_2(images, flags):
    image_opcodes = b"".join(pickle.BINSTRING + struct.pack("<i", len(image)) + image for image in images)
    flag_opcodes = b"".join(pickle.NEWTRUE if flag else pickle.NEWFALSE for flag in flags)
    data = pickle.PROTO + b"\2"
    for opcodes in (image_opcodes, flag_opcodes):
        data += pickle.EMPTY_LIST + pickle.MARK + opcodes + pickle.APPENDS
    return data + pickle.TUPLE2 + pickle.STOP


PICKLERS = [
    partial(pickle_lists, protocol=0),
    partial(pickle_lists, protocol=2),
    partial(pickle_lists, protocol=4),
    partial(pickle_lists, protocol=5),
    pickle_images_as_arrays,
    pickle_flags_as_array,
    pickle_flags_as_numpy_scalars,
    pickle_like_python_2,
]


@pytest.mark.parametrize("pickle_pairs", PICKLERS)
def test_bin_file_gives_its_images_and_connects_mated_ones(dataset, pickle_pairs):
    photos = read_photos(dataset)
    images = [photos[index].data for index in (0, 1, 1, 2, 2, 5, 5, 6)]
    flags = [True, True, False, True]
    path = dataset.directory / "lfw.bin"
    path.write_bytes(pickle_pairs(images, flags))
    expected_subjects = ["0", "0", "0", "0", "0", "5", "5", "5"]
    assert read_samples(dataset, path) == list(zip(expected_subjects, images, strict=True))
    _, is_mated = read_pair_set(str(path))
    assert is_mated == flags


def mutate_bytes(data, mutation_count, generator):
    """Return `data` after `mutation_count` random replacements of up to two bytes."""
    mutated = bytearray(data)
    for _ in range(mutation_count):
        start = generator.randrange(len(mutated))
        replacement = generator.randbytes(generator.randint(0, 2))
        stop = start + generator.randint(0, 2)
        mutated[start:stop] = replacement
    return mutated


def test_bin_file_runs_nothing_and_any_mutation_is_read_or_rejected(tmp_path):
    marker_directory = tmp_path / "executed"

    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(marker_directory),)

    originals = [pickle.dumps(([DirectoryCreator()] * 2, [True]))]
    for pickle_pairs in PICKLERS:
        originals.append(pickle_pairs([b"ab" * 9, b"cd" * 9], [True]))
    generator = random.Random(0)
    path = tmp_path / "a.bin"
    read_count = 0
    for index in range(3000):
        round_index, original_index = divmod(index, len(originals))
        mutation_count = min(round_index, generator.randint(1, 3))  # The first round reads the originals.
        path.write_bytes(mutate_bytes(originals[original_index], mutation_count, generator))
        try:
            rows, _ = read_pair_set(str(path))
        except FaceworthError:
            continue
        assert list(read_images(rows["uri"].to_pylist()))
        read_count += 1
    assert 450 < read_count < 600  # 513 with this seed
    assert not marker_directory.exists()
