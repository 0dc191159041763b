"""The result of an export."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ExportSummary:
    """What an export has written. Only `imagefolder` has classes."""

    row_count: int
    class_count: int = 0
    single_image_class_count: int = 0
