"""Recovering a worker's error from the exception or the log text in which a runner wraps it."""

import logging
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from faceworth.schemas.errors import FaceworthError

_MAX_DETAILS_LENGTH = 2000  # The end of a stack trace has its cause.
_STEP_SUFFIX = r" \[while running .*"
_ERROR_PATTERN = re.compile(rf"{re.escape(FaceworthError.__module__)}\.\w+: (.+?)(?:{_STEP_SUFFIX})?$", re.MULTILINE)


@contextmanager
def unwrap_worker_errors() -> Iterator[None]:
    """Raise a worker's FaceworthError with its original message, and suppress Beam's log of it."""
    logger = logging.getLogger("apache_beam")
    previous_level = logger.level
    if previous_level == logging.NOTSET:  # Otherwise the user has chosen what Beam logs.
        logger.setLevel(logging.CRITICAL)
    logging.root.addFilter(_apply_beam_log_level)  # Beam relays a cluster's stack traces through the root logger.
    try:
        yield
    except FaceworthError as error:
        raise type(error)(re.sub(_STEP_SUFFIX, "", str(error))) from None
    except Exception as error:
        cause = find_worker_error("".join(traceback.format_exception(error)))
        if cause:
            raise FaceworthError(cause) from None
        raise
    finally:
        logger.setLevel(previous_level)
        logging.root.removeFilter(_apply_beam_log_level)


def find_worker_error(text: str) -> str | None:
    """Return the message of the FaceworthError in the traceback `text`, if there is one."""
    match = _ERROR_PATTERN.search(text)
    return match[1] if match else None


def wait_for_job(result: Any, runner_name: str) -> None:
    """Wait for the PipelineResult of a cluster's job. Ctrl-C cancels the job, so that it stops writing and billing."""
    try:
        state = result.wait_until_finish()
    except KeyboardInterrupt:
        result.cancel()
        raise
    except Exception as error:
        cause = find_worker_error(str(error))
        if cause:
            raise FaceworthError(cause) from None
        details = str(error)[-_MAX_DETAILS_LENGTH:]
        raise FaceworthError(f"the {runner_name} job failed; a rerun resumes it. {details}") from None
    if state != "DONE":
        raise FaceworthError(f"the {runner_name} job ended in state {state}; a rerun resumes it")


def _apply_beam_log_level(record: logging.LogRecord) -> bool:
    """Return whether to log `record`: one from Beam's code must reach the level of Beam's logger."""
    if "apache_beam" not in record.pathname:
        return True
    return logging.getLogger("apache_beam").isEnabledFor(record.levelno)
