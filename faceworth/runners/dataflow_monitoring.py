"""Following a submitted Dataflow job to its end, and showing the service's warnings and errors meanwhile."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from tqdm.auto import tqdm

from faceworth.runners.errors import find_worker_error

_POLLING_LOGGER = "apache_beam.runners.dataflow.dataflow_runner"
_parse_job_message = re.compile(r"(?s).*?: JOB_MESSAGE_(WARNING|ERROR): (.*)").fullmatch  # As Beam logs it
_MAX_MESSAGE_LENGTH = 1000  # The job's page has the rest.


@dataclass(frozen=True)
class MonitoredJob:
    """A DataflowPipelineResult whose wait ends only with the job."""

    result: Any

    def wait_until_finish(self) -> str:
        """Return the job's final state. Raises Beam's DataflowRuntimeException if the job has failed."""
        while True:
            # Beam stops polling, and fails an assertion, after an error message of a job that is still pending.
            with suppress(AssertionError):
                return self.result.wait_until_finish()

    def cancel(self) -> None:
        """Ask the service to cancel the job."""
        self.result.cancel()


@contextmanager
def show_job_messages() -> Iterator[None]:
    """Print each distinct warning and error that Beam polls from the service on stderr, until the context exits."""
    logger = logging.getLogger(_POLLING_LOGGER)
    previous_level = logger.level
    printer = _JobMessagePrinter()
    logger.setLevel(min(logger.getEffectiveLevel(), logging.WARNING))
    logger.addFilter(printer)
    try:
        yield
    finally:
        logger.removeFilter(printer)
        logger.setLevel(previous_level)


class _JobMessagePrinter(logging.Filter):
    """Prints the job's messages instead of logging them."""

    def __init__(self) -> None:
        super().__init__()
        self._printed_lines: set[str] = set()  # The service repeats a message for each worker and each attempt.

    def filter(self, record: logging.LogRecord) -> bool:
        """Print a job message once. Return True for another record that reaches the level of Beam's logger."""
        match = _parse_job_message(record.getMessage())
        if not match:
            return logging.getLogger("apache_beam").isEnabledFor(record.levelno)
        importance, text = match.groups()
        line = f"Dataflow {importance.lower()}: {_summarize_message(text)}"
        if line not in self._printed_lines:
            self._printed_lines.add(line)
            tqdm.write(line, sys.stderr)  # Above the progress bar
        return False


def _summarize_message(text: str) -> str:
    """Return `text` as one line, without the frames of a traceback, which are indented."""
    cause = find_worker_error(text)
    if cause:
        return cause
    lines = text.splitlines()
    if "Traceback (most recent call last)" in text:
        lines = [line for line in lines if not line.startswith(" ") and "Traceback" not in line]
    words = " ".join(lines).split()
    return " ".join(words)[:_MAX_MESSAGE_LENGTH]
