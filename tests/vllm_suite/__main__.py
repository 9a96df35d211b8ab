"""Runs vLLM's own tests on the plugin, from the source release of the installed version."""

import json
import os
import re
import subprocess
import sys
import tarfile
from importlib import metadata
from pathlib import Path
from urllib.parse import urljoin

import requests
import transformers as hf
from vllm.config import ModelConfig

from tests import models
from tests.vllm_suite.suite_hooks import CHOSEN

INDEX = "https://pypi.org/simple/vllm/"
RELEASE = f"vllm-{metadata.version('vllm')}"
BUILD = Path(__file__).parents[2] / "build"


def source_release():
    if not (file := BUILD / f"{RELEASE}.tar.gz").exists():
        (link,) = re.findall(rf'href="([^"#]*{re.escape(file.name)})', requests.get(INDEX).text)
        (reply := requests.get(urljoin(INDEX, link))).raise_for_status()
        file.write_bytes(reply.content)
    return tarfile.open(file)


def unpack():
    """Unpacks the tests without vLLM itself, which would hide the installed one."""
    wanted = tuple(f"{RELEASE}/{name}" for name in ("tests/", "examples/", "pyproject.toml"))
    with source_release() as archive:
        members = [each for each in archive if each.name.startswith(wanted) and each.isfile()]
        archive.extractall(BUILD, members, filter="data")
    return BUILD / RELEASE


def configurations(root):
    """Saves the models that the scheduler's tests read without weights, and returns their folders.

    transformers' defaults are those of these very models.
    """
    tokenizer = hf.AutoTokenizer.from_pretrained("openai-community/gpt2")
    hf.OPTConfig(architectures=["OPTForCausalLM"]).save_pretrained(opt := root / "opt")
    tokenizer.save_pretrained(opt)
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    config = hf.LlavaConfig(architectures=["LlavaForConditionalGeneration"])
    config.image_token_index, config.text_config.vocab_size = len(tokenizer) - 1, len(tokenizer)
    config.text_config.max_position_embeddings = 4096
    config.save_pretrained(llava := root / "llava")
    images = hf.CLIPImageProcessor(size={"shortest_edge": 336}, crop_size=336)
    hf.LlavaProcessor(
        images, tokenizer, 14, "default", num_additional_image_tokens=1
    ).save_pretrained(llava)
    return {"facebook/opt-125m": opt, "llava-hf/llava-1.5-7b-hf": llava}


def use_stand_ins(root):
    """Renames the models in the tests' text, and redirects the one that is vLLM's default."""
    stand_ins = {name: ours for ours, names in CHOSEN["stand_ins"].items() for name in names}
    for_scheduler = stand_ins | configurations(root)
    default = {ModelConfig.model: str(for_scheduler["facebook/opt-125m"])}
    (root / "stand_ins.json").write_text(json.dumps(default))
    for file in (root / "tests").rglob("*.py"):
        text, is_scheduler = file.read_text(), file.parent.name == "core" and "e2e" not in file.stem
        for name, ours in (for_scheduler if is_scheduler else stand_ins).items():
            text = text.replace(f'"{name}"', f'"{ours}"')
        file.write_text(text)


def apply_edits(root):
    for name, (old, new) in CHOSEN["edits"].items():
        text = (root / name).read_text()
        assert old in text, f"{name} no longer has {old!r}."
        (root / name).write_text(text.replace(old, new))


def main(arguments):
    models.fetch([*CHOSEN["stand_ins"], "distilbert/distilgpt2"])
    use_stand_ins(root := unpack())
    apply_edits(root)
    command = [sys.executable, "-m", "pytest", "-n", "2", "--dist", "loadfile", "-ra"]
    command += ["--timeout", "600", "-p", "suite_hooks"]
    has_paths = any(argument.startswith("tests/") for argument in arguments)
    environment = os.environ | {
        "PYTHONPATH": f"{Path(__file__).parent}:{BUILD}/vllm-suite-packages",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "HF_HUB_OFFLINE": "1",  # A test of a model with no stand-in fails, and fetches nothing.
        "VLLM_MODEL_REDIRECT_PATH": str(root / "stand_ins.json"),
        # It holds each image back until a worker has encoded it, and these schedulers have none.
        "HW_PLUGIN_HIJACK_ENCODER_SLICES": "off",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_CPU_KVCACHE_SPACE": "1",
    }
    command += [*arguments, *(() if has_paths else CHOSEN["run"])]
    return subprocess.run(command, cwd=root, env=environment).returncode


sys.exit(main(sys.argv[1:]))
