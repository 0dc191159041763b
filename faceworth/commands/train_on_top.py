"""faceworth train-on-top"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from faceworth import filesystem
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.options import PathLike, validate_choice, validate_seed
from faceworth.scoring.embeddings import has_embedding
from faceworth.storage.labels import find_variants, has_flag, has_value
from faceworth.storage.run_reader import RunReader
from faceworth.storage.write_guard import OutputKind, validate_output_file
from faceworth.training.on_top import train_on_top_model

_MAX_IMAGES = 50_000
_MAX_IMAGES_PER_SUBJECT = 50
_MAX_SUBJECTS = 2_000  # Each is an output of the last layer, which dominates the training time.
# By default, training ends at whichever of these is reached first.
_MAX_EPOCHS = 100
_MAX_EXAMPLES = 1_000_000


@dataclass(frozen=True)
class TrainingResult:
    images: int
    subjects: int
    accuracy: float


def train_on_top(
    out: PathLike, comparator: str, path: PathLike, *, epochs: int | None = None, seed: int = 0
) -> TrainingResult:
    """Train SER-FIQ's on-top model on the embeddings of a run's `train` split.

    Args:
        out: The run's output directory.
        comparator: The name of one of its comparators.
        path: The model file to write, for the option `on_top` of `label`.
        epochs: The default is 100, and fewer for a large set.
        seed: The seed of the sample, the initial weights and the dropout.

    Returns:
        The numbers of images and subjects, and the model's identification accuracy on them.

    Raises:
        FaceworthError: If the embeddings are missing, an argument is invalid, or the split has only one subject.
    """
    validate_seed(seed)
    reader = RunReader.open(out, "train-on-top")
    if not reader.run.has_labels:
        raise FaceworthError(f"{out} is the output of `faceworth score`, which has no subjects to train on")
    validate_choice("--comparator", comparator, reader.run.comparators)
    target = filesystem.normalize_path(path)
    validate_output_file(target, "--out", OutputKind.ON_TOP_MODEL)
    if epochs is not None and epochs < 1:
        raise FaceworthError("--epochs must be at least 1")
    limits = {"max_rows": _MAX_IMAGES, "max_per_subject": _MAX_IMAGES_PER_SUBJECT}
    columns = ["split", "error", "flags", *reader.run.variant_columns]
    rows, _ = reader.sample_subjects(columns, _is_training_row, **limits, seed=seed)
    rows = rows.filter(np.isin(rows["_subject"], np.unique(rows["_subject"])[:_MAX_SUBJECTS]))
    embeddings = reader.read_embeddings(comparator, rows["_row"].to_numpy())
    is_usable = has_embedding(embeddings)
    subjects, class_indices = np.unique(rows["_subject"].to_numpy()[is_usable], return_inverse=True)
    if len(subjects) < 2:
        raise FaceworthError("the train split has fewer than two subjects")
    model, accuracy = train_on_top_model(
        embeddings[is_usable],
        class_indices,
        comparator_sha256=reader.run.comparators[comparator]["sha256"],
        epochs=epochs or min(_MAX_EXAMPLES // len(class_indices), _MAX_EPOCHS),
        seed=seed,
    )
    with filesystem.open_atomic(target) as file:
        model.save(file)
    return TrainingResult(len(class_indices), len(subjects), accuracy)


def _is_training_row(labels: pa.Table) -> np.ndarray:
    """Variants are excluded, or the model would learn to be stable on the degradations that SER-FIQ must detect."""
    is_photo_with_face = np.asarray(labels["error"].is_null()) & ~find_variants(labels)
    return (
        has_value(labels, "split", "train") & is_photo_with_face & ~has_flag(labels, "wrong_subject", "duplicate_image")
    )
