from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from hijacks.registry import Hijack, Proceed
from hw_plugin.startup import adapters, children, command, mistakes

if TYPE_CHECKING:
    from argparse import Namespace
    from socket import socket

    from vllm.config import VllmConfig

hijack = Hijack(
    "start_up_errors",
    summary="Ends `vllm serve` with a mistake's cause and remedy, whichever process has met it.",
    reason="vLLM prints up to three tracebacks for a port in use, a mistyped name or Ctrl-C, and "
    "the last of them does not have the cause.",
    retire_when="vLLM reports a failed start in a few lines.",
    dispensable=True,
)
_engines_are_up = threading.Event()


@hijack.around("vllm.entrypoints.cli.serve:ServeSubcommand.cmd", signature="(args)")
def serve(proceed: Proceed, *, args: Namespace) -> None:
    model = args.model_tag or args.model
    mistakes.check_exists(model)
    adapters.check_flags(args)
    # That is this wrapper, which cannot be pickled for other API servers.
    vars(args).pop("dispatch_function", None)
    try:
        with children.collecting(model):
            proceed()
    except SystemExit as ending:
        # With several API servers, that is how vLLM takes a signal, even while it starts.
        if (
            ending.code is None
            and (args.api_server_count or 0) > 1
            and not _engines_are_up.is_set()
        ):
            command.stop()
        raise


@hijack.around(
    "vllm.entrypoints.openai.models.serving:OpenAIServingModels.init_static_loras",
    signature="async (self)",
)
async def load_adapters(proceed: Proceed) -> None:
    try:
        await proceed()
    except ValueError as error:
        raise adapters.of_rejection(error) from error


@hijack.around(
    "vllm.entrypoints.launchers.launcher:create_server_socket", signature="(addr, *, reuse_port)"
)
def bind(proceed: Proceed, *, addr: tuple[str, int], reuse_port: bool) -> socket:
    try:
        if reuse_port:  # Or it would take a share of another server's clients.
            proceed(reuse_port=False).close()
        return proceed()
    except (OSError, OverflowError) as error:
        raise mistakes.of_address(error, *addr) from error


@hijack.around(
    "vllm.v1.engine.core:EngineCoreProc.__init__",
    signature="(self, vllm_config, local_client, handshake_address, executor_class, collect_stats, "
    "client_handshake_address=..., tensor_queue=..., *, engine_index=...)",
    outside="orphans",
)
@hijack.around(
    "vllm.v1.executor.multiproc_executor:WorkerProc.__init__",
    signature="(self, vllm_config, local_rank, rank, distributed_init_method, input_shm_handle, "
    "shared_worker_lock, is_driver_worker)",
)
def start_child(proceed: Proceed, *, vllm_config: VllmConfig) -> None:
    with children.reporting(vllm_config.model_config.model):
        proceed()


@hijack.around(
    "vllm.v1.engine.utils:CoreEngineProcManager.__init__",
    signature="(self, local_engine_count, start_index, local_start_index, vllm_config, "
    "local_client, handshake_address, executor_class, collect_stats, "
    "client_handshake_address=..., tensor_queue=...)",
)
@hijack.around(
    "vllm.v1.utils:APIServerProcessManager.__init__",
    signature="(self, listen_address, sock, args, num_servers, input_listeners, output_listeners, "
    "target_server_fn=..., stats_update_address=..., tensor_queue=...)",
)
@hijack.around(
    "vllm.v1.engine.coordinator:DPCoordinator.__init__",
    signature="(self, parallel_config, enable_wave_coordination=..., logging_config=...)",
)
def launch_children(proceed: Proceed) -> None:
    with children.deaf_to_ctrl_c():
        proceed()


@hijack.around(
    "vllm.v1.engine.utils:wait_for_engine_startup",
    signature="(handshake_socket, core_engines, parallel_config, coordinated_dp, cache_config, "
    "launch)",
)
def wait_for_engines(proceed: Proceed) -> None:
    proceed()
    _engines_are_up.set()
