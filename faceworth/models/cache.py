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
_ENTRY_DIRECTORY = "compiled"
_MAX_UNUSED_SECONDS = 30 * 24 * 3600  # An entry is as large as its model, and a new version makes it unreachable.


def get_cache_directory() -> Path:
    """Return $FACEWORTH_CACHE or the user's cache directory, creating it if needed."""
    directory = Path(os.environ.get("FACEWORTH_CACHE") or platformdirs.user_cache_dir("faceworth")).absolute()
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def load_cached_arrays(name: str, key: Sequence[object], compute: Callable[[], Arrays]) -> Arrays:
    """Return what `compute` returned for `name` and `key`, calling it if the entry is missing or fails its checksum."""
    file_name = f"{name}-{compute_fingerprint(__version__, _CACHE_VERSION, *key)}.npz"
    with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile):
        return _read_entry(file_name)
    arrays = compute()
    with suppress(OSError):  # A read-only or full cache costs only time.
        _write_entry(file_name, arrays)
    return arrays


def _read_entry(file_name: str) -> Arrays:
    with open(get_cache_directory() / _ENTRY_DIRECTORY / file_name, "rb") as file:
        with suppress(OSError):
            os.utime(file.fileno())  # Marks the entry as used
        return dict(np.load(file, allow_pickle=False))


def _write_entry(file_name: str, arrays: Arrays) -> None:
    """Write the entry atomically, and delete those that were not used for _MAX_UNUSED_SECONDS."""
    directory = get_cache_directory() / _ENTRY_DIRECTORY
    directory.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
        temporary_path = Path(temporary_directory, file_name)
        np.savez(temporary_path, allow_pickle=False, **arrays)
        os.replace(temporary_path, directory / file_name)
    for path in directory.glob("*.npz"):
        if time.time() - path.stat().st_mtime > _MAX_UNUSED_SECONDS:
            path.unlink()
