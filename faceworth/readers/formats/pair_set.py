"""InsightFace's verification sets (.bin): a pickle of encoded crops, and of whether each pair of them is mated."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from faceworth import filesystem
from faceworth.readers.archives import ArchiveFormat, format_member_uri
from faceworth.readers.pickle_parser import PickledCall, PickledString, find_strings, parse_pickle, parse_pickled_string
from faceworth.readers.reader import InputArgument, Reader
from faceworth.schemas.columns import EXTRA_PREFIX
from faceworth.schemas.errors import CorruptRecordError, FaceworthError
from faceworth.schemas.fingerprints import compute_digest
from faceworth.schemas.job import Input, InputSplit, Job, PathRange
from faceworth.schemas.skipped_files import SkippedFiles
from faceworth.scoring.groups import find_first_members

MATED_COLUMN = "pair_is_mated"  # Passes through to the labels, so that an evaluation needs only the run

_SUFFIX = ".bin"
_MAX_FILE_BYTES = 2 << 30  # The file is read whole. The published ones have under 100 MB.


class PairSetFormat(ArchiveFormat):
    """Extracts the image from a string opcode."""

    def parse_member(self, data: bytes) -> bytes:
        """Return the bytes of the pickled string `data`. Raises CorruptRecordError."""
        return parse_pickled_string(data)


class PairSetReader(Reader):
    """Reads a .bin file without unpickling it."""

    kind = "pairs"
    archive_format = PairSetFormat(suffixes=(_SUFFIX,), has_aligned_crops=True)
    has_pairs = True
    stores_crops = True

    @classmethod
    def detect_file(cls, argument: InputArgument) -> Input | None:
        """Return the input for a .bin file."""
        if not argument.is_file_with_suffix(_SUFFIX):
            return None
        return argument.create_input(cls.kind, argument.stem)

    def list_rows(
        self, job: Job, split: InputSplit, path_range: PathRange, skipped: SkippedFiles
    ) -> Iterator[pa.Table]:
        """Yield one table with all images."""
        rows, _ = read_pair_set(split.path)
        yield rows


def read_pair_set(path: str) -> tuple[pa.Table, list[bool]]:
    """Return a row for each image, and whether each pair is mated. Raises FaceworthError."""
    change_token = filesystem.get_change_token(path)
    if filesystem.parse_file_size(change_token) > _MAX_FILE_BYTES:
        raise FaceworthError(f"{path} is larger than the limit of {_MAX_FILE_BYTES >> 30} GiB for a .bin file")
    data = filesystem.read_bytes(path)
    try:
        images, is_mated = _parse_pairs(data)
    except (ValueError, TypeError, LookupError, AttributeError, CorruptRecordError) as error:
        raise FaceworthError(f"{path} is not an InsightFace .bin file of images and pairs: {error}") from None
    image_indices = range(len(images))
    columns = {
        "sample_id": [str(index) for index in image_indices],
        "uri": [format_member_uri(path, image.offset, image.length) for image in images],
        "subject": _infer_subjects(data, images, is_mated),
        "change_token": [change_token] * len(images),
        EXTRA_PREFIX + MATED_COLUMN: [is_mated[index // 2] for index in image_indices],
    }
    return pa.table(columns), is_mated


def _parse_pairs(data: bytes) -> tuple[list[PickledString], list[bool]]:
    """Return the location of each image, and whether each pair of consecutive images is mated."""
    image_values, flag_values = parse_pickle(data)
    images = [_find_image(value) for value in image_values]
    is_mated = _parse_flags(flag_values, data)
    if not images or len(images) != 2 * len(is_mated):
        raise ValueError(f"it has {len(images):,} images for {len(is_mated):,} pairs")
    return images, is_mated


def _infer_subjects(data: bytes, images: list[PickledString], is_mated: list[bool]) -> list[str]:
    """Return each image's subject, which is the index of the first image that it is connected to.

    The file names no subjects. Mated pairs connect images, and so do equal bytes.
    """
    digests = {image: compute_digest(image.get_opcode(data)) for image in set(images)}
    links = []
    first_indices_by_digest: dict[int, int] = {}
    for index, image in enumerate(images):
        first_index = first_indices_by_digest.setdefault(digests[image], index)
        links.append((index, first_index))
    for pair_index, is_mated_pair in enumerate(is_mated):
        if is_mated_pair:
            links.append((2 * pair_index, 2 * pair_index + 1))
    return find_first_members(len(images), links).astype(str).tolist()


def _find_image(value: Any) -> PickledString:
    """Return the location of the data of pickled bytes or of a NumPy array, which is its longest string."""
    return max(find_strings(value), key=lambda string: string.length)


def _parse_flags(flag_values: Any, data: bytes) -> list[bool]:
    """Return the booleans of a NumPy array, or of a list of Python's or NumPy's scalars."""
    if isinstance(flag_values, PickledCall):
        return _parse_numpy_flags(flag_values, data)
    flags = []
    for value in flag_values:
        if isinstance(value, PickledCall):
            flags.append(any(_parse_numpy_flags(value, data)))
        else:
            flags.append(int(value) != 0)
    return flags


def _parse_numpy_flags(value: PickledCall, data: bytes) -> list[bool]:
    """Return the elements of a NumPy array or scalar, whose data is its longest string of the bytes 0 and 1."""
    strings = [parse_pickled_string(string.get_opcode(data)) for string in find_strings(value)]
    boolean_strings = [string for string in strings if not string.strip(b"\0\1")]
    array_data = max(boolean_strings, key=len)
    return [byte != 0 for byte in array_data]
