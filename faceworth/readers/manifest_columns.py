"""Which of a manifest's columns are its images and subjects, and which pass through to the labels."""

import re
from collections import Counter
from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc

from faceworth.schemas.columns import is_embedding_column, normalize_column_name
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.options import JobOptions

REQUIRED_COLUMNS = "the columns subject and uri, or subject and embedding_<name>; --subject-field names another column"
# Alternative names, from the most to the least specific. Two in one group are ambiguous.
_URI_NAMES = (
    ("uri",),
    ("path", "filepath", "file_path", "image_path", "img_path"),
    ("filename", "file_name", "file", "image", "img", "image_name"),
)
_SUBJECT_NAMES = (
    ("subject",),
    ("subject_id", "identity", "identity_id", "person", "person_id"),
    ("label", "class", "class_id", "cls"),
)
_RESERVED_COLUMNS = ("subject", "uri", "sample_id", "role", "box", "landmarks")
_MIN_VECTOR_LENGTH = 16  # More numbers than a box with five landmarks has
_MIN_VECTOR_COLUMNS = 32  # Numbered columns with one stem: fewer may be landmarks or attributes.
# Many numbers, or a long run of Base64, hexadecimal or escaped bytes
_VECTOR_TEXT = (
    rf"(?:[-+]?\.?\d[\d.eE+-]*[^\w.+-]+(?:np\.\w+\()?){{{_MIN_VECTOR_LENGTH - 1}}}[-+]?\.?\d"
    r"|[\w+/=-]{160}|(?:[A-Za-z0-9+/]{64,76}\s+){2}|(?:\\x[0-9a-f]{2}.{0,8}){16}"
)


def is_manifest_header(names: Collection[str], options: JobOptions) -> bool:
    """Return whether the normalised `names` include the columns that a manifest needs."""
    has_samples = _has_embeddings(names) or any(name in names for group in _URI_NAMES for name in group)
    groups = _get_subject_names(options)
    return has_samples and (not options.needs_subject_column or any(n in names for group in groups for n in group))


def find_subject_name(source_name: str, names: Collection[str], options: JobOptions) -> str | None:
    """Return which of the normalised `names` of columns or JSON fields is the subject."""
    return _find_name(source_name, names, _get_subject_names(options), "name the subject's with --subject-field")


def find_aliases(source_name: str, names: Collection[str], options: JobOptions) -> dict[str, str]:
    """Return the columns, as written, that stand for `uri` and `subject` under other names."""
    written = {normalize_column_name(name): name for name in names}
    aliases = {"subject": find_subject_name(source_name, written, options) if options.needs_subject_column else None}
    if not _has_embeddings(written):
        aliases["uri"] = _find_name(source_name, written, _URI_NAMES, "name the images' column uri")
    return {written[alias]: name for name, alias in aliases.items() if alias not in (None, name) and alias}


def rename_aliases(table: pa.Table, aliases: dict[str, str]) -> pa.Table:
    """Rename the `aliases`. A column that already has one of their new names gets the prefix `input_`."""
    displaced = {
        name: f"input_{name}" for name in table.column_names if normalize_column_name(name) in aliases.values()
    }
    return table.rename_columns([(displaced | aliases).get(name, name) for name in table.column_names])


def list_vector_columns(table: pa.Table) -> list[str]:
    """Return the columns that may be embeddings or images, which are biometric data, judging by these rows."""
    stems = {name: re.sub(r"\d+\W?$", "#", name) for name in table.column_names}
    stem_counts = Counter(stems.values())
    return [
        name
        for name in table.column_names
        if normalize_column_name(name) not in _RESERVED_COLUMNS
        and (
            "embedding" in normalize_column_name(name)
            or stem_counts[stems[name]] >= _MIN_VECTOR_COLUMNS
            or _is_vector_type(table[name].type)
            or pc.any(_find_vectors(table[name])).as_py()
        )
    ]


def list_extra_columns(table: pa.Table) -> list[str]:
    """Return the columns that pass through to the labels."""
    withheld = list_vector_columns(table)
    return [n for n in table.column_names if normalize_column_name(n) not in _RESERVED_COLUMNS and n not in withheld]


def remove_vectors(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return `column` with nulls for the vectors that the rows of `list_extra_columns` did not show."""
    is_vector = _find_vectors(column)
    return pc.if_else(is_vector, pa.scalar(None, column.type), column) if pc.any(is_vector).as_py() else column


def _get_subject_names(options: JobOptions) -> tuple[tuple[str, ...], ...]:
    return ((normalize_column_name(options.subject_field),),) if options.subject_field else _SUBJECT_NAMES


def _has_embeddings(names: Collection[str]) -> bool:
    return any(map(is_embedding_column, names))


def _find_name(
    source_name: str, names: Collection[str], groups: tuple[tuple[str, ...], ...], remedy: str
) -> str | None:
    for group in groups:
        matches = [name for name in group if name in names]
        if len(matches) > 1:
            raise FaceworthError(f"{source_name} has both {matches[0]} and {matches[1]}; {remedy}")
        if matches:
            return matches[0]
    return None


def _is_vector_type(data_type: pa.DataType, is_nested: bool = False) -> bool:
    """Only a top-level list of strings or integers is judged by its length."""
    if isinstance(data_type, pa.BaseExtensionType) or pa.types.is_dictionary(data_type):
        return _is_vector_type(getattr(data_type, "storage_type", None) or data_type.value_type, True)
    if pa.types.is_struct(data_type):
        fields = list(data_type)
        return len(fields) >= _MIN_VECTOR_LENGTH or any(_is_vector_type(field.type, True) for field in fields)
    if pa.types.is_map(data_type):
        return not pa.types.is_string(data_type.item_type)
    if pa.types.is_nested(data_type):
        item_type = data_type.value_type
        is_text = "string" in str(item_type) and not pa.types.is_nested(item_type)
        return not (is_text or (pa.types.is_integer(item_type) and not is_nested))
    return "binary" in str(data_type)


def _find_vectors(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if "string" not in str(column.type) and not pa.types.is_nested(column.type):
        return pa.chunked_array([], pa.bool_())
    if pa.types.is_nested(column.type):
        column = pa.chunked_array([list(map(str, column.to_pylist()))], pa.string())
    return pc.match_substring_regex(column.cast(pa.string()), _VECTOR_TEXT)
