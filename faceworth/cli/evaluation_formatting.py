"""The text that `evaluate` and `train` print. It imports NumPy and Arrow, so a command imports it only when it runs."""

import textwrap
from collections.abc import Sequence

from faceworth.cli.formatting import format_table
from faceworth.evaluation.results import Evaluation, PartialAuc
from faceworth.evaluation.threshold_table import describe_thresholds, format_threshold_rows, select_gate_qualities

_LINE_WIDTH = 110  # About the width of a table of pAUCs


def format_evaluation(evaluation: Evaluation) -> str:
    """Return what `evaluate` prints: the tables of pAUCs, and the thresholds of a few qualities."""
    shown_qualities = select_gate_qualities(evaluation)
    lines = [_format_pauc_tables(evaluation), "", format_thresholds(evaluation, shown_qualities)]
    all_qualities = {entry.quality for entry in evaluation.thresholds}
    if len(all_qualities) > len(shown_qualities):
        lines.append(f"--json writes the thresholds of all {len(all_qualities)} qualities.")
    return "\n".join(lines)


def _format_pauc_tables(evaluation: Evaluation) -> str:
    """Return the notes, and a table for each kind of pairs and comparator."""
    lines = [
        "Normalised pAUC of the EDC (FNMR up to 20% discarded): 1 is no better than chance, lower is better.",
        "The brackets are 95% intervals, from a bootstrap over subjects. A rank is certain only where the interval of",
        "the difference from the best quality excludes 0.",
        *evaluation.notes,
    ]
    for pair_kind in evaluation.pair_kinds:
        entries_by_quality = evaluation.get_pauc_table(pair_kind)
        if not entries_by_quality:
            continue
        for comparator in evaluation.comparators:
            rows = []
            for entries in entries_by_quality.values():
                rows.append([entry for entry in entries if entry.comparator == comparator])
            lines.append("")
            lines.append(f"{pair_kind} pairs ({evaluation.describe_pairs(pair_kind)}), errors of {comparator}")
            lines += _format_pauc_table(rows)
    return "\n".join(lines)


def format_thresholds(evaluation: Evaluation, qualities: Sequence[str]) -> str:
    """Return a caption and a table of what each threshold of `qualities` does, or why there is none."""
    caption = textwrap.fill(describe_thresholds(evaluation), _LINE_WIDTH)
    if not evaluation.thresholds:
        return caption
    table = format_table(format_threshold_rows(evaluation, qualities))
    return f"{caption}\n{table}"


def _format_pauc_table(rows: Sequence[Sequence[PartialAuc]]) -> list[str]:
    """Return the table of `rows`, which have each quality's entry at each operating point, and its notes."""
    operating_points = [entry.operating_point for entry in rows[0]]
    table = [["quality", *operating_points, f"difference at {operating_points[0]}"]]
    for entries in rows:
        cells = [entry.format_value() for entry in entries]
        table.append([entries[0].quality, *cells, entries[0].format_difference()])
    notes = [f"  {entry.operating_point}: {entry.note}" for entry in rows[0] if entry.note]
    return [format_table(table), *notes]
