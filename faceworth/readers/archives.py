"""The interface for reading images that are inside another file. Such an image's URI is `<path>#<a>:<b>`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO

from faceworth import filesystem
from faceworth.schemas.errors import CorruptRecordError
from faceworth.schemas.limits import FILE_TOO_LARGE, MAX_IMAGE_BYTES

# An image's bytes, an error message, or the image's size if that exceeds the caller's `max_bytes`
type ReadResult = bytes | str | int
# The two numbers of a URI: an offset and a length in bytes, unless the format overrides `read_members`
type MemberAddress = tuple[int, int]
# Receives a unique name and a function that writes the file, and returns the path of that file in a local cache
type ExtractFile = Callable[[str, Callable[[IO[bytes]], None]], str]

_MAX_COMBINED_READ_BYTES = 32 << 20  # Members within this distance are read with one request.


@dataclass(frozen=True)
class ArchiveFormat:
    """Reads members that are stored as they are. A subclass overrides what differs in its format."""

    suffixes: tuple[str, ...]  # In lower case
    has_aligned_crops: bool = False  # Whether a member of 112 x 112 pixels skips detection

    def read_members(self, path: str, addresses: Sequence[MemberAddress], max_bytes: int) -> Iterator[ReadResult]:
        """Yield the result for each of `addresses`, which are usually close together and in order."""
        start = min(offset for offset, _ in addresses)
        stop = max(offset + length for offset, length in addresses)
        combined_data = None
        if stop - start <= _MAX_COMBINED_READ_BYTES:
            combined_data = self.read_range(path, start, stop - start)
        for offset, length in addresses:
            if length > MAX_IMAGE_BYTES:
                yield FILE_TOO_LARGE
            elif length > max_bytes:
                yield length
            elif combined_data is None:
                yield self._try_parse_member(self.read_range(path, offset, length))
            else:
                relative_offset = offset - start
                yield self._try_parse_member(combined_data[relative_offset : relative_offset + length])

    def read_range(self, path: str, offset: int, length: int) -> bytes:
        """Read `length` bytes at `offset` of the archive."""
        return filesystem.read_bytes(path, offset, length)

    def parse_member(self, data: bytes) -> bytes:
        """Return the image in the stored bytes of a member. Raises CorruptRecordError."""
        return data

    def read_extracted_member(self, path: str, address: MemberAddress, extract_file: ExtractFile) -> ReadResult | None:
        """Read a member from an extracted copy, or return None if `read_members` is fast enough in random order."""
        return None

    def _try_parse_member(self, data: bytes) -> ReadResult:
        try:
            return self.parse_member(data)
        except CorruptRecordError as error:
            return str(error)


def format_member_uri(path: str, offset: int, length: int) -> str:
    """Return the URI of the member that is stored in `length` bytes at `offset` of the archive `path`."""
    return f"{path}#{offset}:{length}"
