"""Settings that a kind of model needs here, in place of those that vLLM chose for a GPU."""

import math
from typing import Any

from vllm.logger import init_logger

from hw_plugin.config.model import fill_in, has_eight_bits, is_recurrent
from hw_plugin.config.vllm_types import ModelConfig, VllmConfig
from hw_plugin.connectors.feature import has_peers
from hw_plugin.formats.checkpoints.readers import stored_scheme

logger = init_logger("vllm.hw_plugin")


def _keep_states_exact(config: VllmConfig) -> None:
    """Keeps recurrent states in float32, since rounding would make answers depend on chunking."""
    cache = config.cache_config
    if {cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype} - {"auto", "float32"}:
        logger.warning_once(
            "A narrower type for the recurrent state is ignored: it is always kept in float32."
        )
    cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype = "auto", "float32"


def _keep_a_state_where_prompts_end(config: VllmConfig) -> None:
    """Caches a state near a prompt's end, so the next turn need not redo hundreds of tokens."""
    model, cache = config.model_config, config.cache_config
    # vLLM cannot do so beside a window, and it is untried with its own drafts and other connectors.
    applies = model.is_hybrid and cache.enable_prefix_caching and not model.get_sliding_window()
    drafts = config.speculative_config or stored_scheme(model).get("drafter")
    if applies and not (cache.prefix_match_unit or drafts or has_peers(config)):
        cache.prefix_match_unit = math.gcd(cache.block_size, cache.mamba_block_size or 0, 32)


def _mimo_settings(text: Any) -> dict[str, object]:
    # transformers takes a published window to come on top of the token itself, and vLLM does not.
    text.sliding_window_size = text.sliding_window
    full, sliding = (text.rope_parameters[f"{kind}_attention"] for kind in ("full", "sliding"))
    return {
        "hybrid_layer_pattern": [int(kind == "sliding_attention") for kind in text.layer_types],
        "moe_layer_freq": [int(kind == "sparse") for kind in text.mlp_layer_types],
        "layernorm_epsilon": text.rms_norm_eps,
        "rope_theta": full["rope_theta"],
        "partial_rotary_factor": full["partial_rotary_factor"],
        "swa_rope_theta": sliding["rope_theta"],
        "swa_num_attention_heads": text.num_attention_heads,
        "swa_num_key_value_heads": 2 * text.num_key_value_heads,
        "swa_head_dim": text.head_dim,
        "swa_v_head_dim": text.v_head_dim,
        "add_swa_attention_sink_bias": True,
    }


def _implied_settings(text: Any) -> dict[str, object]:
    """Returns the settings that vLLM needs in config.json, but transformers does not save."""
    biased_routing: dict[str, object] = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    if text.model_type in ("deepseek_v3", "deepseek_v32", "glm4_moe_lite", "sarvam_mla"):
        return biased_routing
    if text.model_type == "glm_moe_dsa":
        # A published configuration may have this as null, and transformers has resolved it.
        text.index_topk_pattern = "".join(kind[0].upper() for kind in text.indexer_types)
        return biased_routing | {"indexer_rope_interleave": True}
    if text.model_type == "mimo_v2_flash" and "full_attention" in text.rope_parameters:
        return _mimo_settings(text)
    if text.model_type == "minimax_m2":
        rotary = int(text.head_dim * text.rope_parameters.get("partial_rotary_factor", 1))
        return {"use_routing_bias": True, "scoring_func": "sigmoid", "rotary_dim": rotary}
    if text.model_type in ("lfm2", "lfm2_moe"):
        return dict.fromkeys(("block_dim", "conv_dim"), text.hidden_size)
    if text.model_type == "distilbert":
        sizes = {"intermediate_size": text.hidden_dim, "hidden_act": text.activation}
        return sizes | {"layer_norm_eps": 1e-12}
    return {}


def _keep_within_positions(model: ModelConfig) -> None:
    """Lowers max_model_len for models whose positions start just after the padding token."""
    text = model.hf_text_config
    is_table = getattr(text, "position_embedding_type", "absolute") == "absolute"
    if is_table and text.model_type in ("roberta", "xlm-roberta", "camembert", "mpnet"):
        usable = text.max_position_embeddings - text.pad_token_id - 1
        model.max_model_len = min(model.max_model_len, usable)


def apply(config: VllmConfig) -> None:
    model, attention = config.model_config, config.attention_config
    if model is None:
        return
    implied, spec = _implied_settings(model.hf_text_config), config.speculative_config
    fill_in(model.hf_text_config, implied)
    _keep_within_positions(model)
    if spec and spec.method == "draft_model":
        draft = spec.draft_model_config.hf_text_config
        fill_in(draft, _implied_settings(draft))
    if model.hf_text_config.model_type == "llama4_text":
        # vLLM would ignore the checkpoint, and scale queries only if --max-model-len is large.
        tuning = bool(model.hf_text_config.attn_temperature_tuning)
        model.override_generation_config.setdefault("attn_temperature_tuning", tuning)
    if has_eight_bits(config) and config.cache_config.cache_dtype.startswith("fp8"):
        logger.info_once(
            "On a CPU the 8-bit KV cache holds int8, with a scale for each token and head."
        )
    if is_recurrent(model):
        _keep_states_exact(config)
        _keep_a_state_where_prompts_end(config)
    if model.is_mm_prefix_lm and model.is_multimodal_model:
        # An image's tokens see one another, so they must all be in one step.
        config.scheduler_config.disable_chunked_mm_input = True
    # vLLM picks this for Gemma 4, whose two head sizes its other GPU backends cannot mix.
    picked = attention.backend and attention.backend.name == "TRITON_ATTN"
    if picked and "gemma" in model.hf_text_config.model_type:
        attention.backend = None
