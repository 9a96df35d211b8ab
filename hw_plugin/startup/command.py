"""What makes the `vllm` command start sooner, and end with a plain message when it is refused.

It runs while vLLM detects its platform, which is early in the command's imports. A program that
uses vLLM as a library keeps its own ways of starting processes and of reporting errors.
"""

import functools
import gc
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import resource_tracker
from types import TracebackType
from typing import NoReturn

import psutil

from hw_plugin.startup import mistakes

# Nearly all that the imports allocate stays in use, so collecting among it is wasted time.
_WHILE_IMPORTING = 10_000_000
_usual_thresholds = gc.get_threshold()


def _is_running() -> bool:
    return sys.argv[0].endswith(("bin/vllm", "vllm/entrypoints/cli/main.py"))


def _is_serving() -> bool:
    return sys.argv[1:2] == ["serve"]


def stop(*_: object) -> NoReturn:
    """Kills all child processes and exits. Imports would swallow or mask a KeyboardInterrupt."""
    for child in multiprocessing.active_children():
        with suppress(psutil.NoSuchProcess):
            for process in (psutil.Process(child.pid), *psutil.Process(child.pid).children(True)):
                process.kill()
    os.write(2, b"\nStopped before the server was ready.\n")
    os._exit(1)


def _report(
    usual: Callable[..., object],
    kind: type[BaseException],
    error: BaseException,
    trace: TracebackType | None,
) -> None:
    if isinstance(error, KeyboardInterrupt) and _is_serving():  # vLLM raises it for SIGTERM too.
        stop()
    if message := mistakes.in_brief(error):
        sys.stdout.flush()
        print(message, file=sys.stderr, flush=True)
        if not multiprocessing.active_children():
            os._exit(1)  # Python would spend seconds on unloading the modules.
    else:
        usual(kind, error, trace)


def fork_engines() -> None:
    # A forked engine shares the modules that a spawned one would import again. vLLM avoids
    # forking only for the sake of accelerators.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "fork")
    # Otherwise a signal to the engine would also reach the API server's event loop.
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


@functools.cache
def prepare() -> None:
    if not _is_running():
        return
    sys.excepthook = functools.partial(_report, sys.excepthook)
    if _is_serving():
        fork_engines()
        # A spawned worker has the same arguments, and would never call imports_done.
        if multiprocessing.current_process().name == "MainProcess":
            gc.set_threshold(_WHILE_IMPORTING)
            # The server puts its own handler in place once it listens.
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                signal.signal(signal.SIGINT, stop)


def imports_done() -> None:
    from vllm.utils.system_utils import set_env_var

    if gc.get_threshold()[0] == _WHILE_IMPORTING:
        gc.freeze()  # Later collections skip these objects, and so leave their pages shared.
        gc.set_threshold(*_usual_thresholds)
        # It removes what dead processes leave in /dev/shm. A forked engine would start its own,
        # which would be killed along with that engine.
        # Its warning that it has done so would follow our last line.
        with set_env_var("PYTHONWARNINGS", "ignore"):
            resource_tracker.ensure_running()
