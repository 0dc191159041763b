"""Planning a training from the labels alone, before any image is read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from faceworth.evaluation.deferred import DeferredEvaluation
from faceworth.evaluation.training_digest import TrainingDigest
from faceworth.schemas.errors import FaceworthError
from faceworth.storage.label_parts import LabelPart, list_label_parts
from faceworth.storage.labels import find_variants, has_value
from faceworth.storage.run_reader import RunReader, hash_subjects
from faceworth.training.shared_persons import SUBJECT_HASH_SEED
from faceworth.training.splits import RowSelector, create_row_selectors
from faceworth.training.tasks import TrainingTask

_MIN_TRAINING_ROWS = 10  # Fewer are almost certainly a mistake in --target or in the run.


@dataclass
class RowCounts:
    """How many rows of the labels have each use. `training`, `validation` and `leaking` include variants."""

    training: int = 0
    training_photos: int = 0
    validation: int = 0  # Those of `training` that are in the split `validation`
    test: int = 0
    scored: int = 0  # The test rows, and the other rows that an evaluation needs
    leaking: int = 0


@dataclass
class TrainingPlan:
    """The tasks of a training, and all that the labels say about it.

    Attributes:
        tasks: One for each file of labels of each run.
        counts: Of all runs together.
        target_sum: The sum of the targets of the training photos.
        digest: Recognises the subjects of the training rows.
        evaluations: For the index of each run that has test rows, the evaluation that awaits their scores.
        notes: The target, and what was left out so that no test person is trained on.
    """

    digest: TrainingDigest
    tasks: list[TrainingTask] = field(default_factory=list)
    counts: RowCounts = field(default_factory=RowCounts)
    target_sum: float = 0.0
    evaluations: dict[int, DeferredEvaluation] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def mean_target(self) -> float:
        """The mean target of the training photos, or 0 if only variants have a target."""
        return self.target_sum / max(self.counts.training_photos, 1)


def plan_training(readers: Sequence[RunReader], target: str | None, seed: int) -> TrainingPlan:
    """Return the plan for the runs of `readers`. `target` and `seed` are the options of `train`.

    Raises:
        FaceworthError: If a run or `target` is unusable, or there are too few training rows.
    """
    selectors = create_row_selectors(readers, target)
    digest = TrainingDigest.from_rows(_iter_training_rows(readers, selectors))
    plan = TrainingPlan(digest, notes=_describe_targets(readers, selectors))
    for run_index, reader in enumerate(readers):
        _add_run(plan, run_index, reader, selectors[run_index], seed)
    if plan.counts.training < _MIN_TRAINING_ROWS:
        raise FaceworthError(
            f"the train and validation splits have {plan.counts.training} usable images with a value of "
            f"{selectors[0].target}; training needs at least {_MIN_TRAINING_ROWS}. Add images, or pass another --target"
        )
    return plan


def _add_run(plan: TrainingPlan, run_index: int, reader: RunReader, selector: RowSelector, seed: int) -> None:
    """Add one run's tasks, counts, evaluation and note to `plan`."""
    evaluation = DeferredEvaluation.select(reader, split="test", seed=seed, training_digest=plan.digest)
    evaluated_rows = evaluation.row_indices
    earlier_counts = replace(plan.counts)
    leaking_subjects: set[int] = set()
    first_row = 0
    for part in list_label_parts(reader.output_directory):
        labels = _read_labels(part, selector)
        leaking_rows = labels.filter(selector.find_leaking_rows(labels))
        part_leaking_subjects = np.unique(hash_subjects(leaking_rows, SUBJECT_HASH_SEED))
        leaking_subjects.update(part_leaking_subjects.tolist())

        # A task has only its own subjects and rows, because all tasks are part of the job's graph.
        part_selector = RowSelector(selector.target, part_leaking_subjects)
        is_in_part = (evaluated_rows >= first_row) & (evaluated_rows < first_row + len(labels))
        task = TrainingTask(run_index, part, part_selector, first_row, evaluated_rows[is_in_part])
        _add_task(plan, task, labels)
        first_row += len(labels)

    if plan.counts.test > earlier_counts.test:
        plan.evaluations[run_index] = evaluation
    if leaking_subjects:
        image_count = plan.counts.leaking - earlier_counts.leaking
        plan.notes.append(
            f"Left out {image_count:,} images of {len(leaking_subjects):,} subjects of {reader.output_directory}: "
            "the same people are in the test split of another run."
        )


def _add_task(plan: TrainingPlan, task: TrainingTask, labels: pa.Table) -> None:
    """Add `task` to `plan`, and its `labels` to the counts and the sum of targets."""
    plan.tasks.append(task)
    selector = task.selector
    training_rows = labels.filter(selector.find_training_rows(labels))
    training_photos = training_rows.filter(~find_variants(training_rows))
    plan.target_sum += float(selector.get_targets(training_photos).sum())
    plan.counts.training += len(training_rows)
    plan.counts.training_photos += len(training_photos)
    plan.counts.validation += int(has_value(training_rows, "split", "validation").sum())
    plan.counts.test += int(selector.find_test_rows(labels).sum())
    plan.counts.scored += int(task.find_scored_rows(labels).sum())
    plan.counts.leaking += int(selector.find_leaking_rows(labels).sum())


def _iter_training_rows(readers: Sequence[RunReader], selectors: Sequence[RowSelector]) -> Iterator[pa.Table]:
    for reader, selector in zip(readers, selectors, strict=True):
        for part in list_label_parts(reader.output_directory):
            labels = _read_labels(part, selector)
            yield labels.filter(selector.find_training_rows(labels))


def _read_labels(part: LabelPart, selector: RowSelector) -> pa.Table:
    return part.read_rows([*selector.columns, "image_digest"])


def _describe_targets(readers: Sequence[RunReader], selectors: Sequence[RowSelector]) -> list[str]:
    """Return one note if all runs have the same target, and otherwise one for each run."""
    targets = [selector.target for selector in selectors]
    if len(set(targets)) == 1:
        return [f"The target is {targets[0]}."]
    return [
        f"The target in {reader.output_directory} is {target}." for reader, target in zip(readers, targets, strict=True)
    ]
