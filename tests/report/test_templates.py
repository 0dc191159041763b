import re
from types import SimpleNamespace

import pyarrow as pa

from faceworth.report.templating import render_template

ROW = {"dataset": "set", "sample_id": "a/1", "subject": "a", "label": 7, "subject_similarity": None}


def render_flagged_rows(*rows):
    """Return the text of the table's cells, from the column of the flags on."""
    scan = SimpleNamespace(flagged_rows=pa.Table.from_pylist([ROW | row for row in rows]), failed_rows=pa.table({}))
    html = render_template("flags.html", scan=scan, max_listed_rows=25, review_command=None)
    table = []
    for row_html in html.split("<tr>")[1:]:
        cells = re.findall(r"<t[dh]>(.*?)</t[dh]>", row_html)
        table.append([re.sub("<.*?>", "", cell) for cell in cells[3:]])
    return table


def test_flagged_rows_show_whom_they_resemble_and_their_similarity():
    assert render_flagged_rows(
        {"flags": ["wrong_subject"], "resembles_subject": None, "subject_similarity": 0.0},
        {"flags": ["wrong_subject"], "resembles_subject": "b", "subject_similarity": 0.123},
        {"flags": ["duplicate_image"], "resembles_subject": None},
    ) == [
        ["Flags", "Resembles", "Subject similarity", "Label"],
        ["wrong_subject", "no known subject", "0.00", "7"],
        ["wrong_subject", "b", "0.12", "7"],
        ["duplicate_image", "", "", "7"],
    ]


def test_run_without_similarities_has_no_such_column():
    rows = render_flagged_rows({"flags": ["wrong_subject"], "resembles_subject": "b"})
    assert rows == [["Flags", "Resembles", "Label"], ["wrong_subject", "b", "7"]]
