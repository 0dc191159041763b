"""From rows of labels back to the aligned crops that they describe."""

import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from faceworth.imaging.crops import decode_aligned_crop
from faceworth.imaging.decode import ImageDecodeError
from faceworth.imaging.variants import DegradationSpec, decode_variant_crop
from faceworth.readers import images
from faceworth.schemas.columns import MEASURES, VARIANT_COLUMNS, cast_to_schema, create_labels_schema
from faceworth.schemas.errors import ChangedImageError, FaceworthError
from faceworth.schemas.fingerprints import compute_digest
from faceworth.schemas.options import PathLike
from faceworth.scoring.label_columns import format_digests
from faceworth.storage.label_parts import LabelPart, list_label_parts
from faceworth.storage.labels import read_run

type ImageReader = Callable[[Sequence[str]], Iterator[bytes | str | int]]

_TRAINING_COLUMNS = [
    "dataset",
    "sample_id",
    "uri",
    "subject",
    "role",
    "status",
    "box",
    "landmarks",
    "label",
    "pooled_label",
    "split",
    "flags",
    "image_digest",
    *MEASURES,
]
_CROP_COLUMNS = ("uri", "sample_id", "box", "landmarks", "image_digest", *VARIANT_COLUMNS)
_PNG_COMPRESSION_LEVEL = 1  # Higher levels are much slower, and hardly compress a photo better.
_JPEG_QUALITY = 85  # For thumbnails


def list_crop_parts(output_directory: PathLike) -> list[LabelPart]:
    """Return the label files of a run. Raises FaceworthError unless it has both labels and images."""
    run = read_run(output_directory)
    if not run.has_labels:
        raise FaceworthError(f"{output_directory} is the output of `faceworth score`, which has no labels")
    if not run.has_images:
        raise FaceworthError("this run was labelled from embeddings, so it has no crops; export it as csv")
    return list_label_parts(output_directory)


def read_crop_rows(part: LabelPart) -> pa.Table:
    """Return all rows of `part`, with the columns that a trainer and `read_crops` need."""
    labels = part.read_rows([*_TRAINING_COLUMNS, *VARIANT_COLUMNS])
    column_names = _TRAINING_COLUMNS
    if "source_sample_id" in labels.column_names:
        column_names = [*_TRAINING_COLUMNS, *VARIANT_COLUMNS]
    labels_schema = create_labels_schema((), has_variants=True)
    return cast_to_schema(labels, pa.schema([labels_schema.field(name) for name in column_names]))


def read_crops(labels: pa.Table, read_images: ImageReader = images.read_images) -> Iterator[np.ndarray]:
    """Yield each row's ArcFace-aligned RGB crop, or its resized image if no face was detected.

    Raises:
        ChangedImageError: If an image is unreadable, or no longer has the bytes that were labelled.
    """
    column_names = [name for name in _CROP_COLUMNS if name in labels.column_names]
    rows = labels.select(column_names).to_pylist()
    uris = [row["uri"] for row in rows]
    for row, data in zip(rows, read_images(uris), strict=True):
        try:
            yield _decode_crop(row, data)
        except ImageDecodeError as error:
            raise ChangedImageError(f"{row['uri']} is no longer readable ({error}); rerun `faceworth label`") from None


def find_crop(face: pa.Table) -> np.ndarray | None:
    """Return the crop of one stored face with its `uri`, or None if its image is unknown, missing or changed."""
    if not face["uri"][0].is_valid:
        return None
    row = face.append_column("image_digest", format_digests(face["digest"]))
    try:
        return next(read_crops(row))
    except ChangedImageError:
        return None


def encode_crop(crop: np.ndarray, image_format: str) -> bytes:
    """Return `crop` as a file of `image_format`, which is `PNG` or `JPEG`."""
    file = io.BytesIO()
    Image.fromarray(crop).save(file, image_format, compress_level=_PNG_COMPRESSION_LEVEL, quality=_JPEG_QUALITY)
    return file.getvalue()


def _decode_crop(row: dict[str, Any], data: bytes | str | int) -> np.ndarray:
    """Return the crop of `row`. `data` is what `read_images` yields for its image."""
    if not isinstance(data, bytes):
        raise ImageDecodeError(data)
    expected_digest = row.get("image_digest")
    if expected_digest is not None and expected_digest != compute_digest(data).to_bytes(8, "little").hex():
        raise ChangedImageError(f"{row['uri']} has changed since it was labelled; rerun `faceworth label`")
    if not row["landmarks"]:
        return decode_aligned_crop(data, None)
    face = np.array(row["box"] + row["landmarks"], np.float32)
    if row.get("source_sample_id"):
        return decode_variant_crop(data, face, DegradationSpec(row["degradation"], row["severity"], row["sample_id"]))
    return decode_aligned_crop(data, face)
