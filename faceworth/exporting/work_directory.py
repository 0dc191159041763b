"""The directory that marks an export as incomplete, and holds its intermediate files."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from filelock import FileLock, Timeout

from faceworth import filesystem
from faceworth.filesystem import parquet_files
from faceworth.filesystem.directories import delete_directory, list_files, walk_files
from faceworth.schemas.errors import FaceworthError, JobCancelledError

# It has no image, so torchvision's ImageFolder, which takes it as a class, rejects an incomplete export.
WORK_DIRECTORY_NAME = "incomplete-export"
_SETTINGS_FILE = "export.json"
_VERSION_KEY = "faceworth"  # In the settings. It distinguishes them from a user's file of that name.
_match_temporary_name = re.compile(r"\..+\.[0-9a-f]{8}\.partial").fullmatch  # As `filesystem.open_atomic` names them


@dataclass(frozen=True)
class ExportWorkDirectory:
    """`<export>/incomplete-export`, which exists from before the first crop until after the last file is written.

    Attributes:
        export_directory: The directory that contains it.
        settings: All that determines the export's bytes, as JSON values. Only equal settings resume an export.
    """

    export_directory: str
    settings: dict[str, Any]

    @property
    def path(self) -> str:
        """The path of the work directory itself."""
        return f"{self.export_directory}/{WORK_DIRECTORY_NAME}"

    def validate_export_directory(self) -> None:
        """Raise FaceworthError unless the export's directory is new or empty, or has a part of this same export."""
        earlier_settings = self._read_settings()
        if earlier_settings == self.settings:
            return
        if earlier_settings is None:
            if filesystem.is_file(self.export_directory) or any(walk_files(self.export_directory)):
                raise FaceworthError(f"--out {self.export_directory} must be a new or empty directory")
        elif self._has_exported_files():
            differences = _format_differences(earlier_settings, self.settings)
            raise FaceworthError(
                f"--out {self.export_directory} contains an incomplete export with other settings ({differences}); "
                "repeat that export to resume it, delete the directory, or choose another --out"
            )

    @contextmanager
    def acquire(self) -> Iterator[None]:
        """Create or reopen the work directory, and reject another local export until the context exits."""
        self.validate_export_directory()  # A rejected directory stays unchanged.
        with self._lock_local_directory():
            self.validate_export_directory()  # Another export may have written to it before the lock was taken.
            if self._read_settings() != self.settings:
                delete_directory(self.path, keep=lambda name: name in (".lock", _SETTINGS_FILE))
                self.write_json(_SETTINGS_FILE, self.settings)
            yield

    def assert_owner(self) -> None:
        """Raise JobCancelledError if this export has been completed, deleted or replaced by another."""
        if self._read_settings() != self.settings:
            raise JobCancelledError(f"the incomplete export in {self.export_directory} was deleted or replaced")

    def delete_if_unused(self) -> None:
        """Delete the work directory if the export has no file yet."""
        if not self._has_exported_files():
            self.delete()

    def delete(self) -> None:
        """Delete the work directory. The settings are deleted last, so that an interrupted deletion resumes."""
        delete_directory(self.path, keep=lambda name: name == _SETTINGS_FILE)
        delete_directory(self.path)

    def delete_temporary_files(self) -> None:
        """Delete the hidden files that killed processes were writing. An object store has none."""
        if filesystem.is_remote(self.export_directory):
            return
        for directory, _, names in os.walk(self.export_directory):
            filesystem.delete_files([f"{directory}/{name}" for name in names if _match_temporary_name(name)])

    def write_json(self, name: str, values: Mapping[str, Any]) -> None:
        """Write `values` to the file `name`."""
        filesystem.write_bytes(f"{self.path}/{name}", json.dumps(values, indent=1).encode(), private=True)

    def read_json(self, name: str) -> Any:
        """Return the contents of the file `name`, or None if there is no such file."""
        path = f"{self.path}/{name}"
        if not filesystem.is_file(path):
            return None
        return json.loads(filesystem.read_bytes(path))

    def write_table(self, name: str, table: pa.Table) -> None:
        """Write `table` as a Parquet file. `name` may begin with a subdirectory."""
        parquet_files.write_table(f"{self.path}/{name}.parquet", table, private=True)

    def read_table(self, name: str) -> pa.Table:
        """Return the table that `write_table` has written under `name`."""
        return parquet_files.read_table(f"{self.path}/{name}.parquet")

    def count_files(self, subdirectory: str) -> int:
        """Return the number of complete files in `subdirectory`."""
        return len(list_files(f"{self.path}/{subdirectory}"))

    def _read_settings(self) -> dict[str, Any] | None:
        """Return the stored settings, or None unless faceworth has written any."""
        try:
            settings = self.read_json(_SETTINGS_FILE)
        except (ValueError, FileNotFoundError):
            return None
        if isinstance(settings, dict) and _VERSION_KEY in settings:
            return settings
        return None

    def _has_exported_files(self) -> bool:
        return any(walk_files(self.export_directory, lambda name: not name.startswith(f"{WORK_DIRECTORY_NAME}/")))

    @contextmanager
    def _lock_local_directory(self) -> Iterator[None]:
        if filesystem.is_remote(self.path):  # Object stores have no locks.
            yield
            return
        filesystem.make_directory(os.path.dirname(self.export_directory))
        filesystem.make_directory(self.path, private=True)
        try:
            lock = FileLock(f"{self.path}/.lock").acquire(timeout=0)  # Released also if the process is killed
        except Timeout:
            raise FaceworthError(
                f"another export is writing to {self.export_directory}; wait for it or choose another --out"
            ) from None
        with lock:
            yield


def _format_differences(earlier_settings: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    differences = []
    for name, value in settings.items():
        earlier_value = earlier_settings.get(name)
        if earlier_value != value:
            differences.append(f"{name} was {earlier_value} and is now {value}")
    return ", ".join(differences)
