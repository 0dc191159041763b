"""The computed columns of the labels."""

from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.schemas.columns import BANDS, FLAGS, list_quality_names
from faceworth.schemas.job import ModelSpec
from faceworth.schemas.options import SPLITS, Options
from faceworth.schemas.run import Calibration
from faceworth.scoring import utility
from faceworth.scoring.groups import find_people
from faceworth.scoring.portrait import find_portrait_violations

type Columns = dict[str, pa.Array | pa.ChunkedArray | np.ndarray]


def compute_utility_columns(means: pa.Table, calibrations: Mapping[str, Calibration], options: Options) -> Columns:
    """Return the utilities, utility scores, labels and band, from each comparator's mated and non-mated `means`."""
    utilities = _compute_utilities(means, calibrations)
    scores = _scale_utilities(utilities, calibrations, options)
    labels = _compute_labels(scores, options)
    pooled_utilities = _compute_utilities(means, calibrations, prefix="pooled_")
    pooled_scores = _scale_utilities(pooled_utilities, calibrations, options)
    band_indices = replace_nan_with_null(utility.compute_band_indices(labels)).cast(pa.int8())

    columns: Columns = {f"utility_{name}": values for name, values in utilities.items()}
    columns |= {f"utility_score_{name}": values for name, values in scores.items()}
    columns["label"] = labels
    columns["pooled_label"] = _compute_labels(pooled_scores, options)
    columns["band"] = pa.array(BANDS).take(band_indices)
    return columns


def _compute_utilities(
    means: pa.Table, calibrations: Mapping[str, Calibration], prefix: str = ""
) -> dict[str, np.ndarray]:
    return {
        name: utility.compute_utility(
            mated_mean=means[f"{prefix}mated_mean_{name}"].to_numpy(),
            non_mated_mean=means[f"{prefix}non_mated_mean_{name}"].to_numpy(),
            calibration=calibration,
        )
        for name, calibration in calibrations.items()
    }


def _scale_utilities(
    utilities: Mapping[str, np.ndarray], calibrations: Mapping[str, Calibration], options: Options
) -> dict[str, np.ndarray]:
    """Return the utility score of each comparator and of each fusion."""
    scores = {name: utility.scale_utility(utilities[name], calibrations[name], options.scale) for name in utilities}
    return scores | utility.fuse_scores(scores)


def _compute_labels(scores: Mapping[str, np.ndarray], options: Options) -> np.ndarray:
    """Return the rounded scores of the fusion. A label needs a score from every comparator, whatever the fusion."""
    return np.where(np.isnan(scores["mean"]), np.nan, utility.round_half_up(scores[options.fusion]))


def compute_identity_columns(subject_keys: np.ndarray, results: pa.Table, people: pa.Table) -> Columns:
    """Return the split, the flags and the resembled subject.

    Args:
        subject_keys: The subject of each row.
        results: Each row's `status`, `is_kept` and `resembled_key`, and a column for each flag but `duplicate_subject`.
        people: A table in PEOPLE_SCHEMA.
    """
    subjects = find_people(people, subject_keys)
    has_alias = subjects["alias_key"].to_numpy() != subject_keys
    is_excluded = np.asarray(pc.equal(results["status"], "excluded"))
    has_alias &= ~np.asarray(results["is_kept"]) & ~is_excluded
    flag_table = results.append_column("duplicate_subject", [has_alias])
    flags = {name: np.asarray(flag_table[name]) for name in FLAGS}
    alias_keys = pc.if_else(has_alias, subjects["alias_key"], None)
    resembled_keys = pc.if_else(results["wrong_subject"], results["resembled_key"], alias_keys)
    resembled = find_people(people, pc.coalesce(resembled_keys, subject_keys).to_numpy())
    return {
        "split": pa.array(SPLITS).take(subjects["split_index"]),
        "flags": _list_true_names(flags, is_null=np.zeros(len(results), bool)),
        "resembles_dataset": pc.if_else(resembled_keys.is_valid(), resembled["dataset"], None),
        "resembles_subject": pc.if_else(resembled_keys.is_valid(), resembled["subject"], None),
    }


def name_quality_columns(models: Iterable[ModelSpec], qualities: Mapping[str, np.ndarray]) -> Columns:
    """Return each comparator's stored `qualities` as columns."""
    columns: Columns = {}
    for model in models:
        for index, name in enumerate(list_quality_names(model)):
            columns[name] = qualities[model.name][:, index]
    return columns


def format_digests(digests: pa.ChunkedArray) -> pa.Array:
    """Return 16 hexadecimal digits for each. Many readers of the labels have no unsigned 64-bit type."""
    text = digests.fill_null(0).to_numpy().astype("<u8").tobytes().hex().encode()
    values = pa.array(np.frombuffer(text, "S16"), mask=np.asarray(digests.is_null()))
    return values.cast(pa.string())


def compute_role_columns(faces: pa.Table, is_reference: np.ndarray) -> Columns:
    """Return each row's role, and for a reference the portrait limits that it exceeds."""
    is_measured = is_reference & np.asarray(faces["sharpness"].is_valid())
    return {
        "role": pc.if_else(is_reference, "reference", "probe"),
        "portrait_misses": _list_true_names(find_portrait_violations(faces), is_null=~is_measured),
    }


def replace_nan_with_null(column: pa.Array | pa.ChunkedArray | np.ndarray) -> pa.Array:
    """Return `column` as an Arrow array in which each NaN is null."""
    if isinstance(column, np.ndarray):
        column = pa.array(column)
    if not pa.types.is_floating(column.type):
        return column
    return pc.if_else(pc.is_nan(column), None, column)


def _list_true_names(masks: dict[str, np.ndarray], is_null: np.ndarray) -> pa.Array:
    """Return for each row the names of the masks that are true in it."""
    matrix = np.column_stack(list(masks.values())) & ~is_null[:, None]
    offsets = np.concatenate([[0], matrix.sum(axis=1).cumsum()]).astype(np.int32)
    _, name_indices = matrix.nonzero()
    names = pa.array(list(masks)).take(name_indices)
    return pa.ListArray.from_arrays(offsets, names, mask=pa.array(is_null))
