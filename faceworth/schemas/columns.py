"""The Arrow schemas of the samples, the stored faces and the labels."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import ModelSpec
from faceworth.schemas.options import FUSIONS

STATUSES = ("ok", "no_face", "unreadable", "no_reference", "copy_of_reference", "excluded")
ROLES = ("probe", "reference")
REFERENCE_ORIGINS = ("given", "selected")
BANDS = ("deficient", "marginal", "adequate", "excellent")
FLAGS = ("wrong_subject", "weak_reference", "wrong_reference", "duplicate_subject", "duplicate_image")
IDENTITY_ERROR_FLAGS = ("wrong_subject", "wrong_reference")  # Such a label does not describe its image.
UNTRAINABLE_FLAGS = (*IDENTITY_ERROR_FLAGS, "duplicate_image")
MEASURES = ("yaw", "pitch", "roll", "eye_distance", "sharpness", "exposure", "asymmetry", "occlusion", "expression")

EXTRA_PREFIX = "extra:"  # Of a manifest's pass-through columns, until the labels are written
EMBEDDING_PREFIX = "embedding_"
POINTS_TYPE = pa.list_(pa.float32())
STORED_QUALITIES = ("serfiq", "embedding_norm")  # Beside each embedding
_COMPARATOR_QUANTITIES = ("mated_mean", "non_mated_mean", "utility", "utility_score", *STORED_QUALITIES)
VARIANT_COLUMNS = {"source_sample_id": pa.string(), "degradation": pa.string(), "severity": pa.int32()}

SAMPLE_SCHEMA = pa.schema(
    {
        "key": pa.uint64(),  # Hash of dataset and sample_id
        "subject_key": pa.uint64(),  # Hash of dataset and subject
        "dataset": pa.string(),
        "sample_id": pa.string(),
        "uri": pa.string(),
        "subject": pa.string(),
        "change_token": pa.string(),
        "error": pa.string(),
        "box": POINTS_TYPE,
        "landmarks": POINTS_TYPE,
        "is_reference": pa.bool_(),
        "is_candidate": pa.bool_(),  # May be selected as a reference
        "reference_list_index": pa.int32(),  # -1 if it is not in the reference list
    }
)

STORED_FACE_SCHEMA = pa.schema(
    {
        "key": pa.uint64(),
        "digest": pa.uint64(),  # Hash of the image's bytes
        "content": pa.uint64(),  # Hash of everything that determines the row
        "status": pa.string(),
        "error": pa.string(),
        "face_count": pa.int32(),
        "box": POINTS_TYPE,
        "landmarks": POINTS_TYPE,
        **dict.fromkeys(MEASURES, pa.float32()),
    }
)

# The references of a gallery. Format 1 has only the first seven columns.
REFERENCE_SCHEMA = pa.schema(
    {
        **dict.fromkeys(("key", "subject_key"), pa.uint64()),
        **dict.fromkeys(("dataset", "sample_id"), pa.string()),
        "digest": pa.uint64(),
        "origin": pa.string(),
        "anchor": pa.bool_(),  # Counts as a non-mated reference
        "is_wrong": pa.bool_(),  # Its subject's other images do not confirm it.
        "uri": pa.string(),
        **dict.fromkeys(("box", "landmarks"), POINTS_TYPE),
        **dict.fromkeys(("yaw", "pitch", "eye_distance"), pa.float32()),
    }
)


def create_labels_schema(
    comparator_names: Iterable[str], on_top_names: Iterable[str] = (), has_variants: bool = False
) -> pa.Schema:
    """Return the schema of the labels, without a manifest's pass-through columns."""
    score_names = []
    for comparator_name in comparator_names:
        score_names += [f"{quantity}_{comparator_name}" for quantity in _COMPARATOR_QUANTITIES]
    score_names += [f"serfiq_on_top_{name}" for name in on_top_names]
    score_names += [f"utility_score_{fusion}" for fusion in FUSIONS]
    variant_fields = VARIANT_COLUMNS if has_variants else {}
    return pa.schema(
        {
            **dict.fromkeys(("dataset", "sample_id", "uri", "subject", "role", "status", "error"), pa.string()),
            "face_count": pa.int32(),
            "box": POINTS_TYPE,
            "landmarks": POINTS_TYPE,
            **dict.fromkeys(score_names, pa.float64()),
            "label": pa.int32(),
            "pooled_label": pa.int32(),
            "band": pa.string(),
            "split": pa.string(),
            "flags": pa.list_(pa.string()),
            "subject_similarity": pa.float64(),
            "resembles_dataset": pa.string(),
            "resembles_subject": pa.string(),
            **dict.fromkeys(MEASURES, pa.float32()),
            "reference_origin": pa.string(),
            "portrait_misses": pa.list_(pa.string()),
            "image_digest": pa.string(),
            **variant_fields,
        }
    )


