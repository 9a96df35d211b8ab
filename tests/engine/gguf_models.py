"""Tiny models of every architecture that a GGUF file may have, converted by llama.cpp."""

import itertools
import json
import re
import shutil

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm import EngineArgs

import hijacks
from hw_plugin.formats.gguf import engine_args
from tests.engine import llama_cpp, test_families, tiny, tiny_media
from tests.engine.families import FAMILIES, GROUPED, WINDOW, rope
from tests.engine.parity import engine

# Wide enough for the K types, whose blocks have 256 weights. llama.cpp's loader takes many ratios
# between sizes from the published models.
SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}
SIZES |= {"initializer_range": 0.06, "max_position_embeddings": 400}
ROUTED = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 256}
LOCAL = {"num_local_experts": 3, "num_experts_per_tok": 3}
DELTA = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "num_hidden_layers": 4}
DELTA |= {"layer_types": ["linear_attention"] * 3 + ["full_attention"]}
MROPE = rope(mrope_section=[12, 10, 10], mrope_interleaved=True, partial_rotary_factor=1.0)
HALF_MROPE = rope(mrope_section=[6, 5, 5], mrope_interleaved=True, partial_rotary_factor=0.5)
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 3.0}
LATENT = {"num_key_value_heads": 4, "n_routed_experts": 4, "n_group": 2, "topk_group": 1}
LATENT |= {"num_experts_per_tok": 2, "moe_intermediate_size": 256, "head_dim": 8}
LATENT |= {"qk_nope_head_dim": 32}
# llama.cpp assumes these of Gemma.
GEMMA3 = {"query_pre_attn_scalar": 64, "num_hidden_layers": 6, "layer_types": None}
GEMMA4 = {"global_head_dim": 128, "final_logit_softcapping": 30.0}
FACTORS = {"short_factor": [1.5] * 32, "long_factor": [1.5] * 32}
FOUR_LAYERS = {"num_hidden_layers": 4}
ALL_ROUTED = {"n_routed_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 256}
# llama.cpp assumes that ten layers are sparse, and that all after the twentieth share their KV.
GEMMA3N = {"num_hidden_layers": 22, "num_kv_shared_layers": 2, "num_key_value_heads": 1}
GEMMA3N |= {"activation_sparsity_pattern": [0.95] * 10 + [0.0] * 12, "sliding_window": 24}
GEMMA3N |= {"vocab_size_per_layer_input": 259, "num_attention_heads": 1, "initializer_range": 0.03}
# The converter reads these from published checkpoints. transformers no longer saves them.
PUBLISHED = {
    **{
        name: {"scoring_func": "sigmoid"}
        for name in ("deepseek_v3", "deepseek_v32", "glm4_moe_lite", "glm_moe_dsa")
    },
    "minimax_m2": {"rotary_dim": 32, "scoring_func": "sigmoid"},
    "exaone_moe": {"scoring_func": "sigmoid"},
    "afmoe": {"route_norm": True},
    "gpt2": {"n_ctx": 400},
    "bloom": {"seq_length": 400},
}
# What each family changes in its row of families.py.
CHANGES = {
    "llama": rope("llama3", original_max_position_embeddings=100, **LLAMA3),
    "mistral": {"sliding_window": None, "tie_word_embeddings": True},
    "ministral3": {"num_key_value_heads": 2}
    | rope(
        "yarn",
        factor=4.0,
        original_max_position_embeddings=100,
        mscale=1.0,
        mscale_all_dim=1.0,
        llama_4_scaling_beta=0.5,
    ),
    "mixtral": LOCAL,
    "qwen2": {},
    "qwen2_moe": ROUTED | {"shared_expert_intermediate_size": 256},
    "qwen3": {},
    "qwen3_moe": ROUTED,
    "qwen3_next": ROUTED | DELTA,
    "qwen3_5_text": DELTA | HALF_MROPE,
    "qwen3_5_moe_text": ROUTED | DELTA | HALF_MROPE,
    "gemma2": {"query_pre_attn_scalar": 64},
    "gemma3_text": GEMMA3,
    "gemma4_text": GEMMA4 | {"vocab_size_per_layer_input": 259},
    "gemma4_text-moe": GEMMA4
    | {"num_kv_shared_layers": 0}
    | {"num_experts": 3, "top_k_experts": 3, "moe_intermediate_size": 256},
    "phi": {"num_key_value_heads": 4, "intermediate_size": 1024},
    "phi3": {"num_key_value_heads": 2, "original_max_position_embeddings": 100}
    | rope("longrope", original_max_position_embeddings=100, **FACTORS),
    "phimoe": {"num_local_experts": 2} | rope(original_max_position_embeddings=400),
    "granite": {
        "attention_multiplier": 0.1,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.7,
        "logits_scaling": 2.0,
    },
    "granitemoe": LOCAL | {"attention_multiplier": 0.1},
    "granitemoehybrid": LOCAL
    | {"attention_multiplier": 0.1, "mamba_n_heads": 8, "position_embedding_type": "nope"},
    "gpt_oss": LOCAL | WINDOW | {"head_dim": 64},
    "deepseek_v2": LATENT | {"n_group": 1},  # llama.cpp ranks groups as V3 does.
    "deepseek_v3": LATENT,
    **dict.fromkeys(("deepseek_v32", "glm_moe_dsa"), LATENT | {"index_head_dim": 64}),
    "smollm3": GROUPED | FOUR_LAYERS,
    "gemma": GROUPED,
    "gemma3n_text": GEMMA3N,
    "glm4": GROUPED,
    "glm4_moe": ALL_ROUTED | {"n_group": 1, "topk_group": 1, "num_nextn_predict_layers": 0},
    "glm4_moe_lite": LATENT | {"n_group": 1, "num_experts_per_tok": 4},
    "minimax_m2": LOCAL | rope(partial_rotary_factor=0.5),
    "cohere": {},
    "cohere2": FOUR_LAYERS | {"layer_types": None},
    "ernie4_5": {},
    "ernie4_5_moe": {"moe_k": 3, "moe_num_experts": 3, "moe_intermediate_size": 256}
    | {"moe_num_shared_experts": 1, "intermediate_size": 512},
    "olmo": GROUPED | {"clip_qkv": 2.0},
    "olmo2": GROUPED,
    "olmo3": GROUPED | FOUR_LAYERS | {"sliding_window": 24},
    "olmoe": ROUTED | {"num_key_value_heads": 4},
    # llama.cpp assumes these of Llama 4.
    "llama4_text": FOUR_LAYERS
    | {"no_rope_layer_interval": 4, "attention_chunk_size": 8192, "floor_scale": 8192}
    | {"intermediate_size_mlp": 256, "interleave_moe_layer_step": 2},
    "apertus": {},
    "seed_oss": {"attention_bias": True},
    "exaone4": {"sliding_window": None, "layer_types": ["full_attention"] * 2},
    **dict.fromkeys(("exaone_moe", "afmoe"), ROUTED | FOUR_LAYERS | {"layer_types": None}),
    "hy_v3": ROUTED,
    "gpt2": {},
    "gpt_neox": {},
    "bloom": {},
    "lfm2": {"block_auto_adjust_ff_dim": False},
    "lfm2_moe": ROUTED,
    "nemotron_h": ALL_ROUTED
    | {"moe_shared_expert_intermediate_size": 256, "mamba_head_dim": 64}
    | {"num_hidden_layers": 4, "layers_block_type": ["mamba", "moe", "attention", "mamba"]},
    "nemotron_h-dense": FAMILIES["nemotron_h"].config
    | SIZES
    | {"num_hidden_layers": 3, "layers_block_type": ["mamba", "attention", "mlp"]}
    | {"mamba_head_dim": 64},
    "falcon_h1": {"mamba_d_ssm": 256, "ssm_multipliers": [1.0] * 5, "mamba_rms_norm": True}
    | {"mamba_norm_before_gate": False},
    "mamba2": {"intermediate_size": 512, "num_heads": 8, "head_dim": 64},
    "jamba": ROUTED,
    "gemma3": GEMMA3,
    "qwen2_5_vl": rope(mrope_section=[12, 10, 10]),
    "qwen3_vl": MROPE,
    "qwen3_5": DELTA | HALF_MROPE,
}
# conda-forge's llama.cpp cannot quantize these, or runs them without their indexer.
TOO_NEW = "deepseek_v32", "glm_moe_dsa", "hy_v3"
KNOWN = [name for name in CHANGES if name not in TOO_NEW]
# Keys that llama.cpp takes from the published models' sizes, or that its converter has dropped.
OVERRIDES = {
    "deepseek_v2": "deepseek2.attention.q_lora_rank=int:0",
    "mamba2": "mamba2.attention.head_count=int:8",
    "nemotron_h": "nemotron_h_moe.attention.layer_norm_rms_epsilon=float:1e-5",
    "nemotron_h-dense": "nemotron_h.attention.layer_norm_rms_epsilon=float:1e-5",
}


def overrides(name):
    return ["--override-kv", OVERRIDES[name]] if name in OVERRIDES else []


def has_tower(name):
    return name in FAMILIES and FAMILIES[name].kind == "vision"


def save(name, folder):
    changes = SIZES | CHANGES[name]
    if has_tower(name):
        tiny_media.vision_family(
            folder, name, **changes | {"vocab_size": 265 if name == "gemma3" else 320}
        )
        # Published checkpoints have these where the converter looks.
        config = json.loads((folder / "processor_config.json").read_text())
        images = config["image_processor"] | {"image_seq_length": 16}
        (folder / "preprocessor_config.json").write_text(json.dumps(images))
    else:
        tiny.save(folder, name, vocab_size=259, **changes)
        tiny_media.tokenizer("<|endoftext|>").save_pretrained(folder)
    config = (folder / "config.json").read_text().replace("PhimoeFor", "PhiMoEFor")
    if name == "granitemoehybrid":
        config = config.replace("linear_attention", "mamba").replace("full_attention", "attention")
    config = json.loads(config) | PUBLISHED.get(name, {})
    (folder / "config.json").write_text(json.dumps(config))
    if name == "gemma3n_text":  # Published ones have keys and values in layers that never use them.
        weights = load_file(file := folder / "model.safetensors")
        unused = {key: x for key, x in weights.items() if re.search(r"\.19\.self_attn\.[kv]_", key)}
        for n, (key, x) in itertools.product((20, 21), unused.items()):
            weights[key.replace(".19.", f".{n}.")] = x.clone()
        save_file(weights, file)
    test_families.rewrite(folder, test_families.weaken_experts)
    return folder


class Converted:
    """A tiny model, with a float32 file in which each weight is its own number."""

    def __init__(self, name, root):
        self.name, self.root, self.folder = name, root, save(name, root / "original")
        self.weights = load_file(self.folder / "model.safetensors")
        sizes = [weight.numel() for weight in self.weights.values()]
        assert sum(sizes) < 1 << 24
        self.flat = torch.cat([weight.flatten() for weight in self.weights.values()])
        self._write(root / "numbered", torch.arange(float(sum(sizes))))

    def _write(self, folder, flat):
        shutil.copytree(self.folder, folder)
        parts = flat.split([weight.numel() for weight in self.weights.values()])
        shaped = {
            n: part.view(x.shape).clone()
            for (n, x), part in zip(self.weights.items(), parts, strict=True)
        }
        save_file(shaped, folder / "model.safetensors")
        return folder

    def jobs(self):
        options = ["--no-mtp"] if self.name.startswith(("qwen3_5", "qwen3_next")) else []
        yield self.root / "numbered", self.root / "numbered.gguf", "--outtype", "f32", *options
        for kind in ("f32", "q8_0"):
            yield self.folder, self.root / f"{kind}.gguf", "--outtype", kind, *options
        if has_tower(self.name):
            yield self.folder, self.root / "mmproj-f32.gguf", "--outtype", "f32", "--mmproj"

    def floats_of(self, *files):
        """The checkpoint with the files' values, put back without any knowledge of their names."""
        numbers = {t.name: t.data for t in gguf.GGUFReader(self.root / "numbered.gguf").tensors}
        flat = self.flat.clone()
        for tensor in (tensor for file in files for tensor in gguf.GGUFReader(file).tensors):
            if tensor.tensor_type.name != "F32":
                values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
                flat[torch.tensor(numbers[tensor.name]).long().flatten()] = values.flatten()
        return self._write(files[0].with_suffix(".plain"), flat)


@pytest.fixture(scope="module")
def converted(request, tmp_path_factory):
    """All that the chosen tests need, at once, because the converter is slow to start."""
    chosen = (item for item in request.session.items if item.module is request.module)
    names = {
        getattr(item, "callspec", None) and item.callspec.params.get("name") for item in chosen
    }
    models = {
        name: Converted(name, tmp_path_factory.mktemp(name)) for name in names - {None} | {"llama"}
    }
    llama_cpp.convert(*(job for model in models.values() for job in model.jobs()))
    return models


def start(name, file, **options):
    hijacks.install()
    arguments = EngineArgs(str(file))
    engine_args.use_folders(arguments)
    tiny.import_architecture(arguments.model)
    if has_tower(name):
        options |= {"skip_tokenizer_init": False, "limit_mm_per_prompt": {"video": 0}}
    if name in ("qwen2_5_vl", "qwen3_vl", "qwen3_5"):  # As the tiny processors have it.
        options["mm_processor_kwargs"] = {
            "size": {"shortest_edge": 32 * 32, "longest_edge": 128 * 128}
        }
    return engine(
        file,
        **tiny.OPTIONS
        | {"max_model_len": 400, "max_num_batched_tokens": 400, "kv_cache_memory_bytes": 1 << 25}
        | options,
    )


def edited(source, out, keys=(), architecture=None, names=None, more=()):
    """A copy with other keys, where None removes one. A key with a leading dot is the model's.

    `names` gives each tensor's new name, and `more` are further tensors.
    """
    reader = gguf.GGUFReader(source)
    old = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(out, new := architecture or old)
    changed = {new + key if key[0] == "." else key: value for key, value in dict(keys).items()}
    for key, field in reader.fields.items():
        key = new + key.removeprefix(old) if key.startswith(f"{old}.") else key
        if not key.startswith(("GGUF.", "general.architecture")) and key not in changed:
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    for key, value in changed.items():
        if value is not None:
            is_count = type(value) is int
            kind = gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for tensor in reader.tensors:
        writer.add_tensor((names or str)(tensor.name), tensor.data, raw_dtype=tensor.tensor_type)
    for name, values in dict(more).items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return out
