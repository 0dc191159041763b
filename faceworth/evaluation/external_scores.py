"""Another FIQA algorithm's quality scores, matched to a run's rows."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.readers.reference_list import normalize_sample_path
from faceworth.readers.tables import TableBatch, read_batches
from faceworth.schemas.columns import normalize_column_name
from faceworth.schemas.errors import FaceworthError
from faceworth.storage import filesystem
from faceworth.storage.labels import iter_labels

_ID_COLUMNS = ("sample_id", "id", "uri", "filename", "file_name", "file", "path", "image", "img", "name")
_SCORE_COLUMNS = ("unifiedqualityscore", "quality", "score", "quality_score", "prediction")
_MISSING_VALUES = ("", "na", "n/a", "#n/a", "null", "none")
_THOUSANDS_PATTERN = r"-?[1-9]\d{0,2},\d{3}"
_FACEQNET_CROP_PATTERN = r"(?i)(\.\w+)_0\.jpg$"  # FaceQnet scores a crop of each face; 0 is the first.


@dataclass(frozen=True)
class ExternalScores:
    values: np.ndarray  # For each row of the run; NaN if the file has no score for it
    unmatched_count: int  # Rows of the file that name no image of the run
    unscored_count: int  # Rows of the file without a score


def read_external_scores(path: str, labels: pa.Table, name: str = "") -> ExternalScores:
    """Read a file of scores, or the output of `score`. `labels` has the run's dataset, sample_id and uri.

    Among several columns of scores, that of the quality `name` is taken.
    """
    id_chunks, score_chunks = [], []
    for batch in _read_score_batches(path):
        ids = list(map(normalize_sample_path, batch.get_strings(*_ID_COLUMNS) or []))
        if datasets := batch.get_strings("dataset"):
            ids = [f"{dataset}/{sample_id}" for dataset, sample_id in zip(datasets, ids, strict=True)]
        id_chunks.append(pa.array(ids, pa.string()))
        score_chunks.append(_parse_scores(batch, normalize_column_name(name)))
    if not id_chunks:
        raise FaceworthError(f"{path} has no rows")
    scores, row_indices = np.concatenate(score_chunks), match_ids(pa.chunked_array(id_chunks), labels)
    is_usable = (row_indices >= 0) & ~np.isnan(scores)
    values = np.full(len(labels), np.nan)
    values[row_indices[is_usable]] = scores[is_usable]
    for index in np.flatnonzero(is_usable & (values[row_indices] != scores))[:1]:
        raise FaceworthError(f"{path} has two different scores for {labels['sample_id'][row_indices[index]]}")
    if np.isnan(scores).all():
        raise FaceworthError(f"{path}: the score column is empty")
    if not is_usable.any():
        raise FaceworthError(
            f"{path} scores no image of the run: it has ids like {id_chunks[0][0]}, the run {labels['sample_id'][0]}"
        )
    return ExternalScores(values, int((row_indices < 0).sum()), int(np.isnan(scores).sum()))


def _read_score_batches(path: str) -> Iterator[TableBatch]:
    directory = path.removesuffix("/qualities")
    if filesystem.is_file(path) or not filesystem.is_file(f"{directory}/run.json"):
        return read_batches(path, _is_header, "sample_id and score")
    return (TableBatch(path, table, range(1, len(table) + 1)) for table in iter_labels(directory))


def _is_header(names: set[str]) -> bool:
    return len(names - {""}) > 1 and not names.isdisjoint(_ID_COLUMNS)


def _parse_scores(batch: TableBatch, quality_name: str) -> np.ndarray:
    names = map(normalize_column_name, batch.table.column_names)
    other_names = [name for name in names if name not in (*_ID_COLUMNS, "dataset")]
    model_names, serfiq_names = ([n for n in other_names if n.startswith(prefix)] for prefix in ("quality_", "serfiq_"))
    candidates = model_names or serfiq_names or other_names  # The output of `score` has the first two kinds.
    exact_names = (f"quality_{quality_name}", quality_name) if candidates != other_names else ()
    cells = batch.get_strings(*exact_names, *_SCORE_COLUMNS, *(candidates if len(candidates) == 1 else ()))
    if cells is None:
        remedy = "name the quality as one of its columns" if exact_names else "name the score column `score`"
        raise FaceworthError(f"{batch.source_name}: {remedy}; it has {', '.join(candidates)}")
    comma_rows = [index for index, cell in enumerate(cells) if "," in cell]
    may_be_thousands = comma_rows and all(re.fullmatch(_THOUSANDS_PATTERN, cells[index]) for index in comma_rows)
    if may_be_thousands and any(map(str.isdigit, cells)):
        cause = f"the comma in {cells[comma_rows[0]]!r} could be a thousands or a decimal separator"
        raise batch.create_error(comma_rows[0], cause)
    scores = np.full(len(cells), np.nan)
    for index, cell in enumerate(cells):
        try:
            if cell.lower() not in _MISSING_VALUES:
                scores[index] = float(cell.strip("[] ").replace(",", "."))
        except ValueError:
            raise batch.create_error(index, f"the score {cell!r} is not a number") from None
    if scalars := batch.get_strings("unifiedqualityscore.scalar"):  # OFIQ marks a failed measure with -1.
        scores[np.array(scalars) == "-1"] = math.nan
    return scores


def match_ids(ids: pa.ChunkedArray, labels: pa.Table) -> np.ndarray:
    """Return each id's row, or -1. An id is a uri, ends in a sample_id, or is a file name that only one image has."""
    row_indices = np.full(len(ids), -1)

    def match_remaining(queries: pa.ChunkedArray, keys: pa.ChunkedArray) -> None:
        if len(unmatched := np.flatnonzero(row_indices < 0)):
            matches = pc.index_in(queries.take(unmatched), keys, skip_nulls=True).fill_null(-1).to_numpy()
            is_ambiguous = np.bincount(pc.index_in(keys, keys).to_numpy(), minlength=len(keys)) > 1
            row_indices[unmatched] = np.where(is_ambiguous[matches], -1, matches)

    match_remaining(ids, labels["sample_id"])
    if (row_indices < 0).any():
        ids = suffixes = pc.replace_substring_regex(ids, _FACEQNET_CROP_PATTERN, r"\1")
        qualified_ids = pc.binary_join_element_wise(labels["dataset"], labels["sample_id"], "/")
        match_remaining(ids, labels["uri"])
        for _ in range(pc.max(pc.count_substring(ids, "/")).as_py() + 1):
            match_remaining(suffixes, qualified_ids)
            match_remaining(suffixes, labels["sample_id"])
            suffixes = pc.replace_substring_regex(suffixes, r"^[^/]*/(.*)$", r"\1")
        file_names = pc.replace_substring_regex(labels["sample_id"], r"^.*/", "")
        match_remaining(ids, file_names)
        if (row_indices < 0).all():  # The ids are of copies in another directory, perhaps in another format.
            match_remaining(*(pc.replace_substring_regex(names, r"\.\w+$", "") for names in (suffixes, file_names)))
    return row_indices
