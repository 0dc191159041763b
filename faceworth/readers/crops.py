"""From rows of labels back to the aligned crops that they describe."""

import io
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from faceworth.imaging.crops import decode_aligned_crop
from faceworth.imaging.decode import ImageDecodeError
from faceworth.imaging.variants import Recipe, decode_variant_crop
from faceworth.readers import images
from faceworth.schemas.columns import (
    IDENTITY_ERROR_FLAGS,
    MEASURES,
    UNTRAINABLE_FLAGS,
    VARIANT_COLUMNS,
    cast_to_schema,
    create_labels_schema,
)
from faceworth.schemas.errors import ChangedImageError, FaceworthError
from faceworth.schemas.fingerprints import compute_digest
from faceworth.schemas.options import PathLike
from faceworth.scoring.label_columns import format_digests
from faceworth.storage.labels import has_flag, has_value, read_run, validate_split
from faceworth.storage.run_reader import iter_labels_with_digests

type ImageReader = Callable[[Sequence[str]], Iterator[bytes | str | int]]

_TRAINING_COLUMNS = (
    *("dataset", "sample_id", "uri", "subject", "role", "status"),
    *("box", "landmarks", "label", "pooled_label", "split", "flags", "image_digest"),
    *MEASURES,
)


def iter_training_rows(
    output_directory: PathLike, split: str | None, keep_wrong_subject: bool, no_face_as_zero: bool
) -> Iterator[pa.Table]:
    """Yield the rows of labels to train on, with the columns that `read_crops` needs."""
    validate_split(split)
    run = read_run(output_directory)
    if not run.has_labels:
        raise FaceworthError(f"{output_directory} is the output of `faceworth score`, which has no labels")
    if not run.has_images:
        raise FaceworthError("this run was labelled from embeddings, so it has no crops; export it as csv")
    names = (*_TRAINING_COLUMNS, *(VARIANT_COLUMNS if run.variant_count else ()))
    schema = pa.schema(map(create_labels_schema((), has_variants=True).field, names))
    for labels in iter_labels_with_digests(output_directory):
        labels = cast_to_schema(labels, schema)
        labels = labels.filter(has_value(labels, "split", split)) if split else labels
        yield _select_training_rows(labels, keep_wrong_subject, no_face_as_zero)


def _select_training_rows(labels: pa.Table, keep_wrong_subject: bool, no_face_as_zero: bool) -> pa.Table:
    if no_face_as_zero:
        is_faceless_probe = pc.and_(pc.equal(labels["status"], "no_face"), pc.equal(labels["role"], "probe"))
        values = pc.if_else(is_faceless_probe, pa.scalar(0, pa.int32()), labels["label"])
        labels = labels.set_column(labels.column_names.index("label"), "label", values)
    excluded_flags = set(UNTRAINABLE_FLAGS).difference(IDENTITY_ERROR_FLAGS if keep_wrong_subject else ())
    return labels.filter(np.asarray(labels["label"].is_valid()) & ~has_flag(labels, *excluded_flags))


def read_crops(labels: pa.Table, read_images: ImageReader = images.read_images) -> Iterator[np.ndarray]:
    """Yield each row's ArcFace-aligned RGB crop, or its resized image if no face was detected.

    Raises:
        ChangedImageError: If an image is unreadable, or no longer has the bytes that were labelled.
    """
    names = ("uri", "sample_id", "box", "landmarks", "image_digest", *VARIANT_COLUMNS)
    rows = labels.select([name for name in names if name in labels.column_names]).to_pylist()
    for row, data in zip(rows, read_images([row["uri"] for row in rows]), strict=True):
        try:
            if not isinstance(data, bytes):
                raise ImageDecodeError(data)
            if row.get("image_digest") not in (None, compute_digest(data).to_bytes(8, "little").hex()):
                raise ChangedImageError(f"{row['uri']} has changed since it was labelled; rerun `faceworth label`")
            face = np.array(row["box"] + row["landmarks"], np.float32) if row["landmarks"] else None
            if row.get("source_sample_id") and face is not None:
                yield decode_variant_crop(data, face, Recipe(*map(row.__getitem__, Recipe._fields)))
            else:
                yield decode_aligned_crop(data, face)
        except ImageDecodeError as error:
            raise ChangedImageError(f"{row['uri']} is no longer readable ({error}); rerun `faceworth label`") from None


def find_crop(face: pa.Table) -> np.ndarray | None:
    """Return the crop of one stored face with its `uri`, or None if its image is unknown, missing or changed."""
    try:
        return (
            next(read_crops(face.append_column("image_digest", format_digests(face["digest"]))))
            if face["uri"][0].is_valid
            else None
        )
    except ChangedImageError:
        return None


def encode_crop(crop: np.ndarray, image_format: str) -> bytes:
    file = io.BytesIO()
    Image.fromarray(crop).save(file, image_format, compress_level=1, quality=85)
    return file.getvalue()
