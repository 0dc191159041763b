"""The rows of several runs that a quality model is fitted to, selected on or tested on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from faceworth.schemas.columns import UNTRAINABLE_FLAGS
from faceworth.schemas.errors import FaceworthError
from faceworth.storage.labels import find_variants, has_flag, has_value
from faceworth.storage.run_reader import RunReader, hash_subjects, iter_labels_with_digests
from faceworth.training.shared_persons import SUBJECT_HASH_SEED, find_leaking_subjects

TARGET_COLUMN = "_target"

_TARGET_RANGE = (0, 100)  # Of a model's output


@dataclass(frozen=True)
class TrainingRun:
    """One run's part in a training."""

    reader: RunReader
    target: str
    leaking_subjects: np.ndarray  # The hashes of those that another run holds out

    def iter_rows(self, split: str) -> Iterator[tuple[pa.Table, np.ndarray]]:
        """Yield the trainable rows of `split` with TARGET_COLUMN, and a mask of those of `leaking_subjects`."""
        for labels in iter_labels_with_digests(self.reader.output_directory):
            has_target = np.asarray(labels[self.target].is_valid())
            rows = labels.filter(has_target & has_value(labels, "split", split) & ~has_flag(labels, *UNTRAINABLE_FLAGS))
            rows = rows.filter(rows["error"].is_null())  # A manifest's column may have a value for an unreadable image.
            rows = rows.append_column(TARGET_COLUMN, rows[self.target].cast(pa.float64()))
            yield rows, np.isin(hash_subjects(rows, SUBJECT_HASH_SEED), self.leaking_subjects)


@dataclass(frozen=True)
class TrainingSplit:
    """The trainable rows of one split of several runs. Each iteration reads them again."""

    runs: Sequence[TrainingRun]
    name: str
    includes_variants: bool = True

    def __iter__(self) -> Iterator[pa.Table]:
        for run in self.runs:
            for rows, is_leaking in run.iter_rows(self.name):
                rows = rows.filter(~is_leaking)
                yield rows if self.includes_variants else rows.filter(~find_variants(rows))

    @cached_property
    def row_count(self) -> int:
        """The number of rows, which takes one pass to count."""
        return sum(map(len, self))


def open_training_runs(readers: Sequence[RunReader], target: str | None) -> list[TrainingRun]:
    """Choose each run's target, and the subjects that it leaves out. Raises FaceworthError."""
    for reader in readers:
        if not reader.run.has_labels:
            raise FaceworthError(f"{reader.output_directory} is the output of `faceworth score`, which has no labels")
        if not reader.run.has_images:
            raise FaceworthError(f"{reader.output_directory} was labelled from embeddings, so it has no crops")
    targets = [_validate_target(reader, target) if target else _select_default_target(reader) for reader in readers]
    return list(map(TrainingRun, readers, targets, find_leaking_subjects(readers)))


def describe_training_runs(runs: Sequence[TrainingRun]) -> list[str]:
    """Return notes on the targets, and on what each run leaves out so that no person is in two splits."""
    notes = [f"The target in {run.reader.output_directory} is {run.target}." for run in runs]
    if len({run.target for run in runs}) == 1:
        notes = [f"The target is {runs[0].target}."]
    for run in runs:
        for split in ("train", "validation") if len(run.leaking_subjects) else ():
            keys = [hash_subjects(rows.filter(mask), SUBJECT_HASH_SEED) for rows, mask in run.iter_rows(split)]
            subjects = np.concatenate(keys)
            if len(subjects) > 0:
                notes.append(
                    f"Left out {len(subjects):,} images of {len(np.unique(subjects)):,} subjects from the {split} "
                    f"split of {run.reader.output_directory}: another run holds the same people out."
                )
    return notes


def _select_default_target(reader: RunReader) -> str:
    """Runs of formats 1 and 2 have no pooled label."""
    return "pooled_label" if reader.run.format_version > 2 else "label"


def _validate_target(reader: RunReader, target: str) -> str:
    """Return `target` if it is a numeric column of the labels whose values a model can return."""
    schema = next(reader.iter_tables()).schema
    numeric_names = [
        field.name for field in schema if pa.types.is_integer(field.type) or pa.types.is_floating(field.type)
    ]
    if target not in numeric_names or target == "_row":
        examples = [name for name in numeric_names if name.endswith("label") or name.startswith("utility_score_")]
        raise FaceworthError(
            f"--target {target} is not a numeric column of {reader.output_directory}, as {', '.join(examples)} are"
        )
    low, high = _TARGET_RANGE
    for labels in reader.iter_tables([target]):
        values = labels[target].drop_null().to_numpy()
        is_invalid = ~((low <= values) & (values <= high))
        if is_invalid.any():
            raise FaceworthError(
                f"--target {target} has the value {values[is_invalid][0]:g}, and a model returns {low} to {high}"
            )
    return target
