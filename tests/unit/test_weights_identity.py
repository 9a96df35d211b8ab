import os
import random
import shutil

import pytest
from vllm import EngineArgs

from hw_plugin.connectors import weights_identity
from hw_plugin.connectors.encoder import entry
from tests.engine import tiny
from tests.unit.test_gguf import write


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"), "llama")


def config_of(folder, **options):
    return EngineArgs(str(folder), **tiny.OPTIONS | options).create_engine_config()


def keys_of(model, **options):
    """LMCache's, NIXL's and the encoder store's."""
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl import base_worker

    config = config_of(model, **options)
    nixl = base_worker.compute_nixl_compatibility_hash(config, "CUSTOM")
    return weights_identity.digest(config), nixl, entry.key_of(entry.deployment(config), "item")


def test_flags_that_change_the_weights_change_every_key(folder):
    flags = [{}, {"quantization": "hw_int8"}, {"quantization": "hw_int4"}, {"dtype": "auto"}]
    assert len({key for options in flags for key in keys_of(folder, **options)}) == 3 * len(flags)


def test_copies_agree(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copy)
    assert keys_of(copy)[0] == keys_of(folder)[0]


@pytest.mark.parametrize("kind", ["safetensors", "gguf"])
def test_any_byte_counts_whatever_the_files_time(tmp_path, monkeypatch, kind):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    if kind == "gguf":
        model = file = write(tmp_path / "model.gguf", context_length=tiny.LENGTH)
    else:
        model = tiny.save(tmp_path / "model", "llama", vocab_size=80_000)
        file = model / "model.safetensors"
    data, rng, keys = bytearray(file.read_bytes()), random.Random(0), set()
    for at in rng.sample(range(192 if kind == "gguf" else 40_000_000), 4):
        data[-1 - at] ^= 1
        file.write_bytes(data)
        os.utime(file, (0, 0))
        keys.update(keys_of(model))
    assert len(keys) == 3 * 4
