"""Parquet files that contain their images, as Hugging Face's data sets do. An image's URI is `file#row_group:row`."""

import posixpath
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from faceworth import filesystem
from faceworth.readers.archives import ArchiveFormat, ExtractFile, MemberAddress, ReadResult
from faceworth.schemas.columns import normalize_column_name
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.fingerprints import compute_fingerprint

_BINARY_IMAGE_COLUMNS = ("image", "img", "image_bytes", "bytes", "jpg", "jpeg", "png", "webp")
_BINARY_TYPES = (pa.binary(), pa.large_binary())
_MAX_ROW_GROUP_BYTES = 1 << 30  # A row group is read at once.
_CACHED_ROW_GROUP_COUNT = 2  # A block of consecutive images may cross from one row group into the next.


class ParquetFormat(ArchiveFormat):
    """Reads images by row group and row."""

    def read_members(self, path: str, addresses: Sequence[MemberAddress], max_bytes: int) -> Iterator[ReadResult]:
        """Yield the bytes or an error message for each address. Only the latest row groups stay in memory."""
        read_row_group = partial(_read_cached_images, path, filesystem.get_change_token(path))
        for address in addresses:
            yield _read_image(read_row_group, address)

    def read_extracted_member(self, path: str, address: MemberAddress, extract_file: ExtractFile) -> ReadResult:
        """Read an image from an uncompressed, memory-mapped copy of its row group."""
        return _read_image(partial(_map_extracted_images, path, extract_file), address)


def find_image_column(schema: pa.Schema) -> str | None:
    """Return the path of the first column of image bytes, or None if there is none or there is a `uri` column."""
    if any(normalize_column_name(name) == "uri" for name in schema.names):
        return None
    for field in schema:
        if pa.types.is_struct(field.type) and "bytes" in field.type.names:
            return f"{field.name}.bytes"
        if field.type in _BINARY_TYPES and normalize_column_name(field.name) in _BINARY_IMAGE_COLUMNS:
            return field.name
    return None


def list_embedded_images(path: str, file: pq.ParquetFile, image_column: str) -> Iterator[pa.Table]:
    """Yield each row group without its images, and with a `uri` and a `sample_id`."""
    field_name = image_column.removesuffix(".bytes")
    is_struct = field_name != image_column
    has_file_names = is_struct and "path" in file.schema_arrow.field(field_name).type.names
    other_columns = [name for name in file.schema_arrow.names if name != field_name]
    has_ids = any(normalize_column_name(name) == "sample_id" for name in other_columns)
    first_row = 0
    for group_index in range(file.num_row_groups):
        metadata = file.metadata.row_group(group_index)
        if metadata.total_byte_size > _MAX_ROW_GROUP_BYTES:
            raise FaceworthError(f"{path} has a row group of over 1 GiB; write it again with row_group_size=100")
        if has_file_names:
            table = file.read_row_group(group_index, [*other_columns, f"{field_name}.path"])
            file_names = table[field_name].combine_chunks().field("path").to_pylist()
        else:
            table = file.read_row_group(group_index, other_columns)
            file_names = [None] * metadata.num_rows
        columns = {name: table[name] for name in other_columns}
        columns["uri"] = [f"{path}#{group_index}:{row}" for row in range(len(file_names))]
        if not has_ids:
            columns["sample_id"] = _create_sample_ids(path, first_row, file_names)
        yield pa.table(columns)
        first_row += len(file_names)


def _create_sample_ids(path: str, first_row: int, file_names: list[str | None]) -> list[str]:
    """Return `<stem>/<row>[/<file name>]` for each row. The file names alone are often repeated."""
    stem = posixpath.splitext(posixpath.basename(path))[0]
    sample_ids = []
    for row, file_name in enumerate(file_names, first_row):
        if file_name:
            sample_ids.append(f"{stem}/{row}/{file_name}")
        else:
            sample_ids.append(f"{stem}/{row}")
    return sample_ids


def _read_image(read_row_group: Callable[[int], pa.ChunkedArray], address: MemberAddress) -> bytes | str:
    group_index, row = address
    try:
        images = read_row_group(group_index)
        return images[row].as_py() or "the row has no image bytes"
    except (pa.ArrowException, LookupError, ValueError) as error:
        return f"cannot read row group {group_index}: {error}"


def _read_images(path: str, group_index: int) -> pa.ChunkedArray:
    """Return the image column of one row group."""
    with filesystem.open_file(path) as stream:
        file = pq.ParquetFile(stream)
        image_column = find_image_column(file.schema_arrow) or ""
        table = file.read_row_group(group_index, [image_column])
        return table.flatten().column(0)


@lru_cache(_CACHED_ROW_GROUP_COUNT)
def _read_cached_images(path: str, _change_token: str, group_index: int) -> pa.ChunkedArray:
    return _read_images(path, group_index)


def _map_extracted_images(path: str, extract_file: ExtractFile, group_index: int) -> pa.ChunkedArray:
    name = f"{compute_fingerprint(path, group_index)}.arrow"
    extracted_path = extract_file(name, partial(_write_images, path, group_index))
    with pa.memory_map(extracted_path) as file:
        return pa.ipc.open_file(file).read_all().column(0)


def _write_images(path: str, group_index: int, output_file: IO[bytes]) -> None:
    table = pa.table({"image": _read_images(path, group_index)})
    with pa.ipc.new_file(output_file, table.schema) as writer:
        writer.write_table(table)
