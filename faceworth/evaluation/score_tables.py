"""Parsing quality scores: a table with or without a header, or the output directory of `score`."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from faceworth import filesystem
from faceworth.evaluation.id_tables import get_cells, has_image_extension, read_id_table
from faceworth.evaluation.quality_columns import CIRCULAR_COLUMNS, list_quality_columns
from faceworth.evaluation.training_digest import UNKNOWN_TRAINING_NOTE, TrainingDigest, read_scored_digest
from faceworth.readers.tables import TableBatch
from faceworth.schemas.columns import MEASURES, normalize_column_name
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import QUALITY_PREFIX
from faceworth.storage.labels import iter_labels, read_run

# In order of preference: beside a path, `id` and `name` may be a row number or a subject.
_ID_COLUMNS = (
    *("sample_id", "uri", "filename", "file_name", "file", "path", "filepath", "file_path", "image_path", "img_path"),
    *("image", "img", "image_name", "img_name", "image_id", "id", "name"),
)
_OFIQ_COLUMN = "unifiedqualityscore"
_SCORE_COLUMNS = ("quality", "score", "prediction")
_MISSING_VALUES = ("", "na", "n/a", "#n/a", "null", "none")
_match_thousands = re.compile(r"-?[1-9]\d{0,2},\d{3}").fullmatch
_ROW_SCHEMA = pa.schema({**dict.fromkeys(("id", "dataset", "uri", "image_digest"), pa.string()), "score": pa.float64()})


@dataclass(frozen=True)
class ScoreTable:
    """One column of scores, before it is matched to a run."""

    rows: pa.Table  # id, dataset (or an empty string), uri and image_digest (or null), and score (or NaN)
    notes: tuple[str, ...] = ()
    training_digest: TrainingDigest | None = None


def read_score_table(path: str, quality_name: str) -> ScoreTable:
    """Read at least one row. `quality_name` selects among several columns of scores. Raises FaceworthError."""
    directory = path.removesuffix("/qualities")
    if not filesystem.is_file(path) and filesystem.is_file(f"{directory}/run.json"):
        return _read_run_scores(directory, quality_name)
    batches = _name_columns(read_id_table(path, _is_header, "sample_id and score"))
    first_batch = next((batch for batch in batches if len(batch.table)), None)
    if first_batch is None:
        raise FaceworthError(f"{path} has no rows of an id and a score")
    names = map(normalize_column_name, first_batch.table.column_names)
    columns = [name for name in names if name not in (*_ID_COLUMNS, "dataset")]
    column = _select_column(path, quality_name, columns, _list_likely_columns(columns))
    notes = (f"the scores are those of the column {column}.",) if len(columns) > 1 else ()
    return ScoreTable(_parse_batches(itertools.chain([first_batch], batches), column), notes)


def _read_run_scores(directory: str, quality_name: str) -> ScoreTable:
    """Read a column that faceworth computed. A manifest's pass-through columns are never taken."""
    run = read_run(directory)
    columns = [*list_quality_columns(run), *MEASURES]
    if run.has_labels:
        columns += ["label", *CIRCULAR_COLUMNS]
    models = {QUALITY_PREFIX + name: model for name, model in run.models.items()}
    likely_columns = list(models) or [name for name in columns if name.startswith("serfiq_")]
    column = _select_column(directory, quality_name, columns, likely_columns)
    names = ["dataset", "sample_id", "uri", column]
    if run.format_version > 1:
        names.append("image_digest")
    tables = (table.select(names) for table in iter_labels(directory))
    batches = (TableBatch(directory, table, range(1, len(table) + 1)) for table in tables)
    rows = _parse_batches(batches, normalize_column_name(column))
    if column not in models:
        return ScoreTable(rows, (f"the scores are those of the column {column}.",))
    digest = read_scored_digest(directory, models[column]["sha256"])
    return ScoreTable(rows, () if digest else (UNKNOWN_TRAINING_NOTE,), digest)


def _is_header(names: set[str]) -> bool:
    return len(names - {""}) > 1 and not names.isdisjoint(_ID_COLUMNS)


