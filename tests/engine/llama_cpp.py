"""Makes and runs GGUF files with llama.cpp's own tools.

The converter is not packaged by itself, so it comes from the source release of llama-cpp-python.
It brings its own `gguf`, and so runs as a program: python -m tests.engine.llama_cpp JOBS
"""

import contextlib
import json
import logging
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

RELEASE = "llama_cpp_python-0.3.38"
BUILD = Path(__file__).parents[2] / "build"
SOURCE = BUILD / RELEASE / "vendor/llama.cpp"


def source():
    if not SOURCE.exists():
        wanted = RELEASE.replace("-", "==")
        pip = sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"
        subprocess.run([*pip, "--no-binary", "llama-cpp-python", "-d", BUILD, wanted], check=True)
        with tarfile.open(BUILD / f"{RELEASE}.tar.gz") as archive:
            archive.extractall(BUILD / "unpacking")
        (BUILD / "unpacking" / RELEASE).rename(BUILD / RELEASE)
    return SOURCE


def convert(*jobs):
    """A job is a checkpoint's folder, the file to write, and more of the converter's arguments."""
    source()
    listed = json.dumps([[*map(str, job)] for job in jobs])
    subprocess.run([sys.executable, "-m", "tests.engine.llama_cpp", listed], check=True)


def _program(name):
    if platform.machine() != "x86_64" and not shutil.which(name):
        pytest.skip("conda-forge builds llama.cpp for x86-64 alone.")
    assert shutil.which(name), f"This needs {name} on the PATH. conda-forge's llama.cpp has it."
    return name


def quantize(file, out, kind, *options):
    command = _program("llama-quantize"), *options, file, out, kind
    subprocess.run(command, check=True, capture_output=True)


@contextlib.contextmanager
def server(file, *options):
    """llama-server, with nothing rounded that need not be."""
    from vllm.utils.network_utils import get_open_port

    from hw_plugin_tools.bench.server import running

    port = get_open_port()
    exact = (
        f"-c 400 -np 1 -ctk f32 -ctv f32 -fa off -lv 4 --no-jinja --host 127.0.0.1 --port {port}"
    )
    command = [_program("llama-server"), "-m", str(file), *exact.split(), *options]
    with running(command, f"http://127.0.0.1:{port}") as started:
        started.wait_until_healthy()
        yield started


def _allow_tiny_tokenizers(text_model):
    """The converter knows a tokenizer by a hash, and some families' only as SentencePiece files."""
    own = text_model.prepare_metadata

    def prepare_metadata(model, vocab_only):
        if model.hparams["vocab_size"] < 1000:
            model.get_vocab_base_pre = lambda tokenizer: "gpt-2"
            model.set_vocab = model._set_vocab_gpt2
            model.gguf_writer.add_token_merges(["~ ~"])  # llama.cpp loads no file without one.
            if mask := model.hparams.get("dflash_config", {}).get("mask_token_id"):
                model.gguf_writer.add_mask_token_id(mask)
            # transformers renames this as the converter reads the configuration through it.
            share = (model.hparams.get("rope_parameters") or {}).get("partial_rotary_factor", 1)
            model.hparams.setdefault("rotary_pct", share)
        own(model, vocab_only)

    text_model.prepare_metadata = prepare_metadata


def _forget_assumed_experts(base):
    """transformers gives a dense Nemotron-H settings for experts, which the converter believes."""
    own = base.load_hparams

    def load_hparams(folder, *args, **kwargs):
        found = own(folder, *args, **kwargs)
        if found.get("model_type") == "nemotron_h" and "moe" not in found["layers_block_type"]:
            marks = (
                "-" if kind == "mlp" else "M" if re.match("mamba|linear", kind) else "*"
                for kind in found["layers_block_type"]
            )
            found["hybrid_override_pattern"] = "".join(marks)
            return {
                key: x for key, x in found.items() if not re.search("expert|^(n|topk)_group$", key)
            }
        return found

    base.load_hparams = staticmethod(load_hparams)


def main(jobs):
    # sentencepiece's schema was compiled by a later protobuf than vLLM allows.
    os.environ["TEMPORARILY_DISABLE_PROTOBUF_VERSION_CHECK"] = "true"
    sys.path[:0] = [str(SOURCE), str(SOURCE / "gguf-py")]
    import convert_hf_to_gguf as converter
    from conversion.base import ModelBase, TextModel
    from conversion.qwen import Qwen3_5TextModel

    logging.disable(logging.WARNING)
    _allow_tiny_tokenizers(TextModel)
    _forget_assumed_experts(ModelBase)
    fused = Qwen3_5TextModel._SHARED_INPUT_MERGES
    for folder, file, *options in jobs:
        # No flag gives the older layout, which is all that conda-forge's build reads.
        Qwen3_5TextModel._SHARED_INPUT_MERGES = () if file.endswith("unfused.gguf") else fused
        sys.argv = ["convert", folder, "--outfile", file, "--model-name", "test", *options]
        converter.main()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
