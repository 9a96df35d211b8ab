"""A start that fails ends with its cause and remedy, and the doctor agrees with the server."""

import http.server
import json
import os
import signal
import socket
import subprocess
import threading

import psutil
import pytest
import transformers as hf

import hijacks
from hw_plugin_tools import forecast
from hw_plugin_tools.bench import server as real
from tests.engine import servers, tiny
from tests.engine.http import eventually
from tests.engine.parity import SMOL
from tests.engine.test_start_up import run

full = pytest.mark.full


def last_words(model, *flags, launch=servers.launch, **env):
    with launch(str(model), *flags, env=env) as server:
        eventually(lambda: server.process.poll() is not None, 300)
        log = server.log.read_text()
        assert server.process.poll() == 1, log
    assert "Traceback" not in log, log
    last = log.splitlines()[-1]
    assert len(last) < 500
    return last


@pytest.mark.parametrize("flags", [(), ("--api-server-count", "2")], ids=["one", "several"])
@pytest.mark.full
def test_a_port_in_use(flags):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        said = last_words(SMOL, "--port", str(port), *flags)
    assert f"127.0.0.1:{port}: Address already in use" in said
    assert "another --port" in said


def test_a_mistyped_folder(tmp_path):
    (tmp_path / "models/llama").mkdir(parents=True)
    assert f"Did you mean '{tmp_path}/models/llama'?" in last_words(tmp_path / "modls/llama")
    assert "has no config.json" in last_words(tmp_path / "models/llama")


class Hub(http.server.BaseHTTPRequestHandler):
    """Answers as the hub does. Of its one open repository, it has only a large config.json."""

    def do_HEAD(self):
        body = json.dumps({"model_type": "llama", "padding": "x" * (1 << 20)}).encode()
        status, code = (401, "GatedRepo") if "gated" in self.path else (401, "RepoNotFound")
        if "/open/" in self.path:
            status, code = (200, "") if "config.json" in self.path else (404, "EntryNotFound")
        body = body if status == 200 else b""
        self.send_response(status)
        headers = {"X-Error-Code": code, "X-Repo-Commit": "0" * 40, "ETag": "tag"}
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture
def hub(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as made:
        threading.Thread(target=made.serve_forever, daemon=True).start()
        # These are read on import, so the command runs whole.
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{made.server_port}", "HF_HOME": str(tmp_path)}
        yield env | {"launch": real.launch, "HF_HUB_OFFLINE": "0"}
        made.shutdown()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("someone/gated", "'someone/gated' is gated. Ask for access"),
        pytest.param("someone/typo", "no such repository that you may read", marks=full),
    ],
)
def test_a_repository_that_cannot_be_read(hub, name, message):
    assert message in last_words(name, **hub)


