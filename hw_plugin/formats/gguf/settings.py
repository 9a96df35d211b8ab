"""The settings that all architectures have, and those that several share."""

from typing import Any

from hw_plugin.formats.gguf import rope
from hw_plugin.formats.gguf.container import File, refuse_file

Config = dict[str, Any]
_MOST_LAYERS = 1024
_SCORING = {1: "softmax", 2: "sigmoid"}


def layer_count(file: File) -> int:
    """Returns the number of layers, without the multi-token prediction layers at the end."""
    count, drafting = file.get(".block_count"), file.get(".nextn_predict_layers", 0)
    if not file.architecture.endswith("-assistant"):  # All of an assistant's layers count as such.
        count -= drafting
    if not 0 < count <= min(_MOST_LAYERS, len(file.tensors)):
        refuse_file(file.path, f"its header claims {count:,} layers", "Download it again")
    return count


def per_layer(file: File, key: str, *default: object) -> list[Any]:
    value, count = file.get(key, *default), layer_count(file)
    return value[:count] if isinstance(value, list) else [value] * count


def uniform(file: File, key: str, *default: object) -> Any:
    """Returns the value that all layers share, ignoring 0 (no such part), or refuses the file."""
    if len(values := set(per_layer(file, key, *default)) - {0}) > 1:
        cause = f"its {file.whole_key(key)} differs between layers"
        refuse_file(file.path, cause, "Use the original checkpoint")
    return values.pop() if values else 0


def layers_with(file: File, tensor: str) -> list[bool]:
    return [f"blk.{n}.{tensor}" in file.tensors for n in range(layer_count(file))]


def named(model_type: str, architecture: str) -> Config:
    return {"model_type": model_type, "architectures": [architecture]}


def present(file: File, **keys: str) -> Config:
    """Reads each setting from its GGUF key, and leaves out those that the file lacks."""
    return {name: file.get(key) for name, key in keys.items() if file.get(key, None) is not None}


def is_classifier(config: Config) -> bool:
    return config["architectures"][0].endswith("ForSequenceClassification")


def common_settings(file: File) -> Config:
    if "token_embd.weight" not in file.tensors and "fc.weight" in file.tensors:
        # A drafter may use its target's embeddings.
        vocabulary, width = len(file.get("tokenizer.ggml.tokens")), file.shape("fc.weight")[0]
    else:
        vocabulary, width = file.shape("token_embd.weight")
    heads = uniform(file, ".attention.head_count")
    if width != file.get(".embedding_length") or not 0 <= heads <= width:
        refuse_file(
            file.path, "its header's sizes are not those of its tensors", "Download it again"
        )
    mlp = file.first("ffn_down.weight")
    found = {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "num_hidden_layers": layer_count(file),
        "num_attention_heads": heads,
        "num_key_value_heads": max(per_layer(file, ".attention.head_count_kv", heads)),
        "head_dim": file.get(".attention.key_length", width // (heads or 1)),
        "intermediate_size": mlp[1] if mlp else max(per_layer(file, ".feed_forward_length", width)),
        "max_position_embeddings": file.get(".context_length"),
        "rope_parameters": rope.parameters(file),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "attention_bias": file.has("attn_q.bias") or file.has("attn_qkv.bias"),
        "bos_token_id": file.get("tokenizer.ggml.bos_token_id", None),
        "eos_token_id": file.get("tokenizer.ggml.eos_token_id", None),
        "pad_token_id": None,
    }
    if used := uniform(file, ".expert_used_count", 0):
        found["num_experts_per_tok"] = used
    return found | present(
        file,
        rms_norm_eps=".attention.layer_norm_rms_epsilon",
        layer_norm_eps=".attention.layer_norm_epsilon",
    )


def expert_sizes(file: File, count: str, size: str) -> Config:
    """Returns the experts' number and width under the names `count` and `size`, or {} if none."""
    shape = file.first("ffn_down_exps.weight")
    return {count: shape[0], size: shape[2]} if shape else {}


def routing(file: File, scoring: str) -> Config:
    """Returns DeepSeek-style routing settings. `scoring` is the default for the gating function."""
    sizes = expert_sizes(file, "n_routed_experts", "moe_intermediate_size")
    shared, is_routed = (
        file.first("ffn_down_shexp.weight"),
        layers_with(file, "ffn_gate_inp.weight"),
    )
    return sizes | {
        "first_k_dense_replace": [*is_routed, True].index(True),
        "n_shared_experts": shared[1] // sizes["moe_intermediate_size"] if shared else 0,
        "routed_scaling_factor": file.get(".expert_weights_scale", 0) or 1.0,
        "norm_topk_prob": file.get(".expert_weights_norm", False),
        "n_group": file.get(".expert_group_count", 0) or 1,
        "topk_group": file.get(".expert_group_used_count", 0) or 1,
        "scoring_func": (_SCORING | {0: scoring})[file.get(".expert_gating_func", 0)],
        "num_nextn_predict_layers": 0,
    }


def mlp_kinds(file: File) -> Config:
    is_routed = layers_with(file, "ffn_gate_inp.weight")
    return {"mlp_layer_types": ["sparse" if routed else "dense" for routed in is_routed]}


def partly_rotary(file: File, config: Config) -> Config:
    share = file.get(".rope.dimension_count", config["head_dim"]) / config["head_dim"]
    return {"rope_parameters": config["rope_parameters"] | {"partial_rotary_factor": share}}


def sliding_layers(file: File, period: int, window: int = 0) -> Config:
    """Returns the sliding-window settings. The last layer of each period has full attention.

    `period` and `window` are the defaults for a file that does not give them.
    """
    window = file.get(".attention.sliding_window", window)
    slides = file.get(".attention.sliding_window_pattern", period)
    if not isinstance(slides, list):
        slides = [not slides or (n + 1) % slides for n in range(layer_count(file))]
    kinds = ["sliding_attention" if window and slide else "full_attention" for slide in slides]
    return {"layer_types": kinds[: layer_count(file)], "sliding_window": window or None}


def two_ropes(file: File, full: Config, base: float = 10000.0) -> Config:
    """Returns RoPE settings by layer type. Sliding layers have their own base, and no scaling."""
    sliding = {"rope_type": "default", "rope_theta": file.get(".rope.freq_base_swa", base)}
    return {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}
