"""Servers for tests. Importing vLLM is most of a start, so they fork from a process that has.

A test of how the command itself starts or ends uses the benchmark's `launch`, which runs it whole.
"""

import atexit
import contextlib
import multiprocessing
import os
import runpy
import sys
from unittest import mock

import psutil
import setproctitle
from vllm.utils.network_utils import get_open_port

from hw_plugin_tools.bench import server

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.engine.imports"])


def _main(arguments, env, log, folder):
    from hw_plugin.startup import command, environment

    os.chdir(folder)
    # It finds a process's title through the first variable, which is about to go.
    setproctitle.getproctitle()
    os.environ.clear()
    os.environ.update(env)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    sys.stdout.reconfigure(line_buffering=True)
    sys.argv = ["bin/vllm", *arguments]
    sys.path += filter(None, env.get("PYTHONPATH", "").split(":"))
    # These run while vLLM is imported, which was before there were arguments or variables.
    environment.set_defaults()
    command.prepare.__wrapped__()
    multiprocessing.set_start_method(None, force=True)
    try:
        runpy.run_module("vllm.entrypoints.cli.main", run_name="__main__")
    except (Exception, KeyboardInterrupt):
        sys.excepthook(*sys.exc_info())
        sys.exit(1)
    finally:
        atexit._run_exitfuncs()


class _Forked(psutil.Process):
    """Enough of a Popen for `running` and the tests."""

    def __init__(self, command, stdout, stderr, env):
        self.args = command
        arguments = command[len(server.VLLM) :], env, stdout.name, os.getcwd()
        self._child = _CONTEXT.Process(target=_main, args=arguments, name="MainProcess")
        _start(self._child)
        super().__init__(self._child.pid)

    def poll(self):
        return self._child.exitcode


_ENVIRONMENT = dict(os.environ)


def _start(child):
    # Fixtures set variables, which must not reach the shared process if it starts now.
    with mock.patch.dict(os.environ, _ENVIRONMENT, clear=True):
        child.start()


def _exit_with(function, *arguments):
    sys.exit(function(*arguments))


def run_apart(function, *arguments):
    """Runs a function in a process of its own, and fails if it raises or returns an exit code."""
    _start(child := _CONTEXT.Process(target=_exit_with, args=(function, *arguments)))
    try:
        child.join()
    finally:
        child.kill()
    assert child.exitcode == 0


def launch(model, *options, env=None, prefix=()):
    options = options if "--seed" in options else ("--seed", "0", *options)
    if prefix:
        return server.launch(model, *options, env=env, prefix=prefix)
    return server.launch(model, *options, env=env, start=_Forked)


@contextlib.contextmanager
def proxy(encoders, backends, *options):
    port = str(get_open_port())
    command = [sys.executable, "-m", "hw_plugin_tools.cli", "proxy", "--port", port, *options]
    command += ["--encoder", *encoders, "--backend", *backends]
    with server.running(command, f"http://127.0.0.1:{port}") as started:
        yield started
