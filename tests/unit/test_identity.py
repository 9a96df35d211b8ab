"""What may and may not be shared, by real configurations and with no engine."""

import dataclasses
import hashlib
import json
import multiprocessing
import os
import random
import shutil
import sys
import types
from pathlib import Path

import pytest
from blake3 import blake3
from vllm import EngineArgs
from vllm import config as vllm_configs

from hw_plugin.connectors import identity, identity_fields, weights_identity
from hw_plugin.connectors.identity_fields import Reach
from hw_plugin.features.encoder import entry
from tests.engine import tiny, tiny_media, vision
from tests.unit.test_gguf import write

ALL = {"prompt cache", "lmcache", "nixl", "encoder"}
KV = ALL - {"encoder"}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "original_max_position_embeddings": 80,
    "short_factor": [1.0] * 6,
    "long_factor": [2.0] * 6,
}
NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny.import_architecture(made := tiny.save(tmp_path_factory.mktemp("model"), "llama"))
    return made


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    tiny_media.llava(made := tmp_path_factory.mktemp("llava"))
    tiny.import_architecture(made)
    return made


def config_of(folder, **options):
    return EngineArgs(str(folder), **tiny.OPTIONS | options).create_engine_config()


def keys(config):
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl import base_worker

    return {
        "prompt cache": identity.of(config).digest(Reach.BITS),
        "lmcache": identity.of(config).digest(Reach.KV),
        "nixl": base_worker.compute_nixl_compatibility_hash(config, "CUSTOM"),
        "encoder": entry.key_of(entry.deployment(config), "item"),
    }


def differing(one, other):
    """The caches in which these two configurations share nothing."""
    one, other = keys(one), keys(other)
    return {name for name in one if one[name] != other[name]}


def config_with(model, folder, section=None, **changes):
    """A folder for --hf-config-path."""
    config = json.loads((model / "config.json").read_text())
    (config[section] if section else config).update(changes)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"quantization": "hw_int8"}, ALL),
        ({"dtype": "auto"}, ALL),
        ({"load_format": "dummy"}, ALL),
        ({"hf_overrides": {"vision_feature_layer": -1}}, ALL),
        ({"mm_processor_kwargs": {"do_normalize": False}}, ALL),
        ({"media_io_kwargs": {"image": {"rgba_background_color": [0, 0, 0]}}}, ALL),
        pytest.param({"model_impl": "transformers"}, ALL, marks=pytest.mark.full),
        ({"kv_cache_dtype": "fp8"}, KV),
        ({"enable_lora": True, "lora_target_modules": ["o_proj"]}, KV),
        ({"tensor_parallel_size": 2}, {"prompt cache"}),
        ({"max_model_len": 99, "max_num_seqs": 3, "seed": 5, "enforce_eager": True}, set()),
        ({"load_format": "safetensors", "served_model_name": "other", "block_size": 32}, set()),
        ({"enable_lora": True, "enable_prefix_caching": False, "trust_remote_code": True}, set()),
        ({"kv_transfer_config": vllm_configs.KVTransferConfig(**NIXL)}, set()),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_what_each_flag_keeps_apart(llava, options, expected):
    base = {"skip_tokenizer_init": False}
    assert differing(config_of(llava, **base), config_of(llava, **base | options)) == expected


def test_longrope_shares_only_on_one_side_of_the_trained_length(tmp_path):
    model = tiny.save(tmp_path, "llama", rope_parameters=LONGROPE)
    short, trained, longer, long = (config_of(model, max_model_len=n) for n in (40, 80, 81, 160))
    assert differing(trained, longer) == KV
    assert differing(short, trained) == differing(longer, long) == set()


def test_a_towers_own_rotation_and_a_very_long_context_keep_nothing_apart(tmp_path):
    tiny_media.vision_family(tmp_path, "qwen2_5_vl", max_position_embeddings=1 << 19)
    short, long = (config_of(tmp_path, max_model_len=n) for n in (160, 1 << 19))
    assert not differing(short, long)


