"""The text that `evaluate` and `train` print. It imports NumPy and Arrow, so a command imports it only when it runs."""

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

from faceworth.cli.formatting import format_table
from faceworth.evaluation.edc import FNMR_POINT
from faceworth.evaluation.quality_columns import SERFIQ_PREFIX
from faceworth.evaluation.results import PROBE_PROBE, Evaluation, PartialAuc
from faceworth.evaluation.threshold_table import describe_thresholds, format_threshold_rows, select_gate_qualities

if TYPE_CHECKING:
    from faceworth.commands.train import TrainedModel

_BASELINE_PREFIXES = ("embedding_norm_", SERFIQ_PREFIX)  # The qualities that, like a model, need no reference
_TRAINED_QUALITY = "model"  # The name of the new model in the evaluations of `train`
_LINE_WIDTH = 110  # About the width of a table of pAUCs


def format_evaluation(evaluation: Evaluation) -> str:
    """Return what `evaluate` prints: the tables of pAUCs, and the thresholds of a few qualities."""
    shown_qualities = select_gate_qualities(evaluation)
    lines = [format_pauc_tables(evaluation), "", format_thresholds(evaluation, shown_qualities)]
    all_qualities = {entry.quality for entry in evaluation.thresholds}
    if len(all_qualities) > len(shown_qualities):
        lines.append(f"--json writes the thresholds of all {len(all_qualities)} qualities.")
    return "\n".join(lines)


def format_pauc_tables(evaluation: Evaluation) -> str:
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


def format_training(result: "TrainedModel") -> str:
    """Return what a model was trained on, what was left out, and how it compares on the test subjects."""
    lines = [f"Trained on {result.train_count:,} images, and selected on {result.validation_count:,}.", *result.notes]
    if result.test_count:
        errors = f"{result.test_error:.1f} points, and a constant's {result.constant_error:.1f}"
        lines.append(f"On {result.test_count:,} test images, its mean absolute error is {errors}.")
    for directory, evaluation in result.evaluations.items():
        lines.append(f"Normalised pAUC on the test subjects of {directory}, at an FNMR of 0.05; lower is better:")
        lines += _format_baseline_table(evaluation)
        lines.append(format_thresholds(evaluation, [_TRAINED_QUALITY]))
    return "\n".join(lines)


def _format_baseline_table(evaluation: Evaluation) -> list[str]:
    """Return the pAUC of the trained model and of each baseline for each comparator, and the notes."""
    entries = evaluation.get_entries(PROBE_PROBE, FNMR_POINT)
    baselines = [name for name in evaluation.qualities if name.startswith(_BASELINE_PREFIXES)]
    table = [["errors of", *evaluation.comparators]]
    for quality in [_TRAINED_QUALITY, *baselines]:
        cells = [entry.format_value() for entry in entries if entry.quality == quality]
        table.append([quality, *cells])
    distinct_entry_notes = dict.fromkeys(entry.note for entry in entries if entry.note)
    notes = [f"  {note}" for note in [*distinct_entry_notes, *evaluation.notes]]
    return [format_table(table), *notes]


def _format_pauc_table(rows: Sequence[Sequence[PartialAuc]]) -> list[str]:
    """Return the table of `rows`, which have each quality's entry at each operating point, and its notes."""
    operating_points = [entry.operating_point for entry in rows[0]]
    table = [["quality", *operating_points, f"difference at {operating_points[0]}"]]
    for entries in rows:
        cells = [entry.format_value() for entry in entries]
        table.append([entries[0].quality, *cells, entries[0].format_difference()])
    notes = [f"  {entry.operating_point}: {entry.note}" for entry in rows[0] if entry.note]
    return [format_table(table), *notes]
