"""What runs in a process that the fork server has made: a real `vllm serve`, on a Unix socket."""

import atexit
import gc
import logging
import multiprocessing
import os
import secrets
import shutil
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

from hw_plugin import Refusal
from hw_plugin.config.features import check_essential_hijacks, needs_hijack, refuse
from hw_plugin.config.vllm_types import VllmConfig
from hw_plugin.startup import activation, admission, command, mistakes

from . import sockets
from .catalogue import Model


def check(models: list[Model], front: Connection) -> None:
    """Sends the names of each model's adapters, or else what is wrong."""
    adapters = []
    try:
        if not (decision := activation.decide()).active:
            raise Refusal(f"The plugin is not active: {decision.reason}.")
        check_essential_hijacks()
        refuse([needs_hijack("several models behind one port", "model_admission")])
        from . import flags

        for model in models:
            try:
                adapters.append([each.name for each in flags.parse(model).lora_modules or ()])
            except ValueError as error:
                raise Refusal(f"In the flags of {model.name}: {error}.") from error
        front.send(adapters)
    except Refusal as refusal:
        front.send(str(refusal))


def _end_with_front(*folders: Path) -> None:
    """Makes this process a group of its own, which ends and removes `folders` if the front dies."""

    def watch() -> None:
        front = multiprocessing.parent_process()
        assert front
        front.join()
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)

    os.setsid()  # A terminal's Ctrl-C then reaches only the front, which drains.
    threading.Thread(target=watch, daemon=True).start()


def describe(models: list[Model], budget: int | None, front: Connection) -> None:
    """Sends the name of each model with the context that it would get, and loads none."""
    from . import flags, sizing

    _end_with_front()
    logging.disable(logging.WARNING)  # vLLM's lines would read as if the models were loading.
    for model in models:
        try:
            front.send((model.name, sizing.context(flags.parse(model), budget)))
        except Exception as error:
            cause = mistakes.explain(error, model.source) or repr(error)
            print(f"The context of {model.name} is unknown: {cause}", file=sys.stderr)


def _seed(model: Model, given: int) -> int:
    """Returns a seed that no earlier load had, or unseeded requests would repeat their samples."""
    return (given + model.loads) % 2**32 if "seed" in model.flags else secrets.randbits(32)


def _ask_for_room(front: Connection, budget: int | None, config: VllmConfig) -> None:
    from . import sizing

    front.send(sizing.fit(config, budget))
    front.recv()
    gc.freeze()  # The engine is forked next, and its collections would copy these objects' pages.


def serve(model: Model, address: Path, budget: int | None, front: Connection) -> None:
    """Runs `vllm serve`, first asking the front for memory. Sends the cause if it fails."""
    from vllm.entrypoints.cli.serve import ServeSubcommand

    from . import flags

    _end_with_front(address.parent)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
    multiprocessing.set_start_method(None, force=True)
    command.fork_engines()
    admission.wait_for_room = lambda config: _ask_for_room(front, budget, config)
    try:
        arguments = flags.parse(model)
        arguments.seed = _seed(model, arguments.seed)
        with sockets.pinned(address.parent) as folder:
            # vLLM does not remove its own sockets, so they go in the folder that the front does.
            arguments.uds, os.environ["VLLM_RPC_BASE_PATH"] = f"{folder}/{address.name}", folder
            ServeSubcommand().validate(arguments)
            ServeSubcommand.cmd(arguments)
    except KeyboardInterrupt:  # vLLM raises it for a SIGTERM that comes while it starts.
        sys.exit(1)
    except Exception as error:
        if not (message := mistakes.explain(error, model.source)):
            traceback.print_exc()
        front.send(message or repr(error))
        sys.exit(1)
    finally:
        atexit._run_exitfuncs()  # multiprocessing would skip them.
