"""The text that `train` prints."""

import shlex

from faceworth.cli.evaluation_formatting import format_thresholds
from faceworth.cli.formatting import format_table
from faceworth.commands.train import TrainedModel
from faceworth.evaluation.edc import FNMR_POINT
from faceworth.evaluation.quality_columns import SERFIQ_PREFIX
from faceworth.evaluation.results import PROBE_PROBE, Evaluation
from faceworth.training.metadata import QUALITY_NAME, describe_threshold_sample

_BASELINE_PREFIXES = ("embedding_norm_", SERFIQ_PREFIX)  # The qualities that, like a model, need no reference


def format_training(result: TrainedModel, model_path: str) -> str:
    """Return what a model was trained on, how it compares on the test subjects, and what its thresholds do."""
    lines = [f"Trained on {result.train_count:,} images of the train and validation splits.", *result.notes]
    if result.test_count > 0:
        errors = f"{result.test_error:.1f} points, and a constant's {result.constant_error:.1f}"
        lines.append(f"On {result.test_count:,} test images, its mean absolute error is {errors}.")
    else:
        lines.append("The test split has no usable images, so the model is untested.")
    for directory, evaluation in result.evaluations.items():
        lines.append("")
        lines.append(f"Normalised pAUC on the test subjects of {directory}, at an FNMR of 0.05; lower is better:")
        lines += _format_baseline_table(evaluation)
        lines.append(format_thresholds(evaluation, [QUALITY_NAME]))
        if evaluation.thresholds:
            lines.append(describe_threshold_sample(evaluation))

    lines.append("")
    model_argument = shlex.quote(model_path)
    evaluate_command = f"`faceworth evaluate DIR --model NAME={model_argument}`"
    if result.thresholds:
        lines.append(f"The model's file has these thresholds. For other kinds of photos, use {evaluate_command}.")
    else:
        lines.append(f"The model's file has no thresholds. Measure them on other subjects with {evaluate_command}.")
    lines.append(f"Use it with `faceworth score PHOTOS --out DIR --model NAME={model_argument}`.")
    return "\n".join(lines)


def _format_baseline_table(evaluation: Evaluation) -> list[str]:
    """Return the pAUC of the trained model and of each baseline for each comparator, and the notes."""
    entries = evaluation.get_entries(PROBE_PROBE, FNMR_POINT)
    baselines = [name for name in evaluation.qualities if name.startswith(_BASELINE_PREFIXES)]
    table = [["errors of", *evaluation.comparators]]
    for quality in [QUALITY_NAME, *baselines]:
        cells = [entry.format_value() for entry in entries if entry.quality == quality]
        table.append([quality, *cells])
    distinct_entry_notes = dict.fromkeys(entry.note for entry in entries if entry.note)
    notes = [f"  {note}" for note in [*distinct_entry_notes, *evaluation.notes]]
    return [format_table(table), *notes]
