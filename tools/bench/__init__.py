"""Measure speed and memory, as ratios within one run."""

import argparse
import importlib
import json
import os
import shlex
import sys
from datetime import date
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from hw_plugin import Refusal
from hw_plugin.config import settings
from hw_plugin.config.model import EIGHT_BITS
from hw_plugin.formats import ONLINE
from hw_plugin.formats.gguf import locate
from hw_plugin.host import Host, layout
from hw_plugin.startup import activation

from .shapes import SHAPES
from .workloads import DEFAULT_WORKLOADS, WORKLOADS

SUITES = {
    "generate": "tokens a second through vllm.LLM (the default)",
    "kernels": "the matrix products alone, on the model's layer shapes and in every format",
    "attention": "attention alone, at --depth, in a 16-bit and an 8-bit cache",
    "scaling": "speed on 1 to all threads, or with --simulate on more than there are",
    "speculate": "whole answers to real requests, against no speculation and a --draft model",
    "start": "from `vllm serve` to its first token, and its idle memory, against a --baseline",
    "several": "`hw-plugin serve` against `vllm serve`, and with two models busy together",
    "long_prompt": "a stream's worst gap beside a long prompt, and that prompt's time",
    "prompt_cache": "a prompt restored after a restart, and the cost of saving it",
    "image": "an image's time to its first token, against llama.cpp, and a stream's gaps meanwhile",
    "embed": "embedding or reranking, against ONNX Runtime and OpenVINO, and llama-server",
    "speech": "Whisper through vllm serve, against faster-whisper (needs espeak-ng)",
    "perplexity": "the perplexity of --text, under our quantizations or against a --gguf file",
}
_WITH_DEPTH = "generate", "attention", "scaling", "prompt_cache"


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _thread_count(text: str) -> int:
    if not 2 <= _positive(text) <= settings.MAX_THREADS:
        raise argparse.ArgumentTypeError(f"{text!r} is not from 2 to {settings.MAX_THREADS}")
    return int(text)


def _setting(text: str) -> tuple[str, str]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not (equals and name.upper().startswith("HW_PLUGIN_")):
        raise argparse.ArgumentTypeError(f"{text!r} is not like HW_PLUGIN_PACK_BF16=off")
    return name.upper(), value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    default = "HuggingFaceTB/SmolLM2-135M-Instruct"
    add("model", nargs="?", default=default, help="a name, a folder or a GGUF file")
    suites = "; ".join(f"{name}: {does}" for name, does in SUITES.items())
    add("--suite", type=str.lower, choices=SUITES, default="generate", help=suites)
    add("--rows", type=str.lower, nargs="+", choices=WORKLOADS, default=DEFAULT_WORKLOADS)
    add("--depth", type=_positive, nargs="+", metavar="TOKENS", help="the rows' prompt lengths")
    add("--rounds", type=_positive, default=5)
    add(
        "--dtype",
        type=str.lower,
        choices=("auto", "bfloat16", "float16", "float32"),
        default="auto",
    )
    add("--quantization", type=str.lower, choices=ONLINE)
    add(
        "--kv-cache-dtype",
        type=str.lower,
        choices=("auto", *EIGHT_BITS),
        default="auto",
        help="for `generate`; the peers get a cache of the same width",
    )
    add(
        "--llama-cpp",
        type=Path,
        metavar="BINARY",
        help="llama.cpp's llama-batched-bench, its llama-server for `speculate`, `image` and "
        "`embed`, or its llama-perplexity for `perplexity`",
    )
    add("--ik-llama-cpp", type=Path, metavar="BINARY", help="the same program of ik_llama.cpp")
    add("--vllm-cpu", type=Path, metavar="PYTHON", help="the python that has vLLM's own CPU build")
    add(
        "--gguf",
        type=Path,
        metavar="FILE",
        help="the same model for llama.cpp, if ours is not a GGUF file",
    )
    add("--baseline", type=Path, metavar="VLLM", help="another `vllm` command, for `start`")
    add("--onnx", type=Path, metavar="FILE", help="the model in floats, for the peers of `embed`")
    add("--text", type=Path, metavar="FILE", help="UTF-8 text, for perplexity")
    add("--draft", metavar="MODEL", help="a small model with the same tokenizer, for `speculate`")
    add("--draft-gguf", type=Path, metavar="FILE", help="that small model, for llama.cpp")
    add("--simulate", type=_thread_count, nargs="+", metavar="N", help="threads, for `scaling`")
    add(
        "--shapes",
        type=str.lower,
        choices=SHAPES,
        help="for `scaling`, eight such layers in place of a model",
    )
    add("--against", type=_setting, metavar="NAME=VALUE", help="also race us with that variable")
    add("--out", type=Path, default=Path("hw-plugin-bench"), help="writes OUT.json and OUT.svg")


