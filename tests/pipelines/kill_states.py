"""Recording what SIGKILL would leave of a directory, which is its state between two changes."""

import os
import shutil
import threading
from contextlib import contextmanager

import pytest

from faceworth.storage import publishing


@contextmanager
def record_kill_states(directory, target_directory, predicate):
    """Yield a list that receives a copy of `directory` before each change whose index satisfies `predicate`."""
    copies = []
    lock = threading.RLock()
    change_count = 0

    def copy_file(source, target):
        if not source.endswith(".partial"):  # Another thread is writing it.
            shutil.copy2(source, target)

    def wrap_change(change):
        def record_and_change(*args, **kwargs):
            nonlocal change_count
            with lock:
                change_count = change_count + 1
                if predicate(change_count):
                    copies.append(target_directory / str(change_count))
                    shutil.copytree(directory, copies[-1], copy_function=copy_file)
                return change(*args, **kwargs)

        return record_and_change

    with pytest.MonkeyPatch.context() as patch:
        for module, name in [
            *((os, name) for name in ("replace", "rename", "unlink", "rmdir")),
            (publishing, "_exchange_paths"),
        ]:
            patch.setattr(module, name, wrap_change(getattr(module, name)))
        yield copies
