"""Recovering a worker's error from the exception or the log text in which a runner wraps it."""

import logging
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from faceworth.schemas.errors import FaceworthError

_STEP_SUFFIX = r" \[while running .*"
_ERROR_PATTERN = re.compile(rf"{re.escape(FaceworthError.__module__)}\.\w+: (.+?)(?:{_STEP_SUFFIX})?$", re.MULTILINE)


@contextmanager
def unwrap_worker_errors() -> Iterator[None]:
    """Raise a worker's FaceworthError with its original message, and suppress Beam's log of it."""
    logger = logging.getLogger("apache_beam")
    level = logger.level
    logger.setLevel(level or logging.CRITICAL)
    logging.root.addFilter(_apply_beam_log_level)  # Beam relays a cluster's stack traces through the root logger.
    try:
        yield
    except FaceworthError as error:
        raise type(error)(re.sub(_STEP_SUFFIX, "", str(error))) from None
    except Exception as error:
        if match := _ERROR_PATTERN.search("".join(traceback.format_exception(error))):
            raise FaceworthError(match[1]) from None
        raise
    finally:
        logger.setLevel(level)
        logging.root.removeFilter(_apply_beam_log_level)


def wait_for_job(result: Any, runner_name: str) -> None:
    """Wait for the PipelineResult of a cluster's job. Ctrl-C cancels the job, so that it stops writing and billing."""
    try:
        state = result.wait_until_finish()
    except KeyboardInterrupt:
        result.cancel()
        raise
    except Exception as error:
        if match := _ERROR_PATTERN.search(str(error)):
            raise FaceworthError(match[1]) from None
        raise FaceworthError(f"the {runner_name} job failed; a rerun resumes it. {str(error)[-2000:]}") from None
    if state != "DONE":
        raise FaceworthError(f"the {runner_name} job ended in state {state}; a rerun resumes it")


def _apply_beam_log_level(record: logging.LogRecord) -> bool:
    return "apache_beam" not in record.pathname or logging.getLogger("apache_beam").isEnabledFor(record.levelno)
