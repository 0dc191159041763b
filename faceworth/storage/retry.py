"""Retrying the transient errors of a mounted file system."""

import errno
from collections.abc import Callable

import tenacity

from faceworth.schemas.errors import FaceworthError, StorageError

PERMANENT_ERRORS = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)
MAX_ATTEMPTS = 5


def call_with_retry[T](action: Callable[[], T], description: str) -> T:
    """Call `action`, retrying transient errors up to MAX_ATTEMPTS times.

    Raises:
        StorageError: If the last attempt fails. It ends the run, because it says nothing about the file's contents.
    """
    try:  # Without tenacity's overhead, which exceeds that of reading a small local file
        return action()
    except Exception as error:
        if not _is_transient(error):
            raise
    wait, stop = tenacity.wait_exponential(0.25), tenacity.stop_after_attempt(MAX_ATTEMPTS)
    try:
        return tenacity.Retrying(wait=wait, stop=stop, retry=tenacity.retry_if_exception(_is_transient))(action)
    except tenacity.RetryError as error:
        cause = error.last_attempt.exception()
        raise StorageError(f"cannot {description}: {cause}. Rerun to resume when the storage is available") from cause


def _is_transient(error: BaseException) -> bool:
    is_disk_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    is_permanent = is_disk_full or isinstance(error, (*PERMANENT_ERRORS, FaceworthError))
    return isinstance(error, Exception) and not is_permanent
