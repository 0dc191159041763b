"""An export of crops, and the units of work that it is divided into."""

from dataclasses import dataclass

from faceworth.exporting.work_directory import ExportWorkDirectory
from faceworth.readers.row_selection import RowSelection
from faceworth.schemas.options import ExportFormat
from faceworth.storage.label_parts import LabelPart

ROWS_PER_SHARD = 10_000  # Part of the documented formats. A task of this size takes about a minute.


@dataclass(frozen=True)
class ExportJob:
    """What every task of one export needs."""

    format: ExportFormat
    selection: RowSelection
    directory: str
    work_directory: ExportWorkDirectory


@dataclass(frozen=True)
class RowRange:
    """Consecutive rows among those that an export selects from one label file."""

    part: LabelPart
    offset: int
    row_count: int


@dataclass(frozen=True)
class Shard:
    """Up to ROWS_PER_SHARD consecutive rows of one split, or of all: one task."""

    split: str | None
    index: int  # Among the shards of `split`
    first_row_index: int  # Among the exported rows of `split`
    ranges: tuple[RowRange, ...]

    @property
    def name(self) -> str:
        """A name that is unique within the export."""
        return f"{self.split or 'all'}-{self.index:05d}"

    @property
    def row_count(self) -> int:
        """The number of rows in all ranges."""
        return sum(row_range.row_count for row_range in self.ranges)
