"""Which of a manifest's columns are its images and subjects, and which pass through to the labels."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from faceworth.readers.column_aliases import CLASS_ALIASES, FILE_NAME_ALIASES, PATH_ALIASES, PERSON_ALIASES
from faceworth.readers.tables import TableBatch, map_written_names
from faceworth.schemas.columns import is_embedding_column, normalize_column_name
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.options import JobOptions

# Alternative names, from the most to the least specific group. Two columns of one group are ambiguous.
type _NameGroups = tuple[tuple[str, ...], ...]

REQUIRED_COLUMNS = "the columns subject and uri, or subject and embedding_<name>; --subject-field names another column"

_URI_NAME_GROUPS = (("uri",), PATH_ALIASES, FILE_NAME_ALIASES)
_SUBJECT_NAME_GROUPS = (("subject",), PERSON_ALIASES, CLASS_ALIASES)
_RESERVED_COLUMNS = ("subject", "uri", "sample_id", "role", "box", "landmarks")

_MIN_VECTOR_LENGTH = 16  # More numbers than a box with five landmarks has
_MIN_VECTOR_COLUMNS = 32  # Numbered columns with one stem: fewer may be landmarks or attributes.
_COLUMN_NUMBER = re.compile(r"\d+\W?$")  # As in `f12` or `f[12]`
# Text that may encode a vector or an image
_VECTOR_TEXT_PATTERNS = (
    rf"(?:[-+]?\.?\d[\d.eE+-]*[^\w.+-]+(?:np\.\w+\()?){{{_MIN_VECTOR_LENGTH - 1}}}[-+]?\.?\d",  # Separated numbers
    r"[\w+/=-]{160}",  # Base64 or hexadecimal digits, longer than any hash
    r"(?:[A-Za-z0-9+/]{64,76}\s+){2}",  # Base64 in lines
    r"(?:\\x[0-9a-f]{2}.{0,8}){16}",  # Python's representation of bytes
)
_VECTOR_TEXT = "|".join(_VECTOR_TEXT_PATTERNS)


def is_manifest_header(names: Collection[str], options: JobOptions) -> bool:
    """Return whether the normalised `names` include the columns that a manifest needs."""
    if not has_embeddings(names) and not _has_any_name(names, _URI_NAME_GROUPS):
        return False
    return not options.needs_subject_column or _has_any_name(names, _get_subject_name_groups(options))


def has_embeddings(names: Collection[str]) -> bool:
    """Return whether any of the normalised `names` is that of a comparator's embeddings."""
    return any(is_embedding_column(name) for name in names)


def find_subject_name(source_name: str, names: Collection[str], options: JobOptions) -> str | None:
    """Return which of the normalised `names` of columns or JSON fields is the subject. Raises FaceworthError."""
    groups = _get_subject_name_groups(options)
    return _find_name(source_name, names, groups, "name the subject's with --subject-field")


def find_aliases(source_name: str, names: Collection[str], options: JobOptions) -> dict[str, str]:
    """Return `subject` or `uri` for each column, as written, that has that role under another name."""
    written_names = map_written_names(names)
    aliases = {}
    if options.needs_subject_column:
        subject_name = find_subject_name(source_name, written_names, options)
        if subject_name and subject_name != "subject":
            aliases[written_names[subject_name]] = "subject"
    if not has_embeddings(written_names):
        uri_name = _find_name(source_name, written_names, _URI_NAME_GROUPS, "name the images' column uri")
        if uri_name and uri_name != "uri":
            aliases[written_names[uri_name]] = "uri"
    return aliases


def rename_aliases(table: pa.Table, aliases: dict[str, str]) -> pa.Table:
    """Rename the `aliases`. A column that already has one of their new names gets the prefix `input_`."""
    new_names = []
    for name in table.column_names:
        if name in aliases:
            new_names.append(aliases[name])
        elif normalize_column_name(name) in aliases.values():
            new_names.append(f"input_{name}")
        else:
            new_names.append(name)
    return table.rename_columns(new_names)


