"""Makes a server's other processes leave the last word on a failed start to the first one."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hw_plugin import Refusal
from hw_plugin.startup import mistakes

# The path of a file in memory, since the mistake may be a full disk.
_REPORTS = "_HW_PLUGIN_START_UP_REPORTS"


@contextmanager
def collecting(model: str) -> Iterator[None]:
    """Raises Refusal in the first process for a start-up mistake that any process has met."""
    with open(os.memfd_create("start-up")) as reports:
        os.environ[_REPORTS] = f"/proc/{os.getpid()}/fd/{reports.fileno()}"
        try:
            yield
        except Exception as error:
            message = reports.read().partition("\0")[0] or mistakes.in_brief(error, model)
            if not message and str(error).startswith("Engine core initialization failed"):
                message = "The engine could not start. Its error is above."
            if message:
                raise Refusal(message) from error
            raise


@contextmanager
def reporting(model: str) -> Iterator[None]:
    """Reports an engine's or worker's mistake to the first process, and exits with no traceback."""
    try:
        yield
    except Exception as error:
        reports = Path(os.environ.get(_REPORTS, ""))
        message = reports.is_file() and (reports.read_text() or mistakes.in_brief(error, model))
        if not message:
            raise
        with reports.open("a") as file:
            file.write(f"{message}\0")
        sys.exit(1)


@contextmanager
def deaf_to_ctrl_c() -> Iterator[None]:
    """Makes processes started in this block ignore a terminal's Ctrl-C. Their parent ends them."""
    is_server = _REPORTS in os.environ
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT} if is_server else ())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
