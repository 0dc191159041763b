"""Parsing quality scores: a table with or without a header, or the output directory of `score`."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from faceworth import filesystem
from faceworth.evaluation.id_tables import get_cells, has_image_extension, read_id_table, shorten_text
from faceworth.evaluation.quality_columns import CIRCULAR_COLUMNS, SERFIQ_PREFIX, list_quality_columns
from faceworth.evaluation.training_digest import UNKNOWN_TRAINING_NOTE, TrainingDigest, read_scored_digest
from faceworth.readers.column_aliases import IMAGE_ID_COLUMNS
from faceworth.readers.tables import TableBatch
from faceworth.schemas.columns import MEASURES, normalize_column_name
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import QUALITY_PREFIX
from faceworth.storage.labels import iter_labels, read_run
from faceworth.storage.run_reader import list_digest_columns

# In order of preference. Beside a file name, `path` may be only a directory. Beside a path, `id` and `name` may be a
# row number or a subject.
_PREFERRED_ID_COLUMNS = ("sample_id", "uri", "filename", "file_name", "file")
_ID_COLUMNS = (*_PREFERRED_ID_COLUMNS, *IMAGE_ID_COLUMNS, "img_name", "image_id", "id", "name")
_OFIQ_COLUMN = "unifiedqualityscore"
_OFIQ_FAILURE = "-1"  # The value of `<measure>.scalar` for a measure that failed
_SCORE_COLUMNS = ("quality", "score", "prediction")
_MISSING_VALUES = ("", "na", "n/a", "#n/a", "null", "none")
_THOUSANDS_PATTERN = re.compile(r"-?[1-9]\d{0,2},\d{3}")
_HEADERLESS_SCHEMA = pa.schema({"sample_id": pa.string(), "score": pa.string()})
_ROW_SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "dataset": pa.string(),  # Empty if the table has none
        "uri": pa.string(),  # Null if the table has none
        "image_digest": pa.string(),  # Null if the table has none
        "score": pa.float64(),  # NaN if the row has none
    }
)


@dataclass(frozen=True)
class ScoreTable:
    """One column of scores, before it is matched to a run."""

    rows: pa.Table  # In _ROW_SCHEMA
    notes: tuple[str, ...] = ()
    training_digest: TrainingDigest | None = None


def read_score_table(path: str, quality_name: str) -> ScoreTable:
    """Read at least one row. `quality_name` selects among several columns of scores. Raises FaceworthError."""
    directory = path.removesuffix("/qualities")
    if not filesystem.is_file(path) and filesystem.is_file(f"{directory}/run.json"):
        return _read_run_scores(directory, quality_name)
    batches = _name_columns(read_id_table(path, _is_header, "sample_id and score"))
    non_empty_batches = (batch for batch in batches if len(batch.table) > 0)
    first_batch = next(non_empty_batches, None)
    if first_batch is None:
        raise FaceworthError(f"{path} has no rows of an id and a score")
    names = [normalize_column_name(name) for name in first_batch.table.column_names]
    columns = [name for name in names if name not in (*_ID_COLUMNS, "dataset")]
    column = _select_column(path, quality_name, columns, _list_likely_columns(columns))
    rows = _parse_batches(itertools.chain([first_batch], batches), column)
    if len(columns) == 1:
        return ScoreTable(rows)
    return ScoreTable(rows, (_describe_column(column),))


def _read_run_scores(directory: str, quality_name: str) -> ScoreTable:
    """Read a column that faceworth computed. A manifest's pass-through columns are never taken."""
    run = read_run(directory)
    columns = [*list_quality_columns(run), *MEASURES]
    if run.has_labels:
        columns += ["label", *CIRCULAR_COLUMNS]
    models = {QUALITY_PREFIX + name: model for name, model in run.models.items()}
    likely_columns = list(models) or _list_serfiq_columns(columns)
    column = _select_column(directory, quality_name, columns, likely_columns)
    names = ["dataset", "sample_id", "uri", column, *list_digest_columns(run)]
    tables = (table.select(names) for table in iter_labels(directory))
    batches = (TableBatch(directory, table, range(1, len(table) + 1)) for table in tables)
    rows = _parse_batches(batches, normalize_column_name(column))
    if column not in models:
        return ScoreTable(rows, (_describe_column(column),))
    digest = read_scored_digest(directory, models[column]["sha256"])
    if digest is None:
        return ScoreTable(rows, (UNKNOWN_TRAINING_NOTE,))
    return ScoreTable(rows, training_digest=digest)


def _describe_column(column: str) -> str:
    return f"the scores are those of the column {column}."


def _is_header(names: set[str]) -> bool:
    """Return whether `names` include a column of ids and at least one other."""
    has_id_column = not names.isdisjoint(_ID_COLUMNS)
    return has_id_column and len(names - {""}) > 1


def _list_likely_columns(columns: list[str]) -> list[str]:
    """Return the first non-empty group of `columns`: OFIQ's, those named like a score, SER-FIQ's, or all."""
    if _OFIQ_COLUMN in columns:
        return [_OFIQ_COLUMN]
    usual_columns = [name for name in columns if name in _SCORE_COLUMNS or name.startswith(QUALITY_PREFIX)]
    return usual_columns or _list_serfiq_columns(columns) or columns


