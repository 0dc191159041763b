"""The table of every pAUC, as CSV or as LaTeX."""

from dataclasses import fields

import pyarrow as pa

from faceworth import filesystem
from faceworth.evaluation.edc import DISCARD_LIMIT, OPERATING_POINTS
from faceworth.evaluation.results import Evaluation, PartialAuc, group_by_quality
from faceworth.filesystem.csv_files import write_csv
from faceworth.schemas.errors import FaceworthError
from faceworth.storage.write_guard import OutputKind, validate_output_file

_LATEX_SIGNATURE = "% Written by faceworth evaluate"  # The write guard overwrites only such a file.
_LATEX_ESCAPES = str.maketrans(
    {
        "&": r"\&",
        "%": r"\%",
        "$": r"\$",
        "#": r"\#",
        "_": r"\_",
        "{": r"\{",
        "}": r"\}",
        # After `\\`, these three would be its arguments.
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)
_POINT_TITLES = {
    "fnmr=0.05": "a starting FNMR of 0.05",
    "fmr=0.01": "an FMR of 0.01",
    "fmr=0.001": "an FMR of 0.001",
    "eer": "the EER",
}


def validate_table_path(path: str) -> None:
    """Raise FaceworthError unless `write_pauc_table` may write to `path`."""
    if not path.lower().endswith((".csv", ".tex")):
        raise FaceworthError(f"--table {path} must end in .csv or .tex")
    validate_output_file(path, "--table", OutputKind.PAUC_TABLE)


def write_pauc_table(evaluation: Evaluation, path: str) -> None:
    """Write CSV or LaTeX, according to the extension of `path`. Raises FaceworthError."""
    validate_table_path(path)
    if path.lower().endswith(".tex"):
        filesystem.write_bytes(path, format_latex(evaluation).encode())
        return
    columns = {}
    for field in fields(PartialAuc):
        columns[field.name] = [getattr(entry, field.name) for entry in evaluation.edc]
    write_csv([pa.table(columns)], path)


def format_latex(evaluation: Evaluation) -> str:
    """Return a LaTeX table for each kind of pairs and operating point. They need no package."""
    lines = [_LATEX_SIGNATURE]
    lines += [f"% {escape_latex(note)}" for note in evaluation.notes]
    for pair_kind in evaluation.pair_kinds:
        for point in OPERATING_POINTS:
            entries = evaluation.get_entries(pair_kind, point)
            if any(entry.pauc_normalised is not None for entry in entries):
                lines += ["", *_format_latex_table(evaluation, pair_kind, point, entries)]
            elif entries:
                lines += ["", f"% No table of {pair_kind} pairs at {point}: {entries[0].note}"]
    return "\n".join(lines) + "\n"


def escape_latex(text: str) -> str:
    """Return LaTeX that prints `text` on one line."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    return printable.translate(_LATEX_ESCAPES)


def _format_latex_table(evaluation: Evaluation, pair_kind: str, point: str, entries: list[PartialAuc]) -> list[str]:
    """Return a table with a row for each quality, the best first, and two columns for each comparator."""
    comparator_count = len(evaluation.comparators)
    column_alignments = "l" + "rr" * comparator_count
    comparator_titles = [rf"\multicolumn{{2}}{{c}}{{{escape_latex(name)}}}" for name in evaluation.comparators]
    value_titles = ["pAUC", "Difference"] * comparator_count
    rows = []
    for quality, quality_entries in group_by_quality(entries).items():
        cells = [_format_cells(entry) for entry in quality_entries]
        rows.append(_format_row([escape_latex(quality), *cells]))
    caption = (
        rf"Normalised pAUC of the FNMR up to {DISCARD_LIMIT * 100:.0f}\% of comparisons discarded, at "
        rf"{_POINT_TITLES[point]}, on {pair_kind} pairs ({evaluation.describe_pairs(pair_kind)}). Lower is better. "
        r"Brackets are 95\% intervals from a bootstrap over subjects, which is paired for the difference from the best."
    )
    return [
        r"\begin{table*}",
        r"\centering\footnotesize",
        rf"\caption{{{caption}}}",
        rf"\begin{{tabular}}{{{column_alignments}}}",
        r"\hline",
        _format_row(["", *comparator_titles]),
        _format_row(["Quality", *value_titles]),
        r"\hline",
        *rows,
        r"\hline",
        r"\end{tabular}",
        r"\end{table*}",
    ]


def _format_cells(entry: PartialAuc) -> str:
    """Return the two cells of one quality and comparator: the pAUC, and its difference from the best."""
    if entry.pauc_normalised is None:
        return "-- & --"
    if entry.quality == entry.best_quality:
        return rf"\textbf{{{entry.format_value()}}} & best"
    difference = entry.format_difference().replace(" [", "$ $[")  # Math mode has a minus sign, but ignores spaces.
    return f"{entry.format_value()} & ${difference}$"


def _format_row(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"
