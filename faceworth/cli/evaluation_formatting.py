"""The text that `evaluate` and `train` print."""

from typing import TYPE_CHECKING

from faceworth.cli.formatting import format_table

if TYPE_CHECKING:
    from faceworth.commands.train import TrainedModel
    from faceworth.evaluation.qualities import Evaluation

_PAIR_REMARKS = {
    "protocol": "as listed",
    "probe-probe": "not used to compute the labels",
    "probe-reference": "circular for utilities",
}


def format_pauc_tables(evaluation: "Evaluation") -> str:
    lines = [
        "Normalised pAUC of the EDC (FNMR up to 20% discarded): 1 is no better than chance, lower is better.",
        "The brackets are 95% intervals, from a bootstrap over subjects.",
        *evaluation.notes,
    ]
    for pair_kind in evaluation.pair_kinds:
        rows, remark = evaluation.get_pauc_table(pair_kind), _PAIR_REMARKS[pair_kind]
        for comparator in evaluation.comparators if rows else ():
            entries = {name: [entry for entry in row if entry.comparator == comparator] for name, row in rows.items()}
            columns = next(iter(entries.values()))
            table = [["quality", *(entry.operating_point for entry in columns)]]
            table += [[name, *(entry.format_value() for entry in row)] for name, row in entries.items()]
            lines += ["", f"{pair_kind} pairs ({remark}), errors of {comparator}", format_table(table)]
            lines += [f"  {entry.operating_point}: {entry.note}" for entry in columns if entry.note]
    return "\n".join(lines)


def format_training(result: "TrainedModel") -> str:
    lines = [f"Trained on {result.train_count:,} images, and selected on {result.validation_count:,}."]
    if result.test_count:
        errors = f"{result.test_error:.1f} points, and a constant's {result.constant_error:.1f}"
        lines.append(f"On {result.test_count:,} test images, its mean absolute error is {errors}.")
    for directory, evaluation in result.evaluations.items():
        entries = [
            entry for entry in evaluation.edc if (entry.pairs, entry.operating_point) == ("probe-probe", "fnmr=0.05")
        ]
        names = [name for name in evaluation.qualities if name.startswith(("model", "serfiq"))]
        rows = [
            [name, *(entry.format_value() for entry in entries if entry.quality == name)] for name in reversed(names)
        ]
        lines += [f"Normalised pAUC on the test subjects of {directory}, at an FNMR of 0.05; lower is better:"]
        lines += [
            format_table([["errors of", *evaluation.comparators], *rows]),
            *{f"  {e.note}" for e in entries if e.note},
        ]
    return "\n".join(lines)
