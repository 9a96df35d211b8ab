"""A file in Ollama's layout is the same model as the one that llama.cpp's converter writes."""

import json
import re
from functools import reduce
from pathlib import Path

import pytest
import torch

from hw_plugin.formats.gguf import model_files
from tests.engine import gguf_models, ollama, test_gguf
from tests.engine.gguf_models import edited, start

converted = gguf_models.converted
NO_NAMES = {"tokenizer.ggml.pre": None, "general.name": None}
SIGLIP = (
    r"^(model.)?vision_tower(.vision_model)?(.embeddings)?=v encoder.layers=blk "
    r"self_attn.out_proj=attn_output self_attn.([qkv])_proj=attn_\1 "
    r"^(model.)?multi_modal_projector=mm projection_weight=projection.weight"
)
QWEN = r"^(model.)?visual=v blocks=blk attn.proj=attn_out attn.qkv=attn_qkv mlp.(\w+)_proj=ffn_\1"


def renamed(name, pairs):
    return reduce(lambda text, pair: re.sub(*pair.split("="), text), pairs.split(), name)


def tower_of(model, pairs):
    """From the checkpoint, under the names that Ollama gave them."""
    found = {renamed(name, pairs): x.clone() for name, x in model.weights.items()}
    found = {name: x for name, x in found.items() if name.startswith(("v.", "mm."))}
    for name in [name for name in found if "attn_qkv" in name]:
        found |= zip((name.replace("qkv", x) for x in "qkv"), found.pop(name).chunk(3), strict=True)
    return found


def vision_keys(model, **names):
    config = json.loads((model.folder / "config.json").read_text())["vision_config"]
    return {f".vision.{key.replace('__', '.')}": config[name] for key, name in names.items()}


def gemma3(model):
    tower = tower_of(model, SIGLIP)
    tower["mm.mm_soft_emb_norm.weight"] += 1
    keys = vision_keys(
        model,
        block_count="num_hidden_layers",
        embedding_length="hidden_size",
        attention__head_count="num_attention_heads",
        image_size="image_size",
        patch_size="patch_size",
    )
    config = json.loads((model.folder / "config.json").read_text())
    keys |= {".mm.tokens_per_image": config["mm_tokens_per_image"]}
    keys |= dict.fromkeys((".rope.freq_base", ".rope.freq_base_swa"))
    keys |= {".rope.global.freq_base": 1e6, ".rope.local.freq_base": 1e4}
    return {"keys": keys | {".attention.layer_norm_rms_epsilon": None}, "more": tower}


def qwen_vision(model, **more):
    sizes = {"block_count": "depth", "embedding_length": "hidden_size", "patch_size": "patch_size"}
    return vision_keys(model, attention__head_count="num_heads", **sizes | more) | NO_NAMES


def qwen25vl(model):
    tower = tower_of(model, rf"{QWEN} norm([12])=ln\1")
    for n, frame in enumerate(tower.pop("v.patch_embed.proj.weight").unbind(2)):
        tower[f"v.patch_embd_{n}.weight"] = frame
    same = {name: name for name in ("fullatt_block_indexes", "window_size")}
    keys = {".rope.dimension_sections": None, ".rope.mrope_section": [12, 10, 10]}
    return {"architecture": "qwen25vl", "keys": keys | qwen_vision(model, **same), "more": tower}


def qwen3vl(model):
    tower = tower_of(model, f"{QWEN} patch_embed.proj=patch_embed merger_list=merger")
    tower["v.patch_embed.weight"] = tower["v.patch_embed.weight"].flatten(0, 1)
    keys = qwen_vision(model, deepstack_visual_indexes="deepstack_visual_indexes")
    return {"keys": keys, "more": tower}


def qwen35(model):
    keys = {".ssm.v_head_reordered": True, ".rope.mrope_interleaved": True} | NO_NAMES
    more = {"mtp.fc.weight": torch.ones(2, 2), "a.blk.0.ln1.weight": torch.ones(2)}
    return {"keys": keys, "names": lambda name: renamed(name, "ssm_dt.bias=ssm_dt"), "more": more}


def gptoss(model):
    pairs = "attn_output=attn_out attn_sinks.weight=attn_sinks post_attention_norm=ffn_norm"
    keys = {".rope.scaling.type": None} | NO_NAMES
    return {"architecture": "gptoss", "keys": keys, "names": lambda name: renamed(name, pairs)}


LAYOUTS = {
    "gemma3": gemma3,
    "qwen2_5_vl": qwen25vl,
    "qwen3_vl": qwen3vl,
    "qwen3_5_moe_text": qwen35,
    "gpt_oss": gptoss,
    "glm4_moe_lite": lambda model: {"architecture": "glm4moelite", "keys": NO_NAMES},
}


@pytest.fixture
def pulled(converted, name, tmp_path, monkeypatch):
    changes = LAYOUTS[name](converted[name])
    more = {key: x.contiguous().numpy() for key, x in changes.pop("more", {}).items()}
    file = edited(converted[name].root / "f32.gguf", tmp_path / "blob", **changes, more=more)
    ollama.add(tmp_path, "registry.ollama.ai/library/tiny/latest", model=file.read_bytes())
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    return "ollama:tiny"


def opened(name):
    config = json.loads(Path(model_files.folder_for(str(name)), "config.json").read_text())
    weights = model_files.weights(config.pop("quantization_config"))
    return config, {name: weight + 0 for name, weight in weights}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n == "gemma3" else pytest.mark.full) for n in LAYOUTS]
)
def test_it_has_the_same_configuration_and_weights(converted, name, pulled):
    (config, weights), (expected_config, expected) = map(
        opened, (pulled, converted[name].root / "f32.gguf")
    )
    for each in (config, expected_config):  # llama.cpp's converter drops the tiny model's own.
        each.get("vision_config", {}).pop("window_size", None)
    assert config | {"dtype": None} == expected_config | {"dtype": None}
    torch.testing.assert_close(weights, expected, rtol=1e-3, atol=1e-6)  # One is F16.


@pytest.mark.full
@pytest.mark.parametrize("name", ["gemma3", "qwen2_5_vl", "qwen3_vl"])
def test_it_takes_images(converted, name, pulled):
    with start(name, pulled) as llm:
        test_gguf.check(llm, name, converted[name].folder)
