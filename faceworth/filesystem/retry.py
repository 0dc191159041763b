"""Retrying the transient errors of a mounted file system."""

import errno
from collections.abc import Callable

import tenacity

from faceworth.schemas.errors import StorageError

PERMANENT_ERRORS = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)
_DISK_FULL_CODES = (errno.ENOSPC, errno.EDQUOT)
MAX_ATTEMPTS = 5  # After the first. They outlast a short outage of a network mount.
_FIRST_DELAY_SECONDS = 0.25  # It doubles, so the attempts span 4 seconds.


def call_with_retry[T](action: Callable[[], T], description: str) -> T:
    """Call `action`, retrying transient I/O errors up to MAX_ATTEMPTS times. Other exceptions propagate.

    Raises:
        StorageError: If the last attempt fails. It ends the run, because it says nothing about the file's contents.
    """
    try:  # Without tenacity's overhead, which exceeds that of reading a small local file
        return action()
    except OSError as error:
        if not _is_transient(error):
            raise
    retry = tenacity.Retrying(
        wait=tenacity.wait_exponential(_FIRST_DELAY_SECONDS),
        stop=tenacity.stop_after_attempt(MAX_ATTEMPTS),
        retry=tenacity.retry_if_exception(_is_transient),
    )
    try:
        return retry(action)
    except tenacity.RetryError as error:
        cause = error.last_attempt.exception()
        raise StorageError(f"cannot {description}: {cause}. Rerun to resume when the storage is available") from cause


def _is_transient(error: BaseException) -> bool:
    """Return whether `error` is an I/O error that another attempt may not have."""
    if not isinstance(error, OSError) or isinstance(error, PERMANENT_ERRORS):
        return False
    return error.errno not in _DISK_FULL_CODES
