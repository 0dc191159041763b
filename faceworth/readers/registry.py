"""The list of input formats."""

from faceworth.readers.archives import ArchiveFormat
from faceworth.readers.formats.directory import DirectoryReader
from faceworth.readers.formats.manifest import EmbeddingsReader, ManifestReader
from faceworth.readers.formats.pair_set import PairSetReader
from faceworth.readers.formats.recordio import RecordIoReader
from faceworth.readers.formats.webdataset import WebDatasetReader
from faceworth.readers.formats.zip_archive import ZipReader
from faceworth.readers.reader import Reader
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import Input
from faceworth.schemas.options import JobOptions

# In the order of detection. A new format goes before ManifestReader, which accepts any file, and before
# DirectoryReader if its directories may also contain images.
READER_TYPES: tuple[type[Reader], ...] = (
    RecordIoReader,
    ZipReader,
    PairSetReader,
    DirectoryReader,
    WebDatasetReader,
    ManifestReader,
    EmbeddingsReader,
)


def get_reader_type(source: Input) -> type[Reader]:
    """Return the class that reads `source`. Raises FaceworthError if its format is not registered."""
    for reader_type in READER_TYPES:
        if reader_type.kind == source.kind:
            return reader_type
    raise FaceworthError(f"{source.path} has the input format {source.kind!r}, which this version cannot read")


def create_reader(source: Input, options: JobOptions) -> Reader:
    """Return the reader of `source`. This opens no file."""
    reader_type = get_reader_type(source)
    return reader_type(source, options)


def find_archive_format(path: str) -> ArchiveFormat | None:
    """Return the archive format that has the suffix of `path`, or None."""
    lower_case_path = path.lower()
    for reader_type in READER_TYPES:
        archive_format = reader_type.archive_format
        if archive_format is not None and lower_case_path.endswith(archive_format.suffixes):
            return archive_format
    return None