def _list_serfiq_columns(columns: list[str]) -> list[str]:
    return [name for name in columns if name.startswith(SERFIQ_PREFIX)]


def _select_column(path: str, quality_name: str, columns: Sequence[str], likely_columns: Sequence[str]) -> str:
    """Return the column that `quality_name` names, or else the only one of `likely_columns`."""
    columns_by_key = {normalize_column_name(name): name for name in columns}
    key = normalize_column_name(quality_name)
    column = columns_by_key.get(QUALITY_PREFIX + key) or columns_by_key.get(key)
    if column is None and len(likely_columns) != 1:
        candidates = ", ".join(likely_columns or columns) or "only ids"
        raise FaceworthError(
            f"{path}: name the quality as one of its columns, or name the score column `score`; it has {candidates}"
        )
    column = column or likely_columns[0]
    if column in CIRCULAR_COLUMNS:
        raise FaceworthError(
            f"{path}: {column} is computed from the scores of the evaluated pairs, so it is not ranked"
        )
    return column


def _name_columns(batches: Iterable[TableBatch]) -> Iterator[TableBatch]:
    """Give rows without a header the columns sample_id and score, and skip the titles above them."""
    is_past_titles = False
    for batch in batches:
        rows = get_cells(batch)
        if rows is None:
            yield batch
            continue
        indices = []
        for index, cells in enumerate(rows):
            if not is_past_titles and _is_title(cells):
                continue
            is_past_titles = True
            if cells:
                indices.append(index)
        records = [_parse_cells(batch, index, rows[index]) for index in indices]
        row_labels = [batch.row_labels[index] for index in indices]
        yield TableBatch(batch.source_name, pa.Table.from_pylist(records, _HEADERLESS_SCHEMA), row_labels)


def _is_title(cells: list[str]) -> bool:
    """Return whether a row has neither a score nor the name of an image file."""
    has_score = len(cells) in (2, 3) and _parse_number(cells[-1]) is not None
    names_image = any(has_image_extension(cell) for cell in cells)
    return not has_score and not names_image


def _parse_cells(batch: TableBatch, index: int, cells: list[str]) -> dict[str, str]:
    """Return the id and the score in a row without a header, which is row `index` of `batch`."""
    match cells:
        case [sample_id] if has_image_extension(sample_id):
            return {"sample_id": sample_id, "score": ""}
        case [score, sample_id] if has_image_extension(sample_id):
            return {"sample_id": sample_id, "score": score}
        case [sample_id, score]:
            return {"sample_id": sample_id, "score": score}
        case [row_number, sample_id, score] if row_number.isdigit() and not _parse_number(sample_id):
            return {"sample_id": sample_id, "score": score}
    text = shorten_text(" ".join(cells))
    raise batch.create_error(index, f"expected an id and a score, not {text!r}; add a header with sample_id and score")


def _parse_batches(batches: Iterable[TableBatch], column: str) -> pa.Table:
    """Return the rows of `batches` in _ROW_SCHEMA, with the scores of `column`."""
    tables = []
    for batch in batches:
        row_count = len(batch.table)
        columns = {
            "id": batch.get_strings(*_ID_COLUMNS),
            "dataset": batch.get_strings("dataset") or [""] * row_count,
            "uri": batch.get_strings("uri") or pa.nulls(row_count),
            "image_digest": batch.get_strings("image_digest") or pa.nulls(row_count),
            "score": _parse_scores(batch, column),
        }
        tables.append(pa.table(columns, schema=_ROW_SCHEMA))
    return pa.concat_tables(tables)


def _parse_scores(batch: TableBatch, column: str) -> np.ndarray:
    """Return the numbers in `column`, with NaN for a missing one. Raises FaceworthError."""
    cells = batch.get_strings(column) or []
    _reject_ambiguous_commas(batch, cells)
    scores = np.full(len(cells), np.nan)
    for index, cell in enumerate(cells):
        if cell.lower() in _MISSING_VALUES:
            continue
        score = _parse_number(cell)
        if score is None:
            raise batch.create_error(index, f"the score {shorten_text(cell)!r} is not a number")
        scores[index] = score
    ofiq_scalars = batch.get_strings(f"{column}.scalar")
    if ofiq_scalars:
        has_failed = np.array(ofiq_scalars) == _OFIQ_FAILURE
        scores[has_failed] = np.nan
    return scores


def _reject_ambiguous_commas(batch: TableBatch, cells: list[str]) -> None:
    """Raise FaceworthError if `cells` have integers, and each comma in them could be a thousands separator."""
    comma_indices = [index for index, cell in enumerate(cells) if "," in cell]
    if not comma_indices:
        return
    may_be_thousands = all(_THOUSANDS_PATTERN.fullmatch(cells[index]) for index in comma_indices)
    if may_be_thousands and any(cell.isdigit() for cell in cells):
        first_index = comma_indices[0]
        cause = f"the comma in {cells[first_index]!r} could be a thousands or a decimal separator"
        raise batch.create_error(first_index, cause)


def _parse_number(cell: str) -> float | None:
    """Parse a number with a decimal point or comma, perhaps printed as an array of one element."""
    text = cell.strip("[] ").replace(",", ".").replace("\N{MINUS SIGN}", "-")
    if "_" in text:  # Python reads the id 1_2 as 12.
        return None
    try:
        return float(text)
    except ValueError:
        return None
