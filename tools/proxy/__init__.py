"""Send each request's media to encoder instances, then pass the request on to a backend."""

import argparse
import logging
from urllib.parse import urlsplit

from hw_plugin import Refusal

from ..access_flags import add_allowed_origins

MAX_BODY_MIB = 64


def _url(text: str) -> str:
    try:
        url = urlsplit(text.strip())
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        valid = False
    if not valid or url.query or url.fragment or url.username:
        raise argparse.ArgumentTypeError(f"{text!r} is not a URL like http://127.0.0.1:8000")
    # Clients add /v1 themselves.
    return f"{url.scheme}://{url.netloc.lower()}{url.path.rstrip('/').removesuffix('/v1')}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    for name, meaning in (("encoder", "encoder-only instances"), ("backend", "servers or routers")):
        add(
            f"--{name}",
            type=_url,
            nargs="+",
            action="extend",
            required=True,
            metavar="URL",
            help=meaning,
        )
    add("--host", type=str.strip, default="127.0.0.1", help="default: %(default)s")
    add("--port", type=int, default=8000, help="default: %(default)s")
    add("--api-key", nargs="+", metavar="KEY", help="default: $VLLM_API_KEY")
    add_allowed_origins(parser)
    limit = "a larger request gets 413 (default: %(default)s)"
    add("--max-body-mib", type=int, default=MAX_BODY_MIB, metavar="MIB", help=limit)


def run(arguments: argparse.Namespace) -> int:
    from aiohttp import web

    from hw_plugin.api.access import Keys, Origins
    from hw_plugin.startup import mistakes

    from ..gateway import OPTIONS, Gate
    from .server import Proxy

    if arguments.max_body_mib < 1:
        raise Refusal("--max-body-mib must be at least 1.")
    if not arguments.host:
        raise Refusal("--host is empty. Give an address, or 0.0.0.0 for all of them.")
    keys = Keys(arguments.api_key)
    origins = Origins(arguments.allowed_origins, arguments.host, keys)
    gate = Gate(keys, origins, arguments.max_body_mib << 20)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    proxy = Proxy(arguments.encoder, arguments.backend, gate)
    try:
        web.run_app(proxy.application(), host=arguments.host, port=arguments.port, **OPTIONS)
    except (OSError, OverflowError) as error:
        raise mistakes.of_address(error, arguments.host, arguments.port) from error
    return 0