def _list_likely_columns(columns: list[str]) -> list[str]:
    if _OFIQ_COLUMN in columns:
        return [_OFIQ_COLUMN]
    usual_columns = [name for name in columns if name in _SCORE_COLUMNS or name.startswith(QUALITY_PREFIX)]
    return usual_columns or [name for name in columns if name.startswith("serfiq_")] or columns


def _select_column(path: str, quality_name: str, columns: Sequence[str], likely_columns: Sequence[str]) -> str:
    """Return the column that `quality_name` names, or else the only one of `likely_columns`."""
    columns_by_key = {normalize_column_name(name): name for name in columns}
    key = normalize_column_name(quality_name)
    column = columns_by_key.get(QUALITY_PREFIX + key) or columns_by_key.get(key)
    if column is None and len(likely_columns) != 1:
        raise FaceworthError(
            f"{path}: name the quality as one of its columns, or name the score column `score`; "
            f"it has {', '.join(likely_columns or columns) or 'only ids'}"
        )
    column = column or likely_columns[0]
    if column in CIRCULAR_COLUMNS:
        raise FaceworthError(
            f"{path}: {column} is computed from the scores of the evaluated pairs, so it is not ranked"
        )
    return column


def _name_columns(batches: Iterable[TableBatch]) -> Iterator[TableBatch]:
    """Give rows without a header the columns sample_id and score, and skip the titles above them."""
    has_started = False
    for batch in batches:
        rows = get_cells(batch)
        if rows is None:
            yield batch
            continue
        start = 0 if has_started else len(list(itertools.takewhile(_is_title, rows)))
        has_started = start < len(rows) or has_started
        indices = [index for index in range(start, len(rows)) if rows[index]]
        records = [_parse_cells(batch, index, rows[index]) for index in indices]
        table = pa.Table.from_pylist(records, pa.schema(dict.fromkeys(("sample_id", "score"), pa.string())))
        yield TableBatch(batch.source_name, table, [batch.row_labels[index] for index in indices])


def _is_title(cells: list[str]) -> bool:
    has_score = len(cells) in (2, 3) and _parse_number(cells[-1]) is not None
    return not has_score and not any(map(has_image_extension, cells))


def _parse_cells(batch: TableBatch, index: int, cells: list[str]) -> dict[str, str]:
    match cells:
        case [sample_id] if has_image_extension(sample_id):
            return {"sample_id": sample_id, "score": ""}
        case [score, sample_id] if has_image_extension(sample_id):
            return {"sample_id": sample_id, "score": score}
        case [sample_id, score]:
            return {"sample_id": sample_id, "score": score}
        case [row_number, sample_id, score] if row_number.isdigit() and not _parse_number(sample_id):
            return {"sample_id": sample_id, "score": score}
    cause = f"expected an id and a score, not {' '.join(cells)[:200]!r}; add a header with sample_id and score"
    raise batch.create_error(index, cause)


def _parse_batches(batches: Iterable[TableBatch], column: str) -> pa.Table:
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
    cells = batch.get_strings(column) or []
    comma_rows = [index for index, cell in enumerate(cells) if "," in cell]
    may_be_thousands = comma_rows and all(_match_thousands(cells[index]) for index in comma_rows)
    if may_be_thousands and any(map(str.isdigit, cells)):
        cause = f"the comma in {cells[comma_rows[0]]!r} could be a thousands or a decimal separator"
        raise batch.create_error(comma_rows[0], cause)
    scores = np.full(len(cells), np.nan)
    for index, cell in enumerate(cells):
        if cell.lower() in _MISSING_VALUES:
            continue
        score = _parse_number(cell)
        if score is None:
            raise batch.create_error(index, f"the score {cell[:200]!r} is not a number")
        scores[index] = score
    scalars = batch.get_strings(f"{column}.scalar")
    if scalars:
        scores[np.array(scalars) == "-1"] = np.nan  # OFIQ marks a failed measure so.
    return scores


def _parse_number(cell: str) -> float | None:
    """Parse a number with a decimal point or comma, perhaps printed as an array of one element."""
    text = cell.strip("[] ").replace(",", ".").replace("\N{MINUS SIGN}", "-")
    try:
        return None if "_" in text else float(text)  # Python reads the id 1_2 as 12.
    except ValueError:
        return None
