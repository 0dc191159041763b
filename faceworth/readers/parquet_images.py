"""Parquet files that contain their images, as Hugging Face's data sets do. An image's URI is `file#row_group:row`."""

import posixpath
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial

import pyarrow as pa
import pyarrow.parquet as pq

from faceworth import filesystem
from faceworth.schemas.columns import normalize_column_name
from faceworth.schemas.errors import FaceworthError

_BINARY_NAMES = ("image", "img", "image_bytes", "bytes", "jpg", "jpeg", "png", "webp")
_MAX_ROW_GROUP_BYTES = 1 << 30  # A row group is read at once.


def find_image_column(schema: pa.Schema) -> str | None:
    """Return the path of the first column of image bytes, unless there is a `uri` column."""
    if "uri" not in map(normalize_column_name, schema.names):
        for field in schema:
            if pa.types.is_struct(field.type) and "bytes" in field.type.names:
                return f"{field.name}.bytes"
            if field.type in (pa.binary(), pa.large_binary()) and normalize_column_name(field.name) in _BINARY_NAMES:
                return field.name
    return None


def list_embedded_images(path: str, file: pq.ParquetFile, image_column: str) -> Iterator[pa.Table]:
    """Yield each row group without its images, and with a `uri` and a `sample_id`."""
    name = image_column.removesuffix(".bytes")
    columns = [other for other in file.schema_arrow.names if other != name]
    has_names = name != image_column and "path" in file.schema_arrow.field(name).type.names
    stem = posixpath.splitext(posixpath.basename(path))[0]
    offset = 0
    for group in range(file.num_row_groups):
        metadata = file.metadata.row_group(group)
        if metadata.total_byte_size > _MAX_ROW_GROUP_BYTES:
            raise FaceworthError(f"{path} has a row group of over 1 GiB; write it again with row_group_size=100")
        table = file.read_row_group(group, [*columns, f"{name}.path"] if has_names else columns)
        names = table[name].combine_chunks().field("path").to_pylist() if has_names else [None] * metadata.num_rows
        added = {"uri": [f"{path}#{group}:{row}" for row in range(len(names))]}
        if "sample_id" not in map(normalize_column_name, columns):  # The names alone are often repeated.
            rows = enumerate(names, offset)
            added["sample_id"] = [f"{stem}/{row}/{text}" if text else f"{stem}/{row}" for row, text in rows]
        yield pa.table({**{other: table[other] for other in columns}, **added})
        offset += len(names)


def read_image_column(path: str, group: int) -> pa.ChunkedArray:
    """Read the images of one row group."""
    with filesystem.open_file(path) as stream:
        file = pq.ParquetFile(stream)
        column = find_image_column(file.schema_arrow) or ""
        return file.read_row_group(group, [column]).flatten().column(0)


def read_embedded_images(
    path: str, positions: Sequence[tuple[int, ...]], read_column: Callable[[str, int], pa.ChunkedArray] | None = None
) -> Iterator[bytes | str]:
    """Yield the bytes at each position (row group, row), or an error message.

    `read_column` replaces `read_image_column` and its cache, which suits only positions that are in order.
    """
    read_column = read_column or partial(_read_cached_column, filesystem.get_change_token(path))
    for group, row in positions:
        try:
            yield read_column(path, group)[row].as_py() or "the row has no image bytes"
        except (pa.ArrowException, LookupError, ValueError) as error:
            yield f"cannot read row group {group}: {error}"


@lru_cache(2)
def _read_cached_column(_change_token: str, path: str, group: int) -> pa.ChunkedArray:
    return read_image_column(path, group)
