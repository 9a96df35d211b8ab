from argparse import Namespace

from hijacks.registry import Hijack, Proceed

hijack = Hijack(
    "loopback_default",
    summary="Listens on 127.0.0.1 if there is neither `--host` nor an API key.",
    reason="vLLM then listens on every interface.",
    retire_when="vLLM listens on loopback by default.",
)


@hijack.around("vllm.entrypoints.common.cli_args:validate_parsed_serve_args", signature="(args)")
def validate(proceed: Proceed, *, args: Namespace) -> None:
    from hw_plugin.api import access

    if hasattr(args, "api_key"):  # Every command of vLLM's comes here.
        access.choose_host(args)
    proceed()