@full
def test_a_full_disk(hub, tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256k", "none", tmp_path]).returncode:
        pytest.skip("Mounting a small disk needs root.")
    try:
        assert last_words("open/model", **hub).startswith("A disk is full")
    finally:
        subprocess.run(["umount", tmp_path], check=True)


def saved(folder, kind, **options):
    kind(kind.config_class(**options)).save_pretrained(folder)
    return folder


def with_a_stray_weight(folder):
    model = hf.AutoModelForCausalLM.from_pretrained(tiny.save(folder, "llama"))
    model.model.extra = type(model.lm_head)(2, 2)
    model.save_pretrained(folder)
    return folder


T5 = {"vocab_size": 100, "d_model": 32, "d_ff": 32, "num_layers": 1, "num_heads": 2}
ENCODER = {"vocab_size": 100, "hidden_size": 48, "intermediate_size": 32, "num_hidden_layers": 1}
MODELS = {
    "unknown": (
        lambda folder: saved(folder, hf.DebertaForMaskedLM, **ENCODER),
        "cannot run the architecture 'DebertaForMaskedLM'",
    ),
    "t5": (
        lambda folder: saved(folder, hf.T5ForConditionalGeneration, **T5),
        "T5ForConditionalGeneration, which has an encoder and a decoder",
    ),
    "no-head": (
        lambda folder: saved(folder, hf.ElectraForMaskedLM, **ENCODER),
        "ElectraForMaskedLM as a generator, since it has no head for that. Pass --runner",
    ),
    "stray": (with_a_stray_weight, "it has weights for 'extra'"),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_that_cannot_run(name, tmp_path):
    make, message = MODELS[name]
    assert message in last_words(make(tmp_path), "--skip-tokenizer-init")


@pytest.mark.parametrize(
    "name", [name if name == "stray" else pytest.param(name, marks=full) for name in MODELS]
)
@pytest.mark.full
def test_the_doctor_agrees(name, tmp_path):
    make, message = MODELS[name]
    doctor = run("hw-plugin", "doctor", make(tmp_path), "--skip-tokenizer-init")
    assert doctor.returncode == 1
    assert message in doctor.stdout.partition("will not run")[2]


def test_xlm_roberta_without_a_head_is_an_embedder(tmp_path):
    hijacks.install()
    folder = saved(tmp_path, hf.XLMRobertaForMaskedLM, **ENCODER)
    config = forecast.configure(str(folder), ["--skip-tokenizer-init"])
    assert config.model_config.runner_type == "pooling"


@pytest.mark.full
def test_a_mistake_that_a_worker_of_several_meets(tmp_path):
    flags = "--skip-tokenizer-init", "--tensor-parallel-size", "2"
    assert "it has weights for 'extra'" in last_words(with_a_stray_weight(tmp_path), *flags)


@pytest.mark.full
def test_without_the_hijack_the_cause_is_not_last(tmp_path):
    env = {"HW_PLUGIN_HIJACK_START_UP_ERRORS": "0"}
    model = str(with_a_stray_weight(tmp_path))
    with servers.launch(model, "--skip-tokenizer-init", env=env) as server:
        eventually(lambda: server.process.poll() is not None, 300)
        assert "Engine core initialization failed" in server.log.read_text().splitlines()[-1]


def in_a_group(command, **options):
    def as_in_a_terminal():
        os.setsid()
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    return psutil.Popen(command, preexec_fn=as_in_a_terminal, **options)


@pytest.mark.parametrize(
    ("moment", "flags"),
    [
        ("vllm.config.model", ()),
        pytest.param("non-default args", (), marks=full),
        ("Initializing a V1 LLM engine", ()),
        pytest.param("Loading weights took", (), marks=full),
        pytest.param("Loading weights took", ("--tensor-parallel-size", "3"), marks=full),
        pytest.param("Started 2 API server", ("--api-server-count", "2"), marks=full),
    ],
)
@pytest.mark.full
def test_ctrl_c(moment, flags):
    env = {"PYTHONPROFILEIMPORTTIME": "1"} if "." in moment else {}
    with real.launch(SMOL, *flags, env=env, start=in_a_group) as server:
        eventually(lambda: moment in server.log.read_text(), 200)
        family = server.processes()
        os.killpg(server.process.pid, signal.SIGINT)
        status = server.process.wait(60)
        eventually(lambda: not any(map(is_alive, family)))
        log = server.log.read_text()
    assert "Traceback" not in log, log
    assert (status, log.splitlines()[-1]) == (1, "Stopped before the server was ready."), log


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


SLOW_EXIT = f"""
import time, weakref
# Made before the engine, it runs after the engine has been ended, which gives the alarm its time.
from vllm import LLM
from vllm.v1.engine.utils import CoreEngineProcManager as Manager

own = Manager.__init__

def init(self, *args, **kwargs):
    weakref.finalize(time, time.sleep, 3)
    own(self, *args, **kwargs)

Manager.__init__ = init
llm = LLM({SMOL!r})
"""


@full
@pytest.mark.parametrize(("switch", "alarms"), [("1", False), ("0", True)])
def test_a_script_that_ends_raises_no_alarm(switch, alarms):
    env = {"HW_PLUGIN_HIJACK_FALSE_ALARMS": switch, "HW_PLUGIN_HIJACK_START_UP_ERRORS": "0"}
    done = run("python", "-c", SLOW_EXIT, **env)
    assert done.returncode == 0
    assert ("exited unexpectedly" in done.stdout + done.stderr) == alarms