def create_qualities_schema(comparators: Iterable[ModelSpec], quality_models: Iterable[ModelSpec]) -> pa.Schema:
    """Return the schema of the output of `score`, without a manifest's pass-through columns."""
    names = ("dataset", "sample_id", "uri", "subject", "status", "error", "face_count", "box", "landmarks", *MEASURES)
    quality_names = [name for comparator in comparators for name in list_quality_names(comparator)]
    quality_names += [model.name for model in quality_models]
    labels_schema = create_labels_schema(())
    fields = [labels_schema.field(name) for name in names]
    fields += [pa.field(name, pa.float64()) for name in quality_names]
    fields.append(labels_schema.field("image_digest"))
    return pa.schema(fields)


def list_quality_names(comparator: ModelSpec) -> list[str]:
    """Return the columns of a comparator's stored qualities, in their order."""
    return [f"{quality}_{comparator.name}" for quality in STORED_QUALITIES]


def is_embedding_column(name: str) -> bool:
    """Return whether a manifest's normalised column is a comparator's embedding, and not the norm of one."""
    return name.startswith(EMBEDDING_PREFIX) and not name.startswith("embedding_norm_")


def unify_extra_fields(fields: Iterable[pa.Field]) -> pa.Schema:
    """Return one field for each name. A column with conflicting types becomes a string column."""
    types: dict[str, pa.DataType] = {}
    for field in fields:
        known_type = types.get(field.name, pa.null())
        if known_type == pa.null():
            types[field.name] = field.type
        elif field.type not in (known_type, pa.null()):
            types[field.name] = pa.string()
    return pa.schema(types)


def append_extra_fields(schema: pa.Schema, extra_fields: Iterable[pa.Field]) -> pa.Schema:
    """Append pass-through columns, prefixing `input_` to a name that collides with another in any letter case."""
    for field in extra_fields:
        name = field.name.removeprefix(EXTRA_PREFIX)
        reserved_names = {existing_name.lower() for existing_name in schema.names}
        reserved_names.add("source_sample_id")  # It marks a variant, also in a run without any.
        while name.lower() in reserved_names:
            name = f"input_{name}"
        schema = schema.append(field.with_name(name))
    return schema


def find_slice_columns(requested_names: Iterable[str], column_names: Iterable[str]) -> list[str]:
    """Return those of `column_names` that `--slice` names, however it spells them. Raises FaceworthError."""
    columns_by_key = {_normalize_slice_name(name): name for name in column_names}
    requested_by_key = {_normalize_slice_name(name): name for name in requested_names}
    for key, name in requested_by_key.items():
        if key not in columns_by_key:
            available = ", ".join(columns_by_key.values()) or "none"
            raise FaceworthError(f"--slice {name} is not a column of the labels or the manifest: {available}")
    return [columns_by_key[key] for key in requested_by_key]


def _normalize_slice_name(name: str) -> str:
    return normalize_column_name(name).removeprefix("input_")


def cast_to_schema(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return `table` in the order and types of `schema`, with nulls for missing columns."""
    names = set(table.column_names)
    columns = []
    for field in schema:
        if field.name in names:
            columns.append(table[field.name].cast(field.type))
        else:
            columns.append(pa.nulls(len(table), field.type))
    return pa.table(columns, schema=schema)


def merge_columns(*tables: pa.Table) -> dict[str, Any]:
    """Return the columns of `tables` by name. Where two tables have the same name, the later one's is returned."""
    columns = {}
    for table in tables:
        for name in table.column_names:
            columns[name] = table[name]
    return columns


def normalize_column_name(name: str) -> str:
    """Return a header cell in lower case, with underscores between its words."""
    return re.sub(r"[\s_-]+", "_", name.strip(" \t#\ufeff\u00a0").lower())


def normalize_text(text: str) -> str:
    """Return Unicode's composed form (NFC), in which macOS's and other systems' spellings of a name are equal."""
    return text if text.isascii() else unicodedata.normalize("NFC", text)
