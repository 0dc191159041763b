"""The digest of a model's training subjects, by which an evaluation leaves them out.

It holds 64-bit hashes, and no names or embeddings. Model files store it, so the hashes must never change.
"""

import base64
import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from faceworth import filesystem
from faceworth.models.quality_models import inspect_quality_model
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.fingerprints import hash_keys
from faceworth.schemas.job import ModelSpec
from faceworth.storage.run_reader import hash_subjects

METADATA_KEY = "training_subjects"  # In a model's ONNX metadata
NO_KEY = 0
UNKNOWN_TRAINING_NOTE = "it records no training subjects; if it was trained on this run, pass --split test."

_MAX_IMAGE_KEYS = 500_000  # 5 MB in the model's file. A larger training set is represented by a uniform sample.
_KEY_TYPE = "<u8"  # Little-endian on every machine
_NAME_SEPARATORS = re.compile(r"[\s_.,-]+")


@dataclass(frozen=True)
class TrainingDigest:
    """Recognises a training subject by its data set and name, by a personal name alone, or by one of its photos."""

    keys: np.ndarray  # Sorted

    @classmethod
    def from_rows(cls, tables: Iterable[pa.Table]) -> "TrainingDigest":
        """Create the digest of training rows, which have `dataset`, `subject` and `image_digest`."""
        subject_keys = [np.zeros(0, np.uint64)]
        image_keys = np.zeros(0, np.uint64)
        for rows in tables:
            subject_keys.append(np.union1d(hash_qualified_names(rows), hash_personal_names(rows)))
            new_keys = parse_image_keys(rows)
            if len(image_keys) == _MAX_IMAGE_KEYS:  # The sample is the lowest keys, so higher ones need no sorting.
                new_keys = new_keys[new_keys < image_keys[-1]]
            image_keys = np.union1d(image_keys, new_keys)[:_MAX_IMAGE_KEYS]
        keys = np.unique(np.concatenate([*subject_keys, image_keys]))
        return cls(keys[keys != NO_KEY])

    @classmethod
    def decode(cls, text: str, source_name: str) -> "TrainingDigest":
        """Parse the result of `encode`. Raises FaceworthError, naming `source_name`."""
        try:
            data = base64.b64decode(text, validate=True)
            keys = np.frombuffer(data, _KEY_TYPE)
        except ValueError:
            raise FaceworthError(f"the digest of the training subjects in {source_name} is corrupt") from None
        return cls(np.sort(keys))

    def encode(self) -> str:
        """Return the keys as Base64."""
        data = self.keys.astype(_KEY_TYPE).tobytes()
        return base64.b64encode(data).decode()

    def find_rows(self, labels: pa.Table) -> np.ndarray:
        """Return a mask of the rows that have the name of a training subject, or the bytes of a training photo."""
        keys = np.stack([hash_qualified_names(labels), hash_personal_names(labels), parse_image_keys(labels)])
        # `np.isin` would sort the digest again for each file of labels.
        starts = np.searchsorted(self.keys, keys, "left")
        stops = np.searchsorted(self.keys, keys, "right")
        return np.any(stops > starts, axis=0)


def hash_qualified_names(labels: pa.Table) -> np.ndarray:
    """Return a key of each row's data set and subject."""
    return hash_subjects(labels, seed="subject")


def hash_personal_names(labels: pa.Table) -> np.ndarray:
    """Return a key of each row's subject if that is a name such as `Ada_Lovelace`, and otherwise NO_KEY.

    Such a name means the same person in every data set, whereas `001` and `subject_1` do not.
    """
    encoded = labels["subject"].fill_null("").combine_chunks().dictionary_encode()
    names = [_NAME_SEPARATORS.sub(" ", name).strip().casefold() for name in encoded.dictionary.to_pylist()]
    is_personal = np.array([_is_personal_name(name) for name in names], bool)
    distinct_keys = np.where(is_personal, hash_keys("name", names), np.uint64(NO_KEY))
    return distinct_keys[encoded.indices]


def _is_personal_name(name: str) -> bool:
    """Return whether `name` has several words and no digit."""
    has_digit = any(character.isdigit() for character in name)
    return " " in name and not has_digit


def parse_image_keys(labels: pa.Table) -> np.ndarray:
    """Return each row's `image_digest` as a number, or NO_KEY if it has none."""
    if "image_digest" not in labels.column_names:
        return np.full(len(labels), NO_KEY, np.uint64)
    digests = labels["image_digest"].fill_null(f"{NO_KEY:016x}").to_pylist()
    data = bytes.fromhex("".join(digests))
    return np.frombuffer(data, _KEY_TYPE)


def read_model_digest(spec: ModelSpec) -> TrainingDigest | None:
    """Return the digest in a quality model's file, or None."""
    text = inspect_quality_model(spec).metadata.get(METADATA_KEY)
    if text is None:
        return None
    return TrainingDigest.decode(text, spec.file_name)


def write_scored_digest(output_directory: str, model_sha256: str, digest: TrainingDigest) -> None:
    """Store a model's digest in an output directory of `score`, which may outlive the model's file."""
    path = _get_scored_digest_path(output_directory, model_sha256)
    text = digest.encode()
    filesystem.write_bytes(path, text.encode("ascii"))


def read_scored_digest(output_directory: str, model_sha256: str) -> TrainingDigest | None:
    """Return what `write_scored_digest` stored, or None."""
    path = _get_scored_digest_path(output_directory, model_sha256)
    if not filesystem.is_file(path):
        return None
    text = filesystem.read_bytes(path).decode("latin-1")  # It accepts any bytes, so `decode` reports corruption.
    return TrainingDigest.decode(text, path)


def _get_scored_digest_path(output_directory: str, model_sha256: str) -> str:
    return f"{output_directory}/training-subjects/{model_sha256}.txt"
