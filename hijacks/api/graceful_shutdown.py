from __future__ import annotations

from typing import TYPE_CHECKING

from hijacks import shared
from hijacks.registry import Hijack, Proceed
from hw_plugin.config.upstream import members

if TYPE_CHECKING:
    from fastapi import FastAPI
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.utils import APIServerProcessManager

hijack = Hijack(
    "graceful_shutdown",
    summary="On SIGTERM, fails `/health`, lets requests finish for 20 seconds, and ends the rest "
    "with an error. Exits with 1 if the engine has died.",
    reason="By default vLLM kills its engine at once, and waits for clients without a limit. It "
    "exits with 0 after its engine has died, so a supervisor does not restart it.",
    retire_when="vLLM drains by default, and its exit status tells of a dead engine.",
)
hijack.joins(shared.flag_defaults, shared.middleware)
hijack.relies_on(
    *members(
        "vllm.v1.engine.output_processor:OutputProcessor",
        "propagate_error get_num_unfinished_requests",
    )
)


@hijack.around(
    "vllm.entrypoints.launchers.launcher:serve_http",
    signature="async (app, sock, enable_ssl_refresh=..., peer_loads=..., **uvicorn_kwargs)",
)
async def serve_http(proceed: Proceed, *, app: FastAPI) -> object:
    from hw_plugin.features.draining import shutdown

    return await shutdown.serve(app.state.engine_client, proceed)


@hijack.around("vllm.v1.engine.async_llm:AsyncLLM.shutdown", signature="(self, timeout=...)")
def shut_engine_down(proceed: Proceed, engine: AsyncLLM, *, timeout: float | None) -> None:
    from hw_plugin.features.draining import shutdown

    shutdown.stop_engine(engine, timeout, proceed)


@hijack.around("vllm.v1.utils:shutdown", signature="(procs, timeout=...)")
def end_processes(proceed: Proceed, *, timeout: float | None) -> None:
    from hw_plugin.features.draining.shutdown import GRACE_SECONDS

    # vLLM would kill a process at the very moment when it stops draining.
    proceed(timeout=None if timeout is None else timeout + GRACE_SECONDS)


@hijack.around(
    "vllm.v1.utils:wait_for_completion_or_failure",
    signature="(api_server_manager, engine_manager=..., coordinator=...)",
)
def wait_for_servers(proceed: Proceed, *, api_server_manager: APIServerProcessManager) -> None:
    from hw_plugin.features.draining import shutdown

    try:
        proceed()
    except Exception:
        shutdown.skip_draining(api_server_manager)
        raise


@hijack.around("vllm.entrypoints.cli.serve:run_headless", signature="(args)")
def run_headless(proceed: Proceed) -> None:
    proceed()  # A signal makes it raise SystemExit.
    raise SystemExit("An engine or a worker has ended, so this host's part has stopped.")
