"""What a user sees when the platform stands down or refuses."""

import json
import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import huggingface_hub
import pytest
import requests

from hw_plugin_tools.bench.server import launch
from tests.engine import tiny
from tests.engine.http import alarms, eventually
from tests.engine.parity import SMOL

BIN = Path(sys.executable).parent


def run(*command, **env):
    return subprocess.run(
        [BIN / command[0], *command[1:]], env=os.environ | env, capture_output=True, text=True
    )


def distribution(folder, name, version, entry_points=""):
    """Found before what is really installed, with `folder` on PYTHONPATH."""
    info = folder / f"{name}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (info / "entry_points.txt").write_text(entry_points)
    return str(folder)


def assert_serve_stops_with(message, *flags, **env):
    done = run("vllm", "serve", SMOL, "--host", "127.0.0.1", *flags, **env)
    assert done.returncode != 0
    assert message in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr + done.stdout


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"HW_PLUGIN_THREADS": "many"}, "HW_PLUGIN_THREADS='many' is not valid"),
        pytest.param(
            {"HW_PLUGIN_HIJACK_BLOCKTABLE": "0"},
            "Did you mean HW_PLUGIN_HIJACK_BLOCK_TABLES?",
            marks=pytest.mark.full,
        ),
        pytest.param(
            {"VLLM_TARGET_DEVICE": "cpu"}, "Unset it to use vllm-hw-plugin", marks=pytest.mark.full
        ),
    ],
    ids=["value", "hijack", "target-device"],
)
def test_a_bad_setting_is_the_last_thing_printed(env, message):
    assert_serve_stops_with(message, **env)
    doctor = run("hw-plugin", "doctor", **env)
    assert doctor.returncode == 1
    assert message in doctor.stdout


@pytest.mark.full
def test_a_refused_flag_gets_its_message_alone_from_the_server_and_the_doctor():
    flags = "--kv-cache-dtype", "int4_per_token_head"
    assert_serve_stops_with("vllm-hw-plugin cannot run a KV cache in int4", *flags)
    doctor = run("hw-plugin", "doctor", SMOL, *flags)
    assert doctor.returncode == 1
    assert "will not run: vllm-hw-plugin cannot run a KV cache in int4" in doctor.stdout


@pytest.mark.full
def test_the_doctor_forecasts_a_model():
    doctor = run("hw-plugin", "doctor", SMOL, "--dtype", "float32", "--max-num-seqs", "2")
    assert "LlamaForCausalLM will run" in doctor.stdout
    # 134.5 million weights, and 30 layers with 3 KV heads of 64.
    assert "with 513 MiB of weights" in doctor.stdout
    assert "up to 720 MiB more of KV cache: 2 x 8,192 tokens" in doctor.stdout
    assert re.search(r"about [\d,.]+ tokens a second of prompt, and [\d,.]+ of one", doctor.stdout)
    assert re.search(r"about [\d.]+ (s|minutes) for a prompt of [\d,]+ tokens", doctor.stdout)


OTHERS_HIJACK = """
from hijacks.registry import Hijack, Registry

hijack = Hijack("theirs", summary="s", reason="r", retire_when="w", prefix="OTHER")
hijack.around("colorsys:rgb_to_hls", signature="(r, g, b)")(lambda proceed: proceed())

def install():
    Registry([hijack]).install()
"""


@pytest.mark.full
def test_patches_lists_another_packages_hijacks(tmp_path):
    (tmp_path / "other.py").write_text(OTHERS_HIJACK)
    path = distribution(tmp_path, "other", "1", "[vllm.general_plugins]\nother = other:install\n")
    last = json.loads(run("hw-plugin", "patches", "--json", PYTHONPATH=path).stdout)[-1]
    assert (last["toggle"], last["state"]) == ("OTHER_HIJACK_THEIRS", "active")


@pytest.mark.full
@pytest.mark.parametrize("model", [SMOL, "sentence-transformers/all-MiniLM-L6-v2"])
def test_a_read_only_home_raises_no_alarm(model):
    env = {"HOME": "/proc/nowhere", "HF_HOME": huggingface_hub.constants.HF_HOME}
    with launch(model, env=env | {"VLLM_ALLOW_INSECURE_SERIALIZATION": "0"}) as server:
        server.wait_until_healthy()
        assert not alarms(server)
        eventually(lambda: "arithmetic_utilization{" in requests.get(f"{server.url}/metrics").text)


CONFIGURE = """
from vllm import EngineArgs
for options in ({}, {}, %r):
    EngineArgs(%r, **options).create_engine_config()
    print("configured")
"""


