"""The command line: parse the arguments, call a command, print its result."""

import gc
import os
import signal
import sys
import threading
import warnings
from collections.abc import Sequence

from faceworth.cli.parser import COMMANDS, parse_arguments
from faceworth.schemas.errors import FaceworthError

_GC_THRESHOLD = 200_000  # Allocations. At the default, collections take a fifth of the time of the imports.


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default the process's arguments, and return its exit status."""
    command, arguments = parse_arguments(sys.argv[1:] if argv is None else argv)
    try:
        from tqdm import tqdm

        tqdm.set_lock(threading.RLock())  # Its default is a named semaphore, which `os._exit` would leak.
        COMMANDS[command].run_command(**arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # A program such as `head` has closed stdout.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (FaceworthError, OSError) as error:
        print(f"faceworth: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("faceworth: interrupted; run the same command to resume", file=sys.stderr, flush=True)
        return 128 + signal.SIGINT
    return 0


def run_program() -> None:
    """The entry point of the `faceworth` process. Unlike `main`, it configures and ends the interpreter."""
    gc.set_threshold(_GC_THRESHOLD)
    warnings.filterwarnings("ignore", module="PIL")  # An image's error is reported in its row.
    status = main()
    # Finalising the interpreter takes a second, and aborts if one of Beam's threads is still in a native library.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
