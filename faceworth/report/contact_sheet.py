"""The contact sheet of selected references: those to review first, each with its runner-up candidates."""

from collections.abc import Iterable, Iterator
from itertools import batched, groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.report.faces import read_faces
from faceworth.report.templating import render_template
from faceworth.scoring.portrait import compute_portrait_penalty, find_portraits
from faceworth.storage.labels import has_value

_RUNNERS_UP = 2
_SUBJECTS_PER_PAGE = 500  # About 10 MB of faces
_COLUMNS = (
    "dataset",
    "subject",
    "sample_id",
    "uri",
    "role",
    "flags",
    "portrait_misses",
    "box",
    "landmarks",
    "image_digest",
)
_SUBJECT_ORDER = [("dataset", "ascending"), ("subject", "ascending")]


def render_contact_sheets(label_tables: Iterable[pa.Table]) -> Iterator[str]:
    """Yield the HTML of each page."""
    subjects = sorted(_group_candidates(label_tables), key=_compute_review_priority, reverse=True)
    for page_index, page in enumerate(batched(subjects, _SUBJECTS_PER_PAGE)):
        groups = [(_list_review_reasons(rows), read_faces(pa.Table.from_pylist(rows))) for rows in page]
        yield render_template(
            "contact_sheet.html", groups=groups, first=page_index * _SUBJECTS_PER_PAGE + 1, total=len(subjects)
        )


def _group_candidates(label_tables: Iterable[pa.Table]) -> Iterator[list[dict[str, Any]]]:
    """Yield each subject's references, best other portraits and first flagged images. Only those are kept in memory."""
    kept: list[pa.Table] = []
    for labels in label_tables:
        labels = labels.filter(has_value(labels, "status", "ok"))
        added = {"penalty": compute_portrait_penalty(labels), "is_portrait": find_portraits(labels)}
        is_flagged = (np.asarray(pc.list_value_length(labels["flags"])) > 0) & has_value(labels, "role", "probe")
        added["role"] = np.where(is_flagged, "flagged", labels["role"].to_numpy())
        table = pa.concat_tables([*kept, pa.table({name: labels[name] for name in _COLUMNS} | added)])
        table = table.sort_by([*_SUBJECT_ORDER, ("role", "descending"), ("penalty", "ascending")])
        keys = np.array([table[name].to_numpy() for name in ("dataset", "subject", "role")])
        is_runner_up = np.ones(len(table), bool)
        is_runner_up[_RUNNERS_UP:] = (keys[:, _RUNNERS_UP:] != keys[:, :-_RUNNERS_UP]).any(axis=0)
        kept = [table.filter(is_runner_up | has_value(table, "role", "reference"))]
    for _, rows in groupby(kept[0].to_pylist(), lambda row: (row["dataset"], row["subject"])):
        yield list(rows)


def _list_review_reasons(rows: list[dict[str, Any]]) -> list[str]:
    reasons = sorted({flag for row in rows for flag in row["flags"]})
    if not rows[0]["is_portrait"]:
        reasons.append("no clear portrait")
    return reasons


def _compute_review_priority(rows: list[dict[str, Any]]) -> tuple[int, float]:
    return len(_list_review_reasons(rows)), rows[0]["penalty"]