def run(arguments: argparse.Namespace) -> int:
    decision = activation.decide()
    if not decision.active:
        raise Refusal(f"There is nothing to measure: {decision.reason}.")
    if not os.access(arguments.out.parent, os.W_OK):
        raise Refusal(f"Cannot write to the folder {arguments.out.parent}. Choose another --out.")
    if (arguments.against or arguments.vllm_cpu) and arguments.suite != "generate":
        raise Refusal("--against and --vllm-cpu are for --suite generate.")
    if arguments.ik_llama_cpp and arguments.suite not in ("generate", "speculate"):
        raise Refusal("--ik-llama-cpp is for --suite generate or speculate.")
    if arguments.kv_cache_dtype != "auto" and arguments.suite != "generate":
        raise Refusal("--kv-cache-dtype is for --suite generate.")
    if arguments.depth and arguments.suite not in _WITH_DEPTH:
        raise Refusal(f"--depth is for these suites: {', '.join(_WITH_DEPTH)}.")
    if arguments.vllm_cpu and locate.is_gguf(arguments.model):
        raise Refusal("vllm-cpu reads no GGUF file. Give the model's name, and the file as --gguf.")
    if (arguments.simulate or arguments.shapes) and arguments.suite != "scaling":
        raise Refusal("--simulate and --shapes are for --suite scaling.")
    if arguments.vllm_cpu and arguments.quantization:
        raise Refusal(
            "vllm-cpu lacks our --quantization. Give both a checkpoint that is quantized."
        )
    from hw_plugin.native import library, threads

    from . import harness

    # These repeat their requests or make them up, and drafts would flatter us.
    if arguments.suite not in ("speculate", "start"):
        os.environ.setdefault("HW_PLUGIN_SPECULATION", "off")
    own = layout.plan(Host())
    threads.start(own)
    name = arguments.model
    if locate.is_gguf(name):
        from hw_plugin.formats.gguf import model_files

        arguments.model = model_files.folder_for(name)
        if (arguments.llama_cpp or arguments.ik_llama_cpp) and not arguments.gguf:
            arguments.gguf = locate.find(name).path
    result = importlib.import_module(f"{__name__}.{arguments.suite}").measure(arguments)
    setting = {
        "model": f"{arguments.shapes}'s layers" if arguments.shapes else name,
        "processor": Host().processor(),
        "isa": library.chosen_isa(),
        "threads": len(own.threads),
        "layout": str(own),
        "vllm": metadata.version("vllm"),
        "date": date.today().isoformat(),
        "command": shlex.join(["hw-plugin", *sys.argv[1:]]),
    }
    title = "{model} on {processor}, {isa}, {threads} threads".format(**setting)
    print(f"{title}\n\n{harness.table(result)}")
    Path(f"{arguments.out}.json").write_text(json.dumps(setting | result.as_json(), indent=2))
    if not find_spec("matplotlib"):
        print(f"\nWrote {arguments.out}.json. For a chart, install the package's `charts` extra.")
        return 0
    from . import chart

    chart.draw(Path(f"{arguments.out}.svg"), title, result)
    print(f"\nWrote {arguments.out}.json and {arguments.out}.svg")
    return 0
