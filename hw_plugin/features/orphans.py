"""Ends a process that vLLM has started, once the process that started it has died."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable

_POLL_SECONDS, _GRACE_SECONDS = 0.5, 5
_THREAD = "hw-parent"


def _watch(parent: int, before_ending: Callable[[], object]) -> None:
    # Linux's own signal for this goes by the parent's thread, which may end long before it does.
    while os.getppid() == parent:
        time.sleep(_POLL_SECONDS)
    before_ending()
    # The process then stops its own children, and removes its shared memory.
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_GRACE_SECONDS)
    os._exit(1)


def end_with_parent(
    name: str | tuple[str, ...], before_ending: Callable[[], object] = lambda: None
) -> None:
    """Makes this process exit when its parent dies, if its name starts with `name`.

    A process with any other name is the user's own, and is left alone.
    """
    is_watching = any(thread.name == _THREAD for thread in threading.enumerate())
    if multiprocessing.current_process().name.startswith(name) and not is_watching:
        parent = multiprocessing.parent_process()
        assert parent
        # A fork server stands between the two, and ends with the parent.
        is_direct = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD") != "forkserver"
        arguments = parent.pid if is_direct else os.getppid(), before_ending
        threading.Thread(target=_watch, args=arguments, name=_THREAD, daemon=True).start()
