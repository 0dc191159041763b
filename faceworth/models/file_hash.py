"""The hash that identifies a model's file."""

import hashlib
import os

from faceworth import filesystem
from faceworth.schemas.options import PathLike


def compute_sha256(path: PathLike) -> str:
    """Return the hexadecimal SHA-256 of a local or remote file."""
    with filesystem.open_file(os.fspath(path)) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
