"""Refuses a file that has a key which we do not act on, unless it cannot change the result."""

from typing import Any, NoReturn

from hw_plugin.formats.gguf.container import File, refuse_file

_WITHOUT_EFFECT = {
    # The tensors' own names and shapes say the same.
    *(".vocab_size", ".feed_forward_length", ".expert_count", ".expert_feed_forward_length"),
    *(".expert_shared_count", ".expert_shared_feed_forward_length", ".moe_latent_size"),
    *(".leading_dense_block_count", ".full_attention_interval", ".attention.recurrent_layers"),
    # These apply to images alone, and are read with the tower.
    *(".rope.dimension_sections", ".rope.mrope_interleaved", ".n_deepstack_layers"),
    *(".image_token_id", ".image_token_index", ".spatial_merge_size"),
    *(".vision_start_token_id", ".vision_end_token_id"),
    # These apply only with a kind of rope scaling that reads them.
    *(".rope.scaling.original_context_length", ".rope.scaling.finetuned"),
    *(".rope.scaling.yarn_beta_fast", ".rope.scaling.yarn_beta_slow"),
    # Notes on training and on the writer. Embeddings are always normalized.
    *(".tensor_data_layout", ".max_position_embeddings", ".altup.lr_multiplier"),
    ".normalize_embeddings",
}
_OF_A_TOWER = ".vision.", ".audio.", ".mm."


def _neutral_values(file: File, config: dict[str, Any]) -> dict[str, tuple[object, ...]]:
    """Returns, for each key that an architecture may ignore, the values that change nothing."""
    head = file.get(".attention.key_length", config.get("head_dim"))
    sizes = ".attention.value_length", ".attention.head_dim", ".head_dim", ".rope.dimension_count"
    of_sliding = ".attention.key_length_swa", ".attention.value_length_swa"
    scales = ".rope.scaling.factor", ".rope.scale_linear", ".expert_weights_scale", ".logit_scale"
    counts = ".expert_group_count", ".expert_group_used_count"
    off = ".attention.sliding_window", ".attention.clamp_kqv", ".attention.max_alibi_bias"
    caps = ".attn_logit_softcapping", ".final_logit_softcapping", ".rope.scaling.alpha"
    return {
        **dict.fromkeys(sizes, (head,)),
        **dict.fromkeys((*of_sliding, ".rope.dimension_count_swa"), (config.get("head_dim"),)),
        **dict.fromkeys(scales + counts, (0, 1)),
        **dict.fromkeys((*off, *caps, ".pooling_type", ".rope.scaling.yarn_log_multiplier"), (0,)),
        **dict.fromkeys((".rope.scaling.attn_factor", ".rope.scaling.yarn_ext_factor"), (1,)),
        ".embedding_length_out": (0, config["hidden_size"]),
        ".rope.freq_base_swa": (file.get(".rope.freq_base", 10000.0),),
        ".rope.section_order": ("tyxz",),
        ".expert_gating_func": (0, 1),
        ".expert_weights_norm": (config.get("norm_topk_prob", True),),
    }


def _refuse(file: File, key: str) -> NoReturn:
    cause = f"its key {file.whole_key(key)} = {file.get(key)!r:.60} is not supported"
    refuse_file(file.path, cause, "Use the original checkpoint")


def expect(file: File, key: str, *values: object) -> None:
    """Refuses the file if it has this key with a value that is not among `values`."""
    if file.get(key, values[0]) not in values:
        _refuse(file, key)


def refuse_unread(file: File, config: dict[str, Any]) -> None:
    """Refuses a file with an unread key that could matter. Call it after `config` is built."""
    neutral = _neutral_values(file, config)
    for key in (key.removeprefix(file.architecture) for key in file.unread(".")):
        is_harmless = key in _WITHOUT_EFFECT or key.startswith(_OF_A_TOWER)
        if not is_harmless and file.get(key) not in neutral.get(key, ()):
            _refuse(file, key)
    # These say that the weights are stored rotated.
    for key in file.unread("prism."):
        _refuse(file, key)