def test_random_weights_are_the_same_under_any_seed(folder):
    assert not differing(*(config_of(folder, load_format="dummy", seed=n) for n in (1, 2)))


def test_a_configuration_from_elsewhere_counts_by_what_it_holds(llava, tmp_path):
    def differing_with(name, *section, **changes):
        path = config_with(llava, tmp_path / name, *section, **changes)
        return differing(config_of(llava), config_of(llava, hf_config_path=path))

    assert differing_with("same") == set()
    rope = {"rope_type": "default", "rope_theta": 123.0}
    assert differing_with("rope", "text_config", rope_parameters=rope) == KV
    assert differing_with("tower", "vision_config", layer_norm_eps=0.1) == ALL


def test_a_function_that_overrides_counts_by_what_it_does(llava):
    def with_layer(layer):
        def override(config):
            config.vision_feature_layer = layer
            return config

        return config_of(llava, hf_overrides=override)

    assert differing(with_layer(-1), with_layer(-2)) == ALL
    assert differing(with_layer(-1), with_layer(-1)) == set()


def test_a_load_format_counts_if_it_reads_other_files(folder, tmp_path):
    both = shutil.copytree(folder, tmp_path / "both")
    (both / "model.pt").write_bytes(b"other weights")
    assert differing(config_of(both), config_of(both, load_format="pt")) == ALL


def test_copies_agree(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copy)
    # The other two have the model's name in their own keys.
    assert differing(config_of(copy), config_of(folder)) == {"nixl", "encoder"}


@pytest.mark.parametrize("kind", ["safetensors", "gguf"])
def test_any_byte_counts_whatever_the_files_time(tmp_path, monkeypatch, kind):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    if kind == "gguf":
        model = file = write(tmp_path / "model.gguf", context_length=tiny.LENGTH)
    else:
        model = tiny.save(tmp_path / "model", "llama", vocab_size=80_000)
        file = model / "model.safetensors"
    data, rng, found = bytearray(file.read_bytes()), random.Random(0), set()
    for at in rng.sample(range(192 if kind == "gguf" else 40_000_000), 4):
        data[-1 - at] ^= 1
        file.write_bytes(data)
        os.utime(file, (0, 0))
        found.update(keys(config_of(model)).values())
    assert len(found) == len(ALL) * 4


def test_a_process_that_has_read_a_checkpoint_can_fork_one_that_does(tmp_path):
    (file := tmp_path / "model.bin").write_bytes(bytes(1 << 22))
    digest = weights_identity.of_files([file])
    with multiprocessing.get_context("fork").Pool(1) as child:
        assert child.apply_async(weights_identity.of_files, [[file]]).get(60) == digest


def test_a_model_from_modelscope_is_known_by_its_files(folder, tmp_path, monkeypatch):
    config = config_of(folder)
    keys(config)  # vLLM's modules look for the real package as they are imported.
    config.model_config.model = "someone/model"
    hub = types.ModuleType("modelscope.hub.snapshot_download")
    monkeypatch.setitem(sys.modules, hub.__name__, hub)
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "1")

    def keys_if_it_gives(downloaded):
        hub.snapshot_download = lambda **_: str(downloaded)
        return {*keys(config).values()}

    first = keys_if_it_gives(folder)
    assert not first & keys_if_it_gives(tiny.save(tmp_path, "llama", initializer_range=0.2))
    assert first == keys_if_it_gives(folder)


@pytest.mark.parametrize(
    ("section", "field", "value"),
    [
        ("model_config", "model", "someone/not-in-the-cache"),
        ("model_config", "model_weights", "s3://bucket/model"),
        ("load_config", "load_format", "tensorizer"),
    ],
)
def test_weights_that_cannot_be_identified_share_nothing(folder, section, field, value):
    setattr(getattr(config := config_of(folder), section), field, value)
    assert differing(config, config) == ALL


