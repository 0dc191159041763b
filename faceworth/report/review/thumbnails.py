"""Reading the small images of the review page."""

import io

import pyarrow as pa
from PIL import Image
from tqdm import tqdm

from faceworth.filesystem.prefetch import prefetch
from faceworth.inference.hardware import get_cpu_count
from faceworth.readers.crops import read_crops
from faceworth.readers.images import read_images
from faceworth.schemas.errors import ChangedImageError

MEDIA_TYPE = "image/jpeg"
_JPEG_QUALITY = 75  # About 3 kB for a crop. A page may have tens of thousands.


def read_thumbnails(photos: pa.Table) -> list[bytes | None]:
    """Return the aligned crop of each row of labels as a JPEG file, or None if its image is missing or has changed."""
    files = read_images(photos["uri"].to_pylist())

    def encode_row(indexed_file: tuple[int, bytes | str | int]) -> bytes | None:
        index, file = indexed_file
        return _encode_thumbnail(photos.slice(index, 1), file)

    thumbnails = prefetch(encode_row, enumerate(files), get_cpu_count())
    # With `disable=None`, the bar appears only on a terminal.
    return list(tqdm(thumbnails, "Reading faces", len(photos), leave=False, unit=" faces", disable=None))


def _encode_thumbnail(photo: pa.Table, file: bytes | str | int) -> bytes | None:
    try:
        crop = next(read_crops(photo, lambda _uris: iter([file])))
    except ChangedImageError:
        return None
    thumbnail = io.BytesIO()
    Image.fromarray(crop).save(thumbnail, "JPEG", quality=_JPEG_QUALITY, optimize=True)
    return thumbnail.getvalue()
