"""Write a quantized checkpoint, which `vllm serve` then loads with no rounding to redo."""

import argparse
from pathlib import Path

from hw_plugin import Refusal
from hw_plugin.formats import ONLINE
from hw_plugin.startup import activation


def _method(text: str) -> str:
    return text.strip().lower().replace("-", "_")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="the name or folder of an unquantized checkpoint, or a GGUF file of floats")
    add("--quantization", type=_method, choices=ONLINE, default="hw_int4")
    add("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    add("--revision", help="a branch, tag or commit on the hub")
    add("--trust-remote-code", action="store_true", help="as for vllm serve")


def run(arguments: argparse.Namespace) -> int:
    decision = activation.decide()
    if not decision.active:
        raise Refusal(f"The plugin is not in use: {decision.reason}.")
    out = arguments.out.expanduser().resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise Refusal(f"{out} is not an empty folder. Choose another --out.")
    from hw_plugin.weights import saving

    options = {"revision": arguments.revision, "trust_remote_code": arguments.trust_remote_code}
    saving.save(arguments.model, arguments.quantization, out, **options)
    size = sum(file.stat().st_size for file in out.rglob("*"))
    print(f"Wrote {out} ({size / 1e6:,.0f} MB). Serve it with: vllm serve {out}")
    return 0