def test_nixl_is_refused_where_no_handshake_could_succeed(folder):
    transfer = vllm_configs.KVTransferConfig(**NIXL)
    with pytest.raises(ValueError, match="no peer can compare, as --load-format npcache"):
        config_of(folder, load_format="npcache", kv_transfer_config=transfer)


def test_weights_that_change_as_they_load_share_nothing(folder, tmp_path):
    model = shutil.copytree(folder, tmp_path / "model")
    config = config_of(model, kv_transfer_config=vllm_configs.KVTransferConfig(**NIXL))
    with identity.loading(types.SimpleNamespace(vllm_config=config, model=None)):
        tiny.save(model, "llama", initializer_range=0.2)
    assert differing(config, config_of(model)) == ALL


def test_a_field_that_nobody_has_listed_counts(folder):
    @dataclasses.dataclass
    class Later(vllm_configs.LoadConfig):
        novelty: bool = True

    usual, later = config_of(folder), config_of(folder)
    later.load_config = Later()
    assert differing(usual, later) == set()
    later.load_config.novelty = False
    assert differing(usual, later) == ALL


def field_paths():
    top = vllm_configs.VllmConfig
    sections = {"model_config.multimodal_config": vllm_configs.MultiModalConfig, "": top}
    for field in dataclasses.fields(top):
        kinds = filter(dataclasses.is_dataclass, getattr(field.type, "__args__", [field.type]))
        sections |= dict.fromkeys([field.name], kind) if (kind := next(kinds, None)) else {}
    assert sections.keys() >= identity_fields.SECTIONS
    return {
        f"{section}.{field.name}".lstrip(".")
        for section, kind in sections.items()
        for field in dataclasses.fields(kind)
    }


def test_every_field_of_vllms_has_been_reviewed():
    text = Path(__file__).with_name("reviewed_fields.txt").read_text()
    rows = (row.partition(":") for row in text.split("\n\n")[1:])
    reviewed = {f"{s}.{n}".removeprefix("VllmConfig.") for s, _, ns in rows for n in ns.split()}
    assert not field_paths() - reviewed - identity_fields.LISTED.keys()


def as_first_released(model, revision, **more):
    """An encoder store's key, built from the manual with none of our code."""
    deployment = {"model": str(model), "revision": revision, "dtype": "float32"} | more
    text = json.dumps([deployment, "item"], sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def encoder_key(model, **options):
    config = config_of(model, skip_tokenizer_init=False, **options)
    return entry.key_of(entry.deployment(config), "item")


def test_a_local_models_stored_encoder_outputs_keep_their_keys(llava):
    digest = blake3()
    for file in sorted(llava.iterdir()):
        if file.suffix in (".json", ".safetensors"):
            digest.update(f"{file.name} {file.stat().st_size}".encode() + file.read_bytes())
    named = {
        "quantization": "hw_int8",
        "hf_overrides": {"vision_feature_layer": -1},
        "mm_processor_kwargs": {"do_normalize": False},
        "media_io_kwargs": {"video": {"num_frames": 3}},
    }
    producer = vllm_configs.ECTransferConfig(**vision.store("ec_producer", llava / "store"))
    for options, written in (
        ({}, {}),
        (named, named),
        ({"dtype": "auto"}, {"float16_weights": True}),
        ({"load_format": "dummy", "seed": 3}, {"random_weights": True}),
        ({"ec_transfer_config": producer, "mm_processor_kwargs": {}}, {}),
        ({"tensor_parallel_size": 2, "kv_cache_dtype": "fp8", "hf_config_path": str(llava)}, {}),
    ):
        expected = as_first_released(llava, digest.hexdigest(16), **written)
        assert encoder_key(llava, **options) == expected, options


def test_a_hub_models_stored_encoder_outputs_keep_their_keys():
    from huggingface_hub import try_to_load_from_cache

    commit = Path(try_to_load_from_cache(vision.MODEL, "config.json")).parent.name
    expected = as_first_released(vision.MODEL, commit)
    assert encoder_key(vision.MODEL, max_model_len=2048, max_num_batched_tokens=2048) == expected
