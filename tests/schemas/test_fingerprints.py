"""Golden values, from commit 93b725e unless revised. A change to any of them orphans what users have stored."""

import pytest

from faceworth.schemas.fingerprints import (
    compute_face_table_fingerprint,
    compute_fingerprint,
    compute_model_table_fingerprint,
    hash_keys,
)
from faceworth.scoring.utility import compute_split_indices


def test_fingerprint_of_literals_is_pinned():
    values = [1, 2**63], ["a/b.jpg", "it's", "Zoë"], [None, [0.5, 1e-7]], (True,), ()
    assert compute_fingerprint(*values) == "35ceed6196b8eadafbe7aa9d"


@pytest.mark.parametrize("value", [object(), [range(2)], ({"a": 1},)])
def test_fingerprint_rejects_other_types(value):
    with pytest.raises(TypeError, match="explicit values"):
        compute_fingerprint(value)


@pytest.mark.parametrize(
    ("device", "precision", "serfiq", "seed", "expected_faces", "expected_embeddings"),
    [
        ("cpu", "float32", "sampled", 0, "8db84f4e540e7bc3bdd9cc46", "210405119fc40fa2c70ad02b"),
        ("cpu", "bfloat16", "expected", 7, "8db84f4e540e7bc3bdd9cc46", "9dfd552739650586fc42ed64"),
        ("cuda", "float16", "sampled", 0, "48508d26731a1238f963fc54", "c1fa60b2658de71acffa99d5"),
    ],
)
def test_table_fingerprints_are_pinned(device, precision, serfiq, seed, expected_faces, expected_embeddings):
    faces = compute_face_table_fingerprint(kind="scrfd", sha256="d" * 64, device=device)
    model = {"name": "arcface", "kind": "onnx", "sha256": "a" * 64, "dropout": 0.4}
    embeddings = compute_model_table_fingerprint(
        faces, **model, device=device, precision=precision, serfiq=serfiq, seed=seed
    )
    assert (faces, embeddings) == (expected_faces, expected_embeddings)


def test_subject_keys_and_splits_are_pinned():
    keys = hash_keys("lfw", ["Aaron_Peirsol", "Zoë", "007", None, "s4", "s9"])
    assert keys.tolist() == [
        3927062580742135669,
        8151440507944384683,
        11076362166896321698,
        12002046691963309302,
        365388486363441709,
        9035416806883288868,
    ]
    assert compute_split_indices(keys).tolist() == [2, 0, 1, 0, 2, 1]


def test_revised_tables_differ_from_format_1():
    """FaceNet's crop is now padded, and a GPU's detector now runs in float16."""
    detector = {"kind": "scrfd", "sha256": "d" * 64}
    model = {"name": "facenet", "kind": "facenet", "sha256": "f" * 64, "dropout": 0.6}
    faces = compute_face_table_fingerprint(**detector, device="cpu")
    embeddings = compute_model_table_fingerprint(
        faces, **model, device="cpu", precision="float32", serfiq="sampled", seed=0
    )
    assert embeddings == "c27cb706e74dbd42b2621c5f" != "7d8ea6e4935b3b41770ff041"
    assert compute_face_table_fingerprint(**detector, device="cuda", precision="float16") == "d2cfc28ba16bf119311b4921"