def rename_columns(batch: TableBatch, options: JobOptions) -> TableBatch:
    """Return `batch` with its columns of images and subjects named `uri` and `subject`."""
    aliases = find_aliases(batch.source_name, batch.table.column_names, options)
    return replace(batch, table=rename_aliases(batch.table, aliases))


def list_vector_columns(table: pa.Table) -> list[str]:
    """Return the columns that, judging by these rows, may be embeddings or images, which are biometric data."""
    stems = {name: _COLUMN_NUMBER.sub("#", name) for name in table.column_names}
    stem_counts = Counter(stems.values())
    vector_columns = []
    for name in _list_unreserved_columns(table):
        has_vector_name = "embedding" in normalize_column_name(name)
        is_vector_element = stem_counts[stems[name]] >= _MIN_VECTOR_COLUMNS
        if has_vector_name or is_vector_element or _may_contain_vectors(table[name]):
            vector_columns.append(name)
    return vector_columns


def list_extra_columns(table: pa.Table) -> list[str]:
    """Return the columns that pass through to the labels."""
    vector_columns = set(list_vector_columns(table))
    return [name for name in _list_unreserved_columns(table) if name not in vector_columns]


def remove_vectors(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return a pass-through `column` with nulls for its vectors. `list_extra_columns` has seen only the first rows."""
    is_vector = _find_vector_cells(column)
    if not pc.any(is_vector).as_py():
        return column
    return pc.if_else(is_vector, pa.scalar(None, column.type), column)


def _get_subject_name_groups(options: JobOptions) -> _NameGroups:
    if not options.subject_field:
        return _SUBJECT_NAME_GROUPS
    only_group = (normalize_column_name(options.subject_field),)
    return (only_group,)


def _has_any_name(names: Collection[str], groups: _NameGroups) -> bool:
    return any(not set(group).isdisjoint(names) for group in groups)


def _find_name(source_name: str, names: Collection[str], groups: _NameGroups, remedy: str) -> str | None:
    """Return the one of `names` that is in the most specific group. Raises FaceworthError if there are two."""
    for group in groups:
        matches = [name for name in group if name in names]
        if len(matches) > 1:
            raise FaceworthError(f"{source_name} has both {matches[0]} and {matches[1]}; {remedy}")
        if matches:
            return matches[0]
    return None


def _list_unreserved_columns(table: pa.Table) -> list[str]:
    return [name for name in table.column_names if normalize_column_name(name) not in _RESERVED_COLUMNS]


def _may_contain_vectors(column: pa.ChunkedArray) -> bool:
    if _is_vector_type(column.type):
        return True
    return bool(pc.any(_find_vector_cells(column)).as_py())


def _is_vector_type(data_type: pa.DataType, is_nested: bool = False) -> bool:
    """Return whether `data_type` alone shows a vector or binary data.

    A list of strings, or a top-level list of integers, does not: `_find_vector_cells` judges it by its contents.
    """
    if isinstance(data_type, pa.BaseExtensionType):
        return _is_vector_type(data_type.storage_type, is_nested=True)
    if pa.types.is_dictionary(data_type):
        return _is_vector_type(data_type.value_type, is_nested=True)
    if pa.types.is_struct(data_type):
        if data_type.num_fields >= _MIN_VECTOR_LENGTH:
            return True
        return any(_is_vector_type(field.type, is_nested=True) for field in data_type)
    if pa.types.is_map(data_type):
        return not pa.types.is_string(data_type.item_type)
    if pa.types.is_nested(data_type):
        item_type = data_type.value_type
        if pa.types.is_integer(item_type):
            return is_nested
        return not _is_text_type(item_type)
    return "binary" in str(data_type)


def _is_text_type(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is one of Arrow's string types, which may be dictionary-encoded."""
    return "string" in str(data_type) and not pa.types.is_nested(data_type)


def _find_vector_cells(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return whether the text of each cell may be a vector. The result is empty for a type that has no text."""
    if pa.types.is_nested(column.type):
        texts = pa.chunked_array([[str(value) for value in column.to_pylist()]], pa.string())
    elif _is_text_type(column.type):
        texts = column.cast(pa.string())
    else:
        return pa.chunked_array([], pa.bool_())
    return pc.match_substring_regex(texts, _VECTOR_TEXT)
