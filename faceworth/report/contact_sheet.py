"""The contact sheet of selected references: those to review first, each with its runner-up candidates."""

from collections.abc import Iterable, Iterator
from itertools import batched, groupby
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa

from faceworth.report.faces import read_faces
from faceworth.report.ranks import rank_within_groups
from faceworth.report.templating import render_template
from faceworth.schemas.columns import FLAGS
from faceworth.scoring.portrait import compute_portrait_penalty, find_portraits
from faceworth.storage.labels import has_flag, has_value

_RUNNER_UP_COUNT = 2  # With as many flagged images and three references, a subject fills one row of the page.
_SUBJECTS_PER_PAGE = 500  # About 10 MB of faces
_COLUMNS = (
    *("dataset", "subject", "sample_id", "flags", "portrait_misses"),
    *("uri", "box", "landmarks", "image_digest"),
)
# In descending order, the roles are `reference`, `probe` and `flagged`.
_CANDIDATE_ORDER = [
    ("dataset", "ascending"),
    ("subject", "ascending"),
    ("role", "descending"),
    ("penalty", "ascending"),
]

type SubjectRows = list[dict[str, Any]]  # One subject's candidates, with its best reference first


def render_contact_sheets(label_tables: Iterable[pa.Table]) -> Iterator[str]:
    """Yield the HTML of each page."""
    subjects = sorted(_group_candidates(label_tables), key=_compute_review_priority, reverse=True)
    for page_index, page_subjects in enumerate(batched(subjects, _SUBJECTS_PER_PAGE)):
        groups = []
        for rows in page_subjects:
            faces = read_faces(pa.Table.from_pylist(rows))
            groups.append((_list_review_reasons(rows), faces))
        first_number = page_index * _SUBJECTS_PER_PAGE + 1
        yield render_template(
            "contact_sheet.html", groups=groups, first_number=first_number, subject_count=len(subjects)
        )


def _group_candidates(label_tables: Iterable[pa.Table]) -> Iterator[SubjectRows]:
    """Yield each subject's references, best other portraits and first flagged images. Only those are kept in memory."""
    best_candidates = None
    for labels in label_tables:
        candidates = _describe_candidates(labels)
        if best_candidates is not None:
            candidates = pa.concat_tables([best_candidates, candidates])
        best_candidates = _select_best_candidates(candidates)
    if best_candidates is None:
        return
    for _, rows in groupby(best_candidates.to_pylist(), itemgetter("dataset", "subject")):
        yield list(rows)


def _describe_candidates(labels: pa.Table) -> pa.Table:
    """Return the usable images with their `penalty`, `is_portrait`, and a `role` that is `flagged` for such probes."""
    labels = labels.filter(has_value(labels, "status", "ok"))
    is_flagged_probe = has_flag(labels, *FLAGS) & has_value(labels, "role", "probe")
    roles = np.where(is_flagged_probe, "flagged", labels["role"].to_numpy())
    columns = {name: labels[name] for name in _COLUMNS}
    columns["role"] = pa.array(roles, pa.string())
    columns["penalty"] = compute_portrait_penalty(labels)
    columns["is_portrait"] = find_portraits(labels)
    return pa.table(columns)


def _select_best_candidates(candidates: pa.Table) -> pa.Table:
    candidates = candidates.sort_by(_CANDIDATE_ORDER)
    is_runner_up = rank_within_groups(candidates, ["dataset", "subject", "role"]) < _RUNNER_UP_COUNT
    return candidates.filter(is_runner_up | has_value(candidates, "role", "reference"))


def _list_review_reasons(rows: SubjectRows) -> list[str]:
    flags: set[str] = set()
    for row in rows:
        flags.update(row["flags"])
    reasons = sorted(flags)
    if not rows[0]["is_portrait"]:
        reasons.append("no clear portrait")
    return reasons


def _compute_review_priority(rows: SubjectRows) -> tuple[int, float]:
    """Return the number of reasons to review the subject, and the portrait penalty of its best reference."""
    return len(_list_review_reasons(rows)), rows[0]["penalty"]
