import csv
import re
import sys

import pyarrow as pa
import pyarrow.compute as pc

from faceworth.filesystem.csv_files import ESCAPED_FORMULA_PATTERN, write_csv


def test_formulas_are_escaped_and_the_pattern_restores_every_cell(tmp_path):
    spaces = [chr(code) for code in range(sys.maxunicode) if chr(code).isspace()]
    unsafe_cells = ["=1.jpg", "+1", "-1", "@a", "\ta", "\ra", "'a", "'=1", "  =1.jpg"]
    unsafe_cells += [f"{space}=1" for space in spaces]
    safe_cells = ["a=1", " a", "it's"]
    cells = unsafe_cells + safe_cells
    write_csv([pa.table({"id": cells})], str(tmp_path / "ids.csv"))

    with open(tmp_path / "ids.csv", encoding="utf-8-sig", newline="") as file:
        written_cells = [row["id"] for row in csv.DictReader(file)]
    assert written_cells == [f"'{cell}" for cell in unsafe_cells] + safe_cells
    assert [re.sub(ESCAPED_FORMULA_PATTERN, r"\1", cell) for cell in written_cells] == cells
    assert pc.replace_substring_regex(written_cells, ESCAPED_FORMULA_PATTERN, r"\1").to_pylist() == cells
