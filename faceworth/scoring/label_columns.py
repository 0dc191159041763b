"""The computed columns of the labels."""

from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.schemas.columns import BANDS, SPLITS, list_quality_names
from faceworth.schemas.job import ModelSpec
from faceworth.schemas.options import Options
from faceworth.schemas.run import Calibration
from faceworth.scoring import utility
from faceworth.scoring.portrait import find_portrait_violations

type Columns = dict[str, pa.Array | pa.ChunkedArray | np.ndarray]


def compute_utility_columns(means: pa.Table, calibrations: Mapping[str, Calibration], options: Options) -> Columns:
    """Return the utilities, utility scores, label and band, from each comparator's mated and non-mated `means`."""
    columns: Columns = {}
    scores = {}
    for name, calibration in calibrations.items():
        columns[f"utility_{name}"] = utilities = utility.compute_utility(
            mated_mean=means[f"mated_mean_{name}"].to_numpy(),
            non_mated_mean=means[f"non_mated_mean_{name}"].to_numpy(),
            calibration=calibration,
        )
        scores[name] = utility.scale_utility(utilities, calibration, options.scale)
    scores |= utility.fuse_scores(scores)
    labels = np.where(np.isnan(scores["mean"]), np.nan, utility.round_half_up(scores[options.fusion]))
    bands = pa.array(BANDS).take(replace_nan_with_null(utility.compute_band_indices(labels)).cast(pa.int8()))
    return columns | {f"utility_score_{name}": scores[name] for name in scores} | {"label": labels, "band": bands}


def compute_identity_columns(
    subject_keys: pa.ChunkedArray,
    checks: pa.Table,
    is_reference: np.ndarray,
    has_wrong_reference: np.ndarray,
    identity_groups: pa.Table,
) -> Columns:
    """Return the split, the flags and the resembled subject. `identity_groups` has a row for each subject."""
    subject_indices = np.searchsorted(identity_groups["subject_key"], subject_keys)
    duplicates = identity_groups["duplicate_index"].to_numpy()[subject_indices]
    split_keys, matches = identity_groups["split_key"].to_numpy(), checks["matched_subject"].to_numpy()
    is_mislabelled = find_mislabelled(subject_keys, checks, identity_groups)
    flags = {
        "wrong_subject": is_mislabelled,
        "weak_reference": is_reference & np.asarray(checks["is_outlier"]),
        "wrong_reference": has_wrong_reference,
        "duplicate_subject": duplicates >= 0,
    }
    resembled_indices = np.where(is_mislabelled, matches, duplicates)
    resembled = identity_groups.take(pa.array(resembled_indices, mask=resembled_indices < 0))
    return {
        "split": pa.array(SPLITS).take(utility.compute_split_indices(split_keys[subject_indices])),
        "flags": _list_true_names(flags, is_null=np.zeros(len(is_reference), bool)),
        "resembles_dataset": resembled["dataset"],
        "resembles_subject": resembled["subject"],
    }


def find_mislabelled(subject_keys: pa.ChunkedArray, checks: pa.Table, identity_groups: pa.Table) -> np.ndarray:
    """Return a mask of the images that match another subject, unless that is a duplicate of their own."""
    split_keys, matches = identity_groups["split_key"].to_numpy(), checks["matched_subject"].to_numpy()
    return (matches >= 0) & (
        split_keys[matches] != split_keys[np.searchsorted(identity_groups["subject_key"], subject_keys)]
    )


def name_quality_columns(models: Iterable[ModelSpec], qualities: Mapping[str, np.ndarray]) -> Columns:
    """Return each model's stored `qualities` as columns. A quality model's is stored as a fraction."""
    return {
        name: values * (100 if model.kind == "quality" else 1)
        for model in models
        for name, values in zip(list_quality_names(model), qualities[model.name].T, strict=False)
    }


def format_digests(digests: pa.ChunkedArray) -> pa.Array:
    """Return 16 hexadecimal digits for each. Many readers of the labels have no unsigned 64-bit type."""
    text = digests.fill_null(0).to_numpy().astype("<u8").tobytes().hex().encode()
    return pa.array(np.frombuffer(text, "S16"), mask=np.asarray(digests.is_null())).cast(pa.string())


def compute_role_columns(faces: pa.Table, is_reference: np.ndarray) -> Columns:
    is_measured = is_reference & np.asarray(faces["sharpness"].is_valid())
    return {
        "role": pc.if_else(is_reference, "reference", "probe"),
        "portrait_misses": _list_true_names(find_portrait_violations(faces), is_null=~is_measured),
    }


def replace_nan_with_null(column: pa.Array | pa.ChunkedArray | np.ndarray) -> pa.Array:
    column = pa.array(column) if isinstance(column, np.ndarray) else column
    return pc.if_else(pc.is_nan(column), None, column) if pa.types.is_floating(column.type) else column


def _list_true_names(masks: dict[str, np.ndarray], is_null: np.ndarray) -> pa.Array:
    """Return for each row the names of the masks that are true in it."""
    matrix = np.column_stack(list(masks.values())) & ~is_null[:, None]
    offsets = np.concatenate([[0], matrix.sum(axis=1).cumsum()]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, pa.array(list(masks)).take(matrix.nonzero()[1]), mask=pa.array(is_null))
