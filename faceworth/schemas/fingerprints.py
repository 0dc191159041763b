"""Fingerprints: the names under which blocks and tables are stored.

Stored runs depend on every byte that is hashed here, so only explicit values are accepted: renaming a class or a field
cannot change a fingerprint. tests/schemas/test_fingerprints.py pins them.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

# Increment with any change that invalidates stored detections. Every model's table depends on it too.
_FACE_TABLE_VERSION = 1
# Add an entry with any change that invalidates the stored results of only one kind of model.
_MODEL_REVISIONS = {"facenet": ("padded crop",)}
_SCALAR_TYPES = frozenset({str, int, float, bool, type(None)})
_FINGERPRINT_LENGTH = 24  # 96 bits, so that no two blocks of any run collide
_KEY_BYTES = 8


@dataclass(frozen=True)
class _Text:
    """Text that is hashed as it is, without quotation marks."""

    text: str


def serialize_values(values: object) -> str:
    """Return scalars, and lists and tuples of them, in Python's literal syntax. Raises TypeError for any other type."""
    # Types are compared exactly, because a subclass, such as NumPy's float64 or a named tuple, has another repr.
    if type(values) in _SCALAR_TYPES:
        return repr(values)
    if type(values) is _Text:
        return values.text
    if type(values) is not list and type(values) is not tuple:
        raise TypeError(f"cannot fingerprint a {type(values).__name__}; pass its fields as explicit values")
    if _SCALAR_TYPES.issuperset(map(type, values)):
        return repr(values)  # The same text as below, several times faster
    elements = ", ".join(serialize_values(value) for value in values)
    if type(values) is list:
        return f"[{elements}]"
    if len(values) == 1:
        return f"({elements},)"
    return f"({elements})"


def compute_fingerprint(*values: object) -> str:
    """Return 24 hexadecimal digits that change when any of `values` does."""
    return hashlib.sha256(serialize_values(values).encode()).hexdigest()[:_FINGERPRINT_LENGTH]


def compute_content_hash(*values: object) -> int:
    """Return a 64-bit hash of `values`."""
    return compute_digest(serialize_values(values).encode())


def compute_digest(data: bytes) -> int:
    """Return the first 64 bits of the SHA-256 of `data`."""
    return int.from_bytes(hashlib.sha256(data).digest()[:_KEY_BYTES], "little")


def hash_keys(dataset: str, names: Iterable[str | None]) -> np.ndarray:
    """Return a 64-bit key for each sample id or subject of `dataset`. The train/test split depends on these keys."""
    prefix_hasher = hashlib.blake2b(f"{dataset}\0".encode(), digest_size=_KEY_BYTES)
    digests = []
    for name in names:
        hasher = prefix_hasher.copy()  # Faster than creating one
        hasher.update((name or "").encode())
        digests.append(hasher.digest())
    return np.frombuffer(b"".join(digests), "<u8")


def compute_face_table_fingerprint(
    *, kind: str, sha256: str, device: str, precision: str = "float32", detects_always: bool = False
) -> str:
    """Return the fingerprint of a detector's stored faces."""
    values = [_FACE_TABLE_VERSION, kind, sha256, device]
    # A setting that was added later is omitted at its default, so that earlier tables keep their names.
    if precision != "float32":
        values.append(precision)
    if detects_always:
        values.append("detects always")
    return compute_fingerprint(*values)


def compute_model_table_fingerprint(
    face_table_fingerprint: str,
    *,
    name: str,
    kind: str,
    sha256: str,
    dropout: float,
    device: str,
    precision: str,
    serfiq: str,
    seed: int,
    preprocessing: str = "",
) -> str:
    """Return the fingerprint of a comparator's stored embeddings, or of a quality model's stored scores."""
    # These two templates are part of the storage format.
    model = _Text(f"Model(name='{name}', kind='{kind}', path='', sha256='{sha256}', dropout={dropout})")
    engine = _Text(f"Engine(device='{device}', precision='{precision}', serfiq='{serfiq}', seed={seed})")
    values = [face_table_fingerprint, model, engine, *_MODEL_REVISIONS.get(kind, ())]
    if preprocessing:
        values.append(preprocessing)
    return compute_fingerprint(*values)
