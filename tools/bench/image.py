"""An image on one instance: its time to the first token, and what it does to a stream."""

import argparse
from contextlib import ExitStack

from hw_plugin import Refusal
from hw_plugin.formats.gguf import locate

from .harness import OURS, Result, turns
from .llama_cpp import LlamaCpp
from .pictures import beside_a_stream, send_image
from .server import serving

_FIRST, _BESIDE, _GAP = (
    "first token of an image",
    "the same beside a stream",
    "the stream's worst gap",
)
_PEER = "llama.cpp"


def measure(arguments: argparse.Namespace) -> Result:
    result = Result()
    with ExitStack() as stack:
        servers = {}
        if arguments.llama_cpp or arguments.gguf:
            peer = LlamaCpp(arguments.llama_cpp, arguments.gguf, "llama-server")
            if not (towers := locate.find(str(arguments.gguf))[1]):
                raise Refusal(f"llama.cpp needs the model's mmproj file beside {arguments.gguf}.")
            servers[_PEER] = stack.enter_context(peer.serving("--mmproj", str(towers[0])))
        ours = servers[OURS] = stack.enter_context(serving(arguments))
        send_image(ours.url)  # A server's first image is slower.
        for label, name, server in turns(
            arguments.rounds, {_FIRST: servers, _BESIDE: {OURS: ours}}
        ):
            if label == _FIRST:
                seconds, tokens = send_image(server.url)
                result.details[name] = {"tokens in the prompt": tokens}
            else:
                gap, seconds = beside_a_stream(server.url)
                result.add(_BESIDE, "s", "alone", result.rows[_FIRST].series[OURS][-1])
                result.add(_GAP, "s", OURS, gap)
            result.add(label, "s", name, seconds)
    return result