@pytest.mark.full
def test_an_old_vllm_is_refused_and_an_untested_one_warns_once(tmp_path):
    for version in ("0.34.0", "9.0.0"):
        (tmp_path / version).mkdir()
    old, new = (distribution(tmp_path / v, "vllm", v) for v in ("0.34.0", "9.0.0"))
    assert_serve_stops_with("does not support vLLM 0.34.0", PYTHONPATH=old)
    done = run("python", "-c", CONFIGURE % ({}, SMOL), PYTHONPATH=new)
    assert done.stdout.count("configured") == 3
    assert (done.stdout + done.stderr).count("has not been tested on vLLM 9.0.0") == 1
    check = run("hw-plugin", "patches", "--check", "--json", PYTHONPATH=new)
    assert check.returncode == 0
    for entry in json.loads(check.stdout):
        assert entry["state"] == "active"
        assert entry.keys() >= {"name", "toggle", "summary", "targets"}


def change_vllm(folder, file, old, new):
    """Makes a copy of vLLM out of links, with one file changed."""
    site = Path(metadata.distribution("vllm").locate_file("vllm"))
    subprocess.run(["cp", "-rs", site, folder], check=True)
    (changed := folder / "vllm" / file).unlink()
    text = (site / file).read_text()
    assert old in text
    changed.write_text(text.replace(old, new))


def test_drift_in_a_hijack_that_keeps_the_server_safe_stops_its_start(tmp_path):
    old = "def validate_parsed_serve_args(args: argparse.Namespace"
    new = (
        f"def validate_parsed_serve_args(flags):\n    return checked(flags)\ndef checked({old[31:]}"
    )
    change_vllm(tmp_path, "entrypoints/common/cli_args.py", old, new)
    assert_serve_stops_with("set HW_PLUGIN_HIJACK_LOOPBACK_DEFAULT=0", PYTHONPATH=str(tmp_path))


@pytest.mark.full
def test_drift_fails_the_check_and_stops_only_those_who_use_the_feature(tmp_path):
    old, new = "_register_lora(self, lora_", "_register_lora(self, "
    change_vllm(tmp_path, "v1/engine/llm_engine.py", old, new)
    check = run("hw-plugin", "patches", "--check", PYTHONPATH=str(tmp_path))
    assert check.returncode == 1
    assert "lora_preload: failed" in check.stdout
    done = run("python", "-c", CONFIGURE % ({"enable_lora": True}, SMOL), PYTHONPATH=str(tmp_path))
    assert done.stdout.count("configured") == 2
    assert "cannot run LoRA on this vLLM" in done.stderr
    assert "set HW_PLUGIN_HIJACK_LORA_PRELOAD=0" in done.stderr


RIVAL = """
from vllm.platforms.interface import Platform, PlatformEnum

class Rival(Platform):
    _enum, device_name, device_type = PlatformEnum.OOT, "rival", "cpu"

def claim():
    return "rival.Rival"
"""
OBSERVE = """
import hijacks, torch, vllm.plugins
from vllm.platforms import current_platform
vllm.plugins.load_general_plugins()
patched = any(hijack.state != "off" for hijack in hijacks.declared())
print(type(current_platform).__name__, patched, hasattr(torch.ops._C, "post_update_cpu"))
"""


def test_it_stands_down_for_another_plugin_and_patches_nothing(tmp_path):
    (tmp_path / "rival.py").write_text(RIVAL)
    path = distribution(tmp_path, "rival", "1", "[vllm.platform_plugins]\nrival = rival:claim\n")
    assert run("python", "-c", OBSERVE, PYTHONPATH=path).stdout.endswith("Rival False False\n")
    doctor = run("hw-plugin", "doctor", PYTHONPATH=path).stdout
    assert "not active: the platform plugin 'rival' claims this machine" in doctor
    chosen = run("hw-plugin", "doctor", PYTHONPATH=path, VLLM_PLUGINS="hw_plugin").stdout
    assert "active: nothing else claims" in chosen


def test_it_stands_down_for_an_accelerator_unless_told_otherwise(tmp_path):
    (tmp_path / "libtpu.py").touch()  # All that vLLM looks for to find a TPU.
    doctor = run("hw-plugin", "doctor", PYTHONPATH=str(tmp_path)).stdout
    assert "not active: vLLM has a working tpu accelerator" in doctor
    forced = run("python", "-c", OBSERVE, PYTHONPATH=str(tmp_path), HW_PLUGIN="ON")
    assert "HwPlatform True" in forced.stdout


def test_off():
    assert run("python", "-c", OBSERVE, HW_PLUGIN="off").stdout.endswith("Platform False False\n")


@pytest.mark.full
def test_the_doctor_measures_a_folder(tmp_path):
    doctor = run("hw-plugin", "doctor", tiny.save(tmp_path, "llama"), "--skip-tokenizer-init")
    assert "LlamaForCausalLM will run" in doctor.stdout, doctor.stderr
