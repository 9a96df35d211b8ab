"""Shrinks every text architecture that both vLLM and transformers have, and judges it.

As a program, rewrites the table in docs/architectures.md, or the rows of the model types given.
"""

import copy
import json
import os
import re
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from vllm import ModelRegistry
from vllm.plugins import load_general_plugins

from hw_plugin.startup import mistakes
from tests import support
from tests.engine import parity, servers, test_families, tiny
from tests.engine.families import FAMILIES

PAGE = support.ROOT / "docs/architectures.md"
HEADER = "| Model type | Architecture | Verdict | Cause |\n|---|---|---|---|\n"
ALWAYS = {
    "vocab_size": 251,
    "hidden_size": 64,
    "num_hidden_layers": 4,  # One period of most patterns of layers.
    "num_attention_heads": 4,
    "max_position_embeddings": test_families.LENGTH,
    "initializer_range": 0.12,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
# What takes the place of a configuration's own number, where it has a larger one by such a name.
SMALLER = {
    r"(moe|expert|shared)\w*_(intermediate_size|ffn_hidden_size)|moe_ffn_dim": 32,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size)\w*|n_inner": 96,
    r"num_experts_per_tok\w*|moe_k|moe_top_?k|top_k_experts": 2,
    r"(num_local|num|n_routed|moe_num)_experts": 8,
    r"n_group|num_expert_groups": 2,
    r"topk_group|num_limited_groups|first_k_dense_replace|num_dense_layers": 1,
    r"(kv|q)_lora_rank": 32,
    r"qk_rope_head_dim|rotary_dim": 8,
    r"(qk_nope_|v_|linear_key_|linear_value_|index_)?head_dim|kv_channels": 16,
    r"linear_num_(key|value)_heads": 4,
    r"sliding_window|window_size": 24,
    r"index_topk": 100,
}
# What a model type needs besides, to be a whole model at that size.
OWN = {
    # vLLM's window is one token longer than transformers', so here it holds the whole text.
    "cohere2_moe": {"sliding_window": 399},
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "ergo": {"hidden_size": 512},  # vLLM takes its heads to have 128 channels.
    "qwen4_exp_text": {"ngram_vocab_size_base": 1000, "split_ngram_parts": 1, "hc_lowrank": 16}
    | {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 64, "indexer_compress_ratio": 4, "output_gate_type": "sigmoid"},
    "falcon": {"ffn_hidden_size": 256},  # vLLM takes it to be four times the width.
    "gemma3n_text": {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": 251}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2, "intermediate_size": 96}
    | {"hidden_size_per_layer_input": 8, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gpt_bigcode": {"num_key_value_heads": 1},
    "hrm_text": {"num_hidden_layers": 1, "L_cycles": 2},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16, "num_experts": 8, "moe_topk": 2},
    "nemotron": {"num_key_value_heads": 2},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
}
# transformers runs these as another family, and would save them under that one's name.
PUBLISHED_AS = {"param2moe": "Param2MoEForCausalLM", "sarvam_moe": "SarvamMoEForCausalLM"}


def all_of():
    """Returns the architecture of each model type."""
    load_general_plugins()  # The plugin adds some of its own.
    known = set(ModelRegistry.get_supported_archs())
    found = {}
    for kind, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items():
        default = AutoConfig.for_model(kind) if name in known else None
        if default and default.get_text_config() is default:
            found[kind] = PUBLISHED_AS.get(kind, name)
    return found


def shrunk(kind):
    default, changes = AutoConfig.for_model(kind).to_dict(), dict(ALWAYS)
    for name, value in default.items():
        small = next((n for names, n in SMALLER.items() if re.fullmatch(names, name)), None)
        if small and type(value) is int:
            changes[name] = min(value, small)
    if shared := default.get("num_key_value_heads"):
        changes["num_key_value_heads"] = 4 if shared == default.get("num_attention_heads") else 2
    if "qk_rope_head_dim" in default and "head_dim" in changes:
        changes["head_dim"] = changes["qk_rope_head_dim"]
    return AutoConfig.for_model(kind, **copy.deepcopy(changes | OWN.get(kind, {})))


def save(kind, folder):
    if kind in FAMILIES:
        return test_families.save(kind, folder)
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(shrunk(kind)).num_parameters()
    assert size < 1e8, f"{kind} still has {size:,} weights"
    torch.manual_seed(0)
    tiny.randomize(AutoModelForCausalLM.from_config(shrunk(kind))).save_pretrained(folder)
    if kind in PUBLISHED_AS:
        config = json.loads((folder / "config.json").read_text())
        config["architectures"] = [PUBLISHED_AS[kind]]
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def _run(folder):
    try:
        with test_families.start(
            "llama", folder, language_model_only=True, tokenizer_mode="hf", scheduler_cls=None
        ) as llm:
            outputs = test_families.run(llm, test_families.requests_for("llama"))
            parity.assert_parity(llm, outputs)
            breaks, steps = sorted({*parity.graph_breaks(llm)}), parity.graph_steps(llm)
    except ValueError as error:
        if not (
            refusal := re.search(
                r"vllm-hw-plugin cannot run (.*?)(, which fails|\. )",
                mistakes.explain(error, str(folder)) or str(error),
            )
        ):
            raise
        traceback.print_exc()
        return "refused", refusal[1][0].upper() + refusal[1][1:]
    if steps["eager"] > 1:  # The first is the warm-up.
        return "slow", "It runs with no graph"
    return ("slow", f"Its graph stops for {', '.join(breaks)}") if breaks else ("right", "")


def _judge(kind, folder):
    # In this process, a refusal arrives as itself.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    (folder / "verdict").write_text(json.dumps(_run(save(kind, folder / kind))))


def judge(kind, folder):
    """Returns a verdict and its cause. Raises if the model gives wrong answers, or crashes."""
    servers.run_apart(_judge, kind, folder)
    return json.loads((folder / "verdict").read_text())


def documented():
    """Returns each row of the manual's table, by its model type."""
    lines = PAGE.read_text().partition(HEADER)[2].splitlines()
    rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines)
    return {kind: rest for kind, *rest in rows}


def main(kinds):
    known = all_of()

    def row(kind):
        with tempfile.TemporaryDirectory() as folder:
            return kind, [known[kind], *judge(kind, Path(folder))]

    with ThreadPoolExecutor(2) as pool:
        rows = (documented() if kinds else {}) | dict(pool.map(row, kinds or known))
    lines = (f"| `{kind}` | {' | '.join(rows[kind])} |\n" for kind in sorted(rows))
    PAGE.write_text(PAGE.read_text().partition(HEADER)[0] + HEADER + "".join(lines))


if __name__ == "__main__":
    import tests.conftest  # noqa: F401
    from tests.engine import architectures  # By its own name, for the processes that it starts.

    architectures.main(sys.argv[1:])
