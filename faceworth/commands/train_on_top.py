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

_MAX_IMAGES = 50_000  # Their embeddings are in memory: 100 MB at 512 dimensions.
_MAX_IMAGES_PER_SUBJECT = 50  # So that a full sample has at least 1,000 subjects
_MAX_SUBJECTS = 2_000  # Each is an output of the last layer, which dominates the training time.
# By default, training ends at whichever of these is reached first.
_MAX_EPOCHS = 100
_MAX_EXAMPLES = 1_000_000


@dataclass(frozen=True)
class TrainingResult:
    """The result of `faceworth.train_on_top`.

    Attributes:
        images: The number of training images.
        subjects: The number of their subjects.
        accuracy: The fraction of those images that the model assigns to their subject.
    """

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
    model_path = filesystem.normalize_path(path)
    validate_output_file(model_path, "--out", OutputKind.ON_TOP_MODEL)
    if epochs is not None and epochs < 1:
        raise FaceworthError("--epochs must be at least 1")

    embeddings, subject_hashes = _sample_embeddings(reader, comparator, seed)
    subjects, class_indices = np.unique(subject_hashes, return_inverse=True)
    if len(subjects) < 2:
        raise FaceworthError("the train split has fewer than two subjects")
    if epochs is None:
        epochs = min(_MAX_EXAMPLES // len(embeddings), _MAX_EPOCHS)
    comparator_sha256 = reader.run.comparators[comparator]["sha256"]
    model, accuracy = train_on_top_model(
        embeddings, class_indices, comparator_sha256=comparator_sha256, epochs=epochs, seed=seed
    )
    with filesystem.open_atomic(model_path) as file:
        model.save(file)
    return TrainingResult(images=len(embeddings), subjects=len(subjects), accuracy=accuracy)


def _sample_embeddings(reader: RunReader, comparator: str, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the embeddings of a seeded sample of the training photos, and the hash of each one's subject."""
    columns = ["split", "error", "flags", *reader.run.variant_columns]
    rows, _ = reader.sample_subjects(
        columns, _find_training_photos, max_rows=_MAX_IMAGES, max_per_subject=_MAX_IMAGES_PER_SUBJECT, seed=seed
    )
    selected_subjects = np.unique(rows["_subject"])[:_MAX_SUBJECTS]
    rows = rows.filter(np.isin(rows["_subject"], selected_subjects))
    embeddings = reader.read_embeddings(comparator, rows["_row"].to_numpy())
    is_usable = has_embedding(embeddings)
    return embeddings[is_usable], rows["_subject"].to_numpy()[is_usable]


def _find_training_photos(labels: pa.Table) -> np.ndarray:
    """Return a mask of the photos of the `train` split that show their subject.

    Variants are excluded, or the model would learn to be stable on the degradations that SER-FIQ must detect.
    """
    has_face = np.asarray(labels["error"].is_null())
    is_rejected = has_flag(labels, "wrong_subject", "duplicate_image")
    return has_value(labels, "split", "train") & has_face & ~find_variants(labels) & ~is_rejected
