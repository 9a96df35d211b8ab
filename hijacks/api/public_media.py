from collections.abc import Callable
from types import FunctionType
from typing import Any

from hijacks.registry import Hijack
from hw_plugin.config.vllm_types import MediaConnector

hijack = Hijack(
    "public_media",
    summary="Fetches media URLs from public addresses only, after redirects too, unless "
    "`--allowed-media-domains` names the host.",
    reason="vLLM fetches any URL, so a client can reach the server's loopback ports and its "
    "private network.",
    retire_when="vLLM checks the address that it connects to.",
)
_BATCH = "vllm.entrypoints.launchers.run_batch"
hijack.relies_on(
    f"{_BATCH}:global_http_connection",
    "vllm.connections:HTTPConnection.get_async_client",
    "vllm.connections:HTTPConnection.get_bytes",
    "vllm.multimodal.media.connector:MediaConnector.connection",
)


@hijack.wraps(
    "vllm.multimodal.media.connector:MediaConnector.__init__",
    signature="(self, media_io_kwargs=..., connection=..., *, allowed_local_media_path=..., "
    "allowed_media_domains=...)",
)
def connect(
    wrapped: Callable[..., None],
    connector: MediaConnector,
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> None:
    from vllm.connections import global_http_connection

    from hw_plugin.features.media import public_media

    wrapped(*args, **kwargs)
    # vLLM's `fetch_image` and its like are for a program's own URLs, and read any file as well.
    is_helper = kwargs.get("allowed_local_media_path") == "/"
    is_helper &= "allowed_media_domains" not in kwargs
    if connector.connection is global_http_connection and not is_helper:
        connector.connection = public_media.connection(*connector.allowed_media_domains)


@hijack.wraps(
    f"{_BATCH}:download_bytes_from_url", signature="async (url, allowed_media_domains=...)"
)
async def download(
    wrapped: FunctionType, _: None, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> object:
    from hw_plugin.features.media import public_media

    allowed = args[1] if args[1:] else kwargs.get("allowed_media_domains")
    # For this function alone: the module reads the operator's own input through the same name.
    names = {"global_http_connection": public_media.connection(*allowed or ())}
    bound = FunctionType(wrapped.__code__, wrapped.__globals__ | names, None, wrapped.__defaults__)
    return await bound(*args, **kwargs)
