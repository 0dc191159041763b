"""Fixed lists of pairs: LFW's pairs.txt, a table of pairs, or those of an InsightFace .bin input."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.evaluation.external_scores import match_ids
from faceworth.readers.reference_list import normalize_sample_path
from faceworth.readers.tables import TableBatch, read_batches
from faceworth.schemas.columns import normalize_column_name
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.run import Run

_MATED_COLUMNS = ("mated", "is_mated", "same", "is_same", "issame", "genuine", "match", "is_match", "label", "target")
_TRUTH_VALUES = {
    **dict.fromkeys(("1", "1.0", "true", "yes", "mated", "same", "genuine"), True),
    **dict.fromkeys(("0", "0.0", "-1", "false", "no", "non-mated", "different", "impostor"), False),
}
_match_id_column = re.compile(
    r"(?:image|img|path|file|filename|sample|sample_id|id|uri)_?(?:[12ab]|left|right)"
    r"|(?:left|right|first|second|probe|reference)(?:_(?:id|image|path))?|[ab]"
).fullmatch


@dataclass(frozen=True)
class Protocol:
    rows: np.ndarray  # (pairs, 2): indices of the run's rows, or -1 for an image that it lacks
    is_mated: np.ndarray


def read_protocol(path: str, images: pa.Table) -> Protocol:
    """`images` has the run's dataset, sample_id, uri and subject. Raises FaceworthError."""
    pairs: list[tuple[str, str, bool | None]] = []
    for batch in read_batches(path, _is_header, "image1, image2 and mated", lambda _: ("\0", ["line"])):
        pairs += _parse_table(batch) if batch.table.num_columns > 1 else _parse_lines(batch)
    if not pairs:
        raise FaceworthError(f"{path} has no pairs")
    ids = pa.chunked_array([[normalize_sample_path(name) for pair in pairs for name in pair[:2]]])
    rows = match_ids(ids, images).reshape(-1, 2)
    if not (rows >= 0).all(axis=1).any():
        raise FaceworthError(
            f"{path} has no pair of the run's images: it has ids like {ids[0]}, the run {images['sample_id'][0]}"
        )
    if pairs[0][2] is not None:
        return Protocol(rows, np.array([pair[2] for pair in pairs], bool))
    if images["subject"].take(rows[rows >= 0]).null_count:
        raise FaceworthError(f"{path} needs a column `mated`, because the run's images have no subjects")
    return Protocol(rows, _have_same_subject(images, rows))


def get_input_protocol(run: Run, images: pa.Table) -> Protocol | None:
    """Return the pairs of the run's .bin inputs, which are their consecutive images."""
    if not (datasets := [source["dataset"] for source in run.inputs if source["kind"] == "pairs"]):
        return None
    is_listed = pc.and_(pc.is_in(images["dataset"], pa.array(datasets)), pc.utf8_is_digit(images["sample_id"]))
    rows = np.flatnonzero(is_listed).reshape(-1, 2)
    return Protocol(rows, _have_same_subject(images, rows))


def _have_same_subject(images: pa.Table, rows: np.ndarray) -> np.ndarray:
    left, right = (images.take(np.maximum(side, 0)) for side in rows.T)
    return np.all([pc.equal(left[name], right[name]).fill_null(False) for name in ("dataset", "subject")], axis=0)


def _is_header(names: set[str]) -> bool:
    return len(list(filter(_match_id_column, names))) == 2


def _parse_table(batch: TableBatch) -> list[tuple[str, str, bool | None]]:
    names = filter(_match_id_column, map(normalize_column_name, batch.table.column_names))
    left, right = (batch.get_strings(name) or [] for name in names)
    flags: list[bool | None] = [
        _parse_flag(batch, index, cell) for index, cell in enumerate(batch.get_strings(*_MATED_COLUMNS) or [])
    ]
    return list(zip(left, right, flags or [None] * len(left), strict=True))


def _parse_lines(batch: TableBatch) -> list[tuple[str, str, bool | None]]:
    """A line is LFW's `name i j` or `name1 i name2 j`, or two paths with or without a flag."""
    pairs: list[tuple[str, str, bool | None]] = []
    for index, line in enumerate(batch.get_strings("line") or []):
        match re.split(r"\s*[\t,;]\s*" if re.search("[\t,;]", line) else " +", line.strip(",; \t")):
            case [name, first, second] if first.isdigit() and second.isdigit() and not name.isdigit():
                pairs.append((_format_lfw_id(name, first), _format_lfw_id(name, second), True))
            case [name, first, other_name, second] if first.isdigit() and second.isdigit():
                pairs.append((_format_lfw_id(name, first), _format_lfw_id(other_name, second), name == other_name))
            case [first, second, *flag] if "." in first and "." in second and len(flag) < 2:
                pairs.append((first, second, _parse_flag(batch, index, flag[0]) if flag else None))
            case _ if pairs or int(batch.row_labels[0]) > 50:  # LFW's first line has the counts.
                raise batch.create_error(index, "a pair must be `name i j`, `name1 i name2 j` or two paths")
    return pairs


def _format_lfw_id(name: str, number: str) -> str:
    return f"{name}/{name}_{int(number):04d}.jpg"


def _parse_flag(batch: TableBatch, index: int, cell: str) -> bool:
    if cell.lower() not in _TRUTH_VALUES:
        raise batch.create_error(index, f"whether a pair is mated must be 1 or 0, not {cell!r}")
    return _TRUTH_VALUES[cell.lower()]
