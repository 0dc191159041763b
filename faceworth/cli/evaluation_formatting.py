"""The text that `evaluate` and `train` print."""

from typing import TYPE_CHECKING

from faceworth.cli.formatting import format_table

if TYPE_CHECKING:
    from faceworth.commands.train import TrainedModel
    from faceworth.evaluation.results import Evaluation, PartialAuc

_BASELINE_PREFIXES = ("embedding_norm_", "serfiq_")  # The qualities that, like a model, need no reference


def format_pauc_tables(evaluation: "Evaluation") -> str:
    """Return the notes, and a table for each kind of pairs and comparator."""
    lines = [
        "Normalised pAUC of the EDC (FNMR up to 20% discarded): 1 is no better than chance, lower is better.",
        "The brackets are 95% intervals, from a bootstrap over subjects. A rank is certain only where the interval of",
        "the difference from the best quality excludes 0.",
        *evaluation.notes,
    ]
    for pair_kind in evaluation.pair_kinds:
        rows = list(evaluation.get_pauc_table(pair_kind).values())
        for comparator in evaluation.comparators if rows else ():
            lines += ["", f"{pair_kind} pairs ({evaluation.describe_pairs(pair_kind)}), errors of {comparator}"]
            lines += _format_pauc_table([[entry for entry in row if entry.comparator == comparator] for row in rows])
    return "\n".join(lines)


def format_training(result: "TrainedModel") -> str:
    """Return what a model was trained on, what was left out, and how it compares on the test subjects."""
    lines = [f"Trained on {result.train_count:,} images, and selected on {result.validation_count:,}.", *result.notes]
    if result.test_count:
        errors = f"{result.test_error:.1f} points, and a constant's {result.constant_error:.1f}"
        lines.append(f"On {result.test_count:,} test images, its mean absolute error is {errors}.")
    for directory, evaluation in result.evaluations.items():
        entries = [
            entry for entry in evaluation.edc if entry.pairs == "probe-probe" and entry.operating_point == "fnmr=0.05"
        ]
        names = ["model", *(name for name in evaluation.qualities if name.startswith(_BASELINE_PREFIXES))]
        rows = [[name, *(entry.format_value() for entry in entries if entry.quality == name)] for name in names]
        lines.append(f"Normalised pAUC on the test subjects of {directory}, at an FNMR of 0.05; lower is better:")
        lines.append(format_table([["errors of", *evaluation.comparators], *rows]))
        lines += [f"  {note}" for note in dict.fromkeys(entry.note for entry in entries if entry.note)]
        lines += [f"  {note}" for note in evaluation.notes]
    return "\n".join(lines)


def _format_pauc_table(rows: "list[list[PartialAuc]]") -> list[str]:
    """`rows` has each quality's entry at each operating point."""
    columns = rows[0]
    table = [["quality", *(entry.operating_point for entry in columns), f"difference at {columns[0].operating_point}"]]
    table += [[row[0].quality, *(entry.format_value() for entry in row), row[0].format_difference()] for row in rows]
    return [format_table(table), *(f"  {entry.operating_point}: {entry.note}" for entry in columns if entry.note)]
