import base64
import hashlib

import pyarrow as pa
import pytest

from faceworth import FaceworthError
from faceworth.evaluation.training_digest import TrainingDigest


def create_rows(*rows):
    datasets, subjects, digests = zip(*rows, strict=True)
    return pa.table({"dataset": datasets, "subject": subjects, "image_digest": digests})


TRAINING_ROWS = create_rows(("a", "001", "11" * 8), ("a", "Ada_Lovelace", "22" * 8))


def test_digest_recognises_a_subject_by_its_names_or_its_photos():
    digest = TrainingDigest.decode(TrainingDigest.from_rows([TRAINING_ROWS]).encode(), "model.onnx")
    known = [("a", "001", None), ("b", "ada lovelace", None), ("b", "7", "11" * 8)]
    unknown = [("b", "001", "33" * 8), ("a", "002", None), ("a", None, None)]
    assert digest.find_rows(create_rows(*known, *unknown)).tolist() == [True] * 3 + [False] * 3


def test_digest_is_the_hashes_that_stored_models_have():
    texts = (b"subject\0a\x00001", b"subject\0a\0Ada_Lovelace", b"name\0ada lovelace")
    keys = [hashlib.blake2b(text, digest_size=8).digest() for text in texts] + [b"\x11" * 8, b"\x22" * 8]
    expected = b"".join(sorted(keys, key=lambda key: key[::-1]))
    assert base64.b64decode(TrainingDigest.from_rows([TRAINING_ROWS]).encode()) == expected


def test_corrupt_digest_names_its_file():
    with pytest.raises(FaceworthError, match="model.onnx is corrupt"):
        TrainingDigest.decode("AAAA", "model.onnx")
