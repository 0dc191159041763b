"""The machine's cache of downloaded weights and compiled networks."""

import os
import tempfile
import time
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import platformdirs

from faceworth import __version__
from faceworth.schemas.fingerprints import compute_fingerprint

type Arrays = dict[str, np.ndarray]

_CACHE_VERSION = 4  # Increment with any change to how a cached entry is computed.
_MAX_UNUSED_SECONDS = 30 * 24 * 3600


def get_cache_directory() -> Path:
    """Return $FACEWORTH_CACHE or the user's cache directory, creating it if needed."""
    directory = Path(os.environ.get("FACEWORTH_CACHE") or platformdirs.user_cache_dir("faceworth")).absolute()
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def load_cached_arrays(name: str, key: Sequence[object], compute: Callable[[], Arrays]) -> Arrays:
    """Return what `compute` returned for `name` and `key`, calling it if the entry is missing or fails its checksum."""
    file_name = f"{name}-{compute_fingerprint(__version__, _CACHE_VERSION, *key)}.npz"
    with (
        suppress(OSError, ValueError, EOFError, zipfile.BadZipFile),
        open(get_cache_directory() / "compiled" / file_name, "rb") as file,
    ):
        with suppress(OSError):
            os.utime(file.fileno())  # Marks the entry as used
        return dict(np.load(file, allow_pickle=False))
    arrays = compute()
    with suppress(OSError):  # A read-only or full cache costs only time.
        (directory := get_cache_directory() / "compiled").mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
            np.savez(Path(temporary_directory, file_name), allow_pickle=False, **arrays)
            os.replace(Path(temporary_directory, file_name), directory / file_name)
        _delete_unused_entries(directory)
    return arrays


def _delete_unused_entries(directory: Path) -> None:
    for path in directory.glob("*.npz"):
        if time.time() - path.stat().st_mtime > _MAX_UNUSED_SECONDS:
            path.unlink()
