"""Adding the references of `--calibration` to their subjects' images."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.scoring.embeddings import compute_row_products
from faceworth.scoring.image_rows import ImageRows
from faceworth.scoring.repeats import IDENTICAL_SCORE

_FACE_COLUMNS = ["key", "subject_key", "dataset", "sample_id", "uri", "digest", "box", "landmarks"]
_MEASURE_COLUMNS = ["yaw", "pitch", "eye_distance"]


def add_inherited_references(images: ImageRows, references: ImageRows) -> ImageRows:
    """Return `images` and the `references` that are not among them, with the columns of `_describe_references`.

    An image is such a reference if it has its id and its content. It then takes the reference's embedding.
    """
    rows, reference_rows = _find_same_images(images, references)
    added_rows = np.setdiff1d(np.arange(len(references)), reference_rows)
    added = references.table.select(_FACE_COLUMNS + _MEASURE_COLUMNS).take(added_rows)
    added = added.append_column("status", pa.repeat("ok", len(added)))
    added = added.append_column("has_subject", pa.repeat(True, len(added)))
    joined = ImageRows.concatenate([images, ImageRows(added, references.embeddings[added_rows])])
    joined.embeddings[rows] = references.embeddings[reference_rows]

    indices = np.concatenate([np.full(len(images), -1), added_rows])
    indices[rows] = reference_rows
    table = joined.table
    reference_of_each_row = references.table.take(pa.array(indices, mask=indices < 0))
    for name, column in _describe_references(reference_of_each_row).items():
        table = table.append_column(name, column)
    return ImageRows(table, joined.embeddings)


def _describe_references(references: pa.Table) -> dict[str, pa.ChunkedArray]:
    return {
        "is_inherited": references["key"].is_valid(),
        "was_given": pc.equal(references["origin"], "given"),
        "anchor": references["anchor"],
        "is_wrong": references["is_wrong"],
    }


def _find_same_images(images: ImageRows, references: ImageRows) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of the images that are among `references`, and their rows there."""
    matches = pc.index_in(images.table["key"], references.table["key"])
    rows = np.flatnonzero(matches.is_valid())
    reference_rows = matches.drop_null().to_numpy()
    left = images.take(rows)
    right = references.take(reference_rows)
    scores = compute_row_products(left.embeddings, right.embeddings)
    has_same_embedding = scores > IDENTICAL_SCORE * compute_row_products(right.embeddings, right.embeddings)
    has_same_bytes = np.asarray(pc.equal(left.table["digest"], right.table["digest"]).fill_null(False))
    has_same_subject = left.get_values("subject_key") == right.get_values("subject_key")
    is_same = has_same_subject & (has_same_embedding | has_same_bytes) & ~left.get_mask("is_dropped")
    return rows[is_same], reference_rows[is_same]
