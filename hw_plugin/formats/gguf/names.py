"""Tables that give a GGUF file's tensors the names that they have in transformers.

A key is a whole name, or all of it but `.weight` or `.bias`. A star in a value stands for the
number of each matrix in a stack.
"""

from collections.abc import Mapping

from hw_plugin.formats.gguf.container import File, refuse_file


def table(pairs: str) -> dict[str, str]:
    return dict(pair.split("=") for pair in pairs.split())


def under(module: str, names: dict[str, str]) -> dict[str, str]:
    """Returns `names` with the first component of each path replaced by `module`."""
    return {name: f"{module}.{path.partition('.')[2]}" for name, path in names.items()}


USUAL = table(
    "blk=model.layers token_embd=model.embed_tokens output_norm=model.norm output=lm_head "
    "attn_norm=input_layernorm ffn_norm=post_attention_layernorm "
    "post_attention_norm=post_attention_layernorm attn_output=self_attn.o_proj "
    "attn_q=self_attn.q_proj attn_k=self_attn.k_proj attn_v=self_attn.v_proj "
    "attn_q_norm=self_attn.q_norm attn_k_norm=self_attn.k_norm "
    "ffn_gate=mlp.gate_proj ffn_up=mlp.up_proj ffn_down=mlp.down_proj ffn_gate_inp=mlp.gate "
    "ffn_gate_exps=mlp.experts.*.gate_proj ffn_up_exps=mlp.experts.*.up_proj "
    "ffn_down_exps=mlp.experts.*.down_proj"
)
MIXTRAL = table(
    "ffn_gate_inp=block_sparse_moe.gate ffn_gate_exps=block_sparse_moe.experts.*.w1 "
    "ffn_down_exps=block_sparse_moe.experts.*.w2 ffn_up_exps=block_sparse_moe.experts.*.w3"
)
SHARED_EXPERTS = table(
    "exp_probs_b.bias=mlp.gate.e_score_correction_bias ffn_gate_shexp=mlp.shared_experts.gate_proj "
    "ffn_up_shexp=mlp.shared_experts.up_proj ffn_down_shexp=mlp.shared_experts.down_proj"
)
ATTENTION = {name: path for name, path in USUAL.items() if path.startswith("self_attn.")}
MLP = {name: path for name, path in (USUAL | SHARED_EXPERTS).items() if path.startswith("mlp.")}
FEED_FORWARD = under("feed_forward", MLP)
# How the names begin of the tensors that Ollama keeps beside the text model's.
NOT_TEXT = "v.", "mm.", "a.", "mtp.", "model.vision_tower."
# The token that each row of a drafter's LM head stands for. It holds integers, and no weights.
VOCABULARY_MAP = "d2t"


def renamed(file: File, name: str, names: Mapping[str, str]) -> str:
    stem, _, kind = name.rpartition(".")
    if name not in names and not (stem in names and kind in ("weight", "bias")):
        refuse_file(file.path, f"its tensor {name} is unknown", "Use the original checkpoint")
    return names.get(name) or f"{names[stem]}.{kind}"
