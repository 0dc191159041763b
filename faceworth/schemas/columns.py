"""The Arrow schemas of the samples, the stored faces and the labels."""

import re
import unicodedata
from collections.abc import Iterable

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
    quantities = ("mated_mean", "non_mated_mean", "utility", "utility_score", *STORED_QUALITIES)
    return pa.schema(
        {
            **dict.fromkeys(("dataset", "sample_id", "uri", "subject", "role", "status", "error"), pa.string()),
            "face_count": pa.int32(),
            "box": POINTS_TYPE,
            "landmarks": POINTS_TYPE,
            **{f"{quantity}_{name}": pa.float64() for name in comparator_names for quantity in quantities},
            **{f"serfiq_on_top_{name}": pa.float64() for name in on_top_names},
            **{f"utility_score_{fusion}": pa.float64() for fusion in FUSIONS},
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
            **(VARIANT_COLUMNS if has_variants else {}),
        }
    )


def create_qualities_schema(comparators: Iterable[ModelSpec], quality_models: Iterable[ModelSpec]) -> pa.Schema:
    """Return the schema of the output of `score`, without a manifest's pass-through columns."""
    names = ("dataset", "sample_id", "uri", "subject", "status", "error", "face_count", "box", "landmarks", *MEASURES)
    quality_names = [name for comparator in comparators for name in list_quality_names(comparator)]
    quality_names += [model.name for model in quality_models]
    qualities = [pa.field(name, pa.float64()) for name in quality_names]
    labels_schema = create_labels_schema(())
    return pa.schema([*map(labels_schema.field, names), *qualities, labels_schema.field("image_digest")])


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
        known_types = {types.get(field.name, field.type), field.type} - {pa.null()}
        types[field.name] = pa.string() if len(known_types) > 1 else next(iter(known_types), pa.null())
    return pa.schema(types)


def append_extra_fields(schema: pa.Schema, extra_fields: Iterable[pa.Field]) -> pa.Schema:
    """Append pass-through columns, prefixing `input_` to a name that collides with another in any letter case."""
    for field in extra_fields:
        name = field.name.removeprefix(EXTRA_PREFIX)
        while name.lower() in ("source_sample_id", *map(str.lower, schema.names)):  # That one marks a variant.
            name = f"input_{name}"
        schema = schema.append(field.with_name(name))
    return schema


def find_slice_columns(requested_names: Iterable[str], column_names: Iterable[str]) -> list[str]:
    """Return those of `column_names` that `--slice` names, however it spells them. Raises FaceworthError."""
    names = {normalize_column_name(name).removeprefix("input_"): name for name in column_names}
    keys = {normalize_column_name(name).removeprefix("input_"): name for name in requested_names}
    unknown_names = [name for key, name in keys.items() if key not in names]
    if unknown_names:
        available = ", ".join(names.values()) or "none"
        raise FaceworthError(f"--slice {unknown_names[0]} is not a column of the labels or the manifest: {available}")
    return [names[key] for key in keys]


def cast_to_schema(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return `table` in the order and types of `schema`, with nulls for missing columns."""
    names = set(table.column_names)
    columns = [
        table[field.name].cast(field.type) if field.name in names else pa.nulls(len(table), field.type)
        for field in schema
    ]
    return pa.table(columns, schema=schema)


def normalize_column_name(name: str) -> str:
    """Return a header cell in lower case, with underscores between its words."""
    return re.sub(r"[\s_-]+", "_", name.strip(" \t#\ufeff\u00a0").lower())


def normalize_text(text: str) -> str:
    """Return Unicode's composed form (NFC), in which macOS's and other systems' spellings of a name are equal."""
    return text if text.isascii() else unicodedata.normalize("NFC", text)
