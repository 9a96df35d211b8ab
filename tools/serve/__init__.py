"""Serve several models behind one port, each loaded by its first request."""

import argparse
import logging
import math
from pathlib import Path

from hw_plugin import Refusal

from ..access_flags import add_allowed_origins


def _above_zero(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help="as for `vllm serve`, or a folder of GGUF files")
    add("--host", type=str.strip, help="default: 127.0.0.1, or every interface if there is a key")
    add("--port", type=int, default=8000, help="default: %(default)s")
    add("--api-key", action="append", metavar="KEY", help="default: $VLLM_API_KEY")
    add_allowed_origins(parser)
    add("--config", type=Path, metavar="FILE", help="YAML, with names, aliases and flags")
    idle = "unload a model once it has been idle for this long (default: never)"
    add("--idle-seconds", type=_above_zero, default=math.inf, metavar="S", help=idle)
    memory = "the most that the loaded models may take together (default: what is free)"
    add("--memory-gib", type=_above_zero, metavar="GIB", help=memory)


def run(arguments: argparse.Namespace) -> int:
    import uvloop

    from . import catalogue, front

    if arguments.host == "":
        raise Refusal("--host is empty. Give an address, or 0.0.0.0 for all of them.")
    models = catalogue.read(arguments.models, arguments.config)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    uvloop.run(front.serve(models, arguments))
    return 0
