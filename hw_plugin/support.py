"""What the platform cannot run, refused at start-up by name and with a remedy."""

import os
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import torch

from hw_plugin import Refusal, settings
from hw_plugin.encoder import options
from hw_plugin.lmcache import features
from hw_plugin.native.library import FLOAT_TYPES
from hw_plugin.native.ops import MAX_HEAD_SIZE
from hw_plugin.quantization import AWQ, COMPRESSED_TENSORS, GPTQ, ONLINE, schemes

# Whether it is asked for, its name, and the remedy.
Rule = tuple[object, str, str]

# A replayed graph calls no hook between layers, and these need none.
_NIXL = ("NixlConnector", "NixlPullConnector", "NixlPushConnector")
_LMCACHE = "LMCacheConnectorV1"
_OUR_QUANTIZATION = "Use the unquantized checkpoint, with --quantization hw_int8 or hw_int4"
_OTHER_MODEL = "Choose a model with standard attention"


def _refuse(rules: Iterator[Rule] | list[Rule]) -> None:
    found = [f"vllm-hw-plugin cannot run {name}. {remedy}." for hit, name, remedy in rules if hit]
    if found:
        raise Refusal("\n".join(found))


def _needs_hijack(feature: str, name: str) -> Rule:
    remedy = f"Set {settings.HIJACK_PREFIX}{name.upper()}=1"
    return not settings.hijack_is_on(name), f"{feature} without the hijack {name}", remedy


def _overlap_rules(config: Any) -> Iterator[Rule]:
    parallel, model = config.parallel_config, config.model_config
    yield _needs_hijack("two-batch overlap", "two_batch_overlap")
    yield parallel.num_ubatches != 2, "more than two microbatches", "Drop --ubatch-size"
    ranked = parallel.tensor_parallel_size > 1 and parallel.data_parallel_size == 1
    schedule = parallel.dbo_schedule
    for hit, what in (
        (not ranked, "without tensor parallelism, or with data parallelism"),
        (ranked and schedule != "all-reduce-overlap", f"on the schedule {schedule}"),
        (parallel.pipeline_parallel_size > 1, "with pipeline parallelism"),
        (config.lora_config, "with LoRA"),
        (config.cache_config.kv_sharing_fast_prefill, "with --kv-sharing-fast-prefill"),
        # Some keep an image's features in buffers that are indexed by the whole batch.
        (model and model.is_multimodal_model, "on a multimodal model"),
        # An encoder's prompt cannot be cut.
        (model and model.runner_type == "pooling", "on a pooling model"),
    ):
        yield hit, f"two-batch overlap {what}", "Drop --enable-dbo"


def _connector_rules(config: Any) -> Iterator[Rule]:
    transfer = config.kv_transfer_config
    name = transfer.kv_connector
    if name in _NIXL:
        yield not find_spec("nixl"), f"{name} without NIXL", "Install the package's `disagg` extra"
        yield (
            transfer.kv_buffer_device != "cpu",
            f"a KV buffer on {transfer.kv_buffer_device}",
            "Drop kv_buffer_device from --kv-transfer-config",
        )
    elif name == _LMCACHE:
        yield (
            not find_spec("lmcache"),
            f"{name} without LMCache",
            "Install it as docs/lmcache.md says",
        )
        yield _needs_hijack(name, "lmcache_connector")
        # Its keys do not tell one adapter's KV from another's.
        yield config.lora_config, "LMCache with LoRA", "Drop --enable-lora"
        # A later stage would store what it computed from an earlier stage's failed load.
        stages = config.parallel_config.pipeline_parallel_size
        yield stages > 1, "LMCache with pipeline parallelism", "Drop --pipeline-parallel-size"
    elif name == "LMCacheMPConnector":
        yield True, f"{name}, which does not import on this vLLM", f"Use {_LMCACHE}"
    else:
        yield True, f"the KV connector {name}", f"Use {', '.join(_NIXL)} or {_LMCACHE}"


def _model_rules(config: Any) -> Iterator[Rule]:
    model = config.model_config
    # vLLM does not know this of a family that it leaves to transformers.
    recurrent = "linear_attention" in (getattr(model.hf_text_config, "layer_types", None) or ())
    for hit, kind in (
        (model.use_mla, "multi-head latent attention (MLA)"),
        (model.is_hybrid or model.is_attention_free or recurrent, "state-space and hybrid models"),
        (model.is_diffusion, "diffusion models"),
    ):
        yield hit, f"{kind} ({model.architecture})", _OTHER_MODEL
    yield model.quantization_config, "--quantization-config", "Drop that flag"
    if published := model.model_arch_config.quantization_config:
        yield model.is_moe, f"experts in {published['quant_method']}", _OUR_QUANTIZATION
    if model.is_moe:
        parallel = config.parallel_config
        yield (
            parallel.use_sequence_parallel_moe,
            "expert parallelism over both tensor- and data-parallel ranks",
            "Drop --enable-expert-parallel",
        )
        for hit, flag in (
            (config.lora_config, "--enable-lora"),
            (config.parallel_config.use_ubatching, "--enable-dbo"),
        ):
            yield hit, f"a mixture-of-experts model with {flag}", "Drop that flag"
    encodes = config.ec_transfer_config and config.ec_transfer_config.is_encode_only
    if encodes or config.is_mm_encoder_only:
        for hit, flag in (
            (config.parallel_config.pipeline_parallel_size > 1, "--pipeline-parallel-size"),
            (config.kv_transfer_config, "--kv-transfer-config"),
        ):
            yield hit, f"an encoder-only instance with {flag}", "Drop that flag"
        yield _needs_hijack("an encoder-only instance", "encoder_only")
    yield model.enable_sleep_mode, "sleep mode", "Drop --enable-sleep-mode"
    yield model.enable_prompt_embeds, "prompt embeddings", "Drop --enable-prompt-embeds"
    yield model.logits_processors, "custom logits processors", "Drop --logits-processors"
    cache_dtype = config.cache_config.cache_dtype
    yield (
        cache_dtype not in ("auto", str(model.dtype).removeprefix("torch.")),
        f"a KV cache in {cache_dtype} for a model in {model.dtype}",
        "Drop --kv-cache-dtype",
    )


def _option_rules(config: Any) -> Iterator[Rule]:
    parallel, offload = config.parallel_config, config.offload_config
    for hit, name, flag in (
        (config.speculative_config, "speculative decoding", "--speculative-config"),
        (config.cache_config.kv_offloading_size, "KV offloading", "--kv-offloading-size"),
        (config.weight_transfer_config, "weight transfer", "--weight-transfer-config"),
        (config.watermark_config, "watermarking", "--watermark-config"),
        (config.attention_config.backend, "another attention backend", "--attention-backend"),
        (config.compilation_config.mode, "torch.compile", "`mode` from --compilation-config"),
        (offload.uva.cpu_offload_gb, "weight offloading", "--cpu-offload-gb"),
        (offload.prefetch.offload_group_size, "weight offloading", "--offload-group-size"),
    ):
        yield hit, name, f"Drop {flag}"
    yield (
        parallel.data_parallel_backend == "ray",
        "data parallelism on Ray",
        "Drop --data-parallel-backend",
    )
    space = os.environ.get("VLLM_CPU_KVCACHE_SPACE", "0")
    yield not space.strip().isdecimal(), f"VLLM_CPU_KVCACHE_SPACE={space!r}", "Give whole GiB"
    if parallel.use_ray:
        yield _needs_hijack("on Ray", "ray_executor")
    if parallel.use_ubatching:
        yield from _overlap_rules(config)
    if config.kv_transfer_config:
        yield from _connector_rules(config)


def uses_lmcache(config: Any) -> bool:
    return bool(config.kv_transfer_config and config.kv_transfer_config.kv_connector == _LMCACHE)


def check_config(config: Any) -> None:
    """Takes a VllmConfig."""
    if (transfer := config.ec_transfer_config) and transfer.ec_connector == options.CONNECTOR:
        options.parse(transfer.ec_connector_extra_config)
    if config.model_config is None:
        _refuse(_option_rules(config))
    else:
        _refuse([*_model_rules(config), *_option_rules(config)])
        check_dtype(config.model_config.dtype)
    if uses_lmcache(config):
        features.configure(config)


def check_dtype(dtype: torch.dtype) -> None:
    remedy = "Set --dtype to bfloat16, float16 or float32"
    _refuse([(dtype not in FLOAT_TYPES, f"models in {dtype}", remedy)])


def check_quantization(method: str) -> None:
    known = *ONLINE, *GPTQ, *AWQ, COMPRESSED_TENSORS
    _refuse([(method not in known, f"{method} quantization", _OUR_QUANTIZATION)])


def check_checkpoint(config: dict[str, Any]) -> None:
    """Takes a published checkpoint's `quantization_config`."""
    check_quantization(method := config["quant_method"])
    lacking = schemes.lacking(method, config)
    _refuse([(True, f"{method} with {scheme}", _OUR_QUANTIZATION) for scheme in lacking])


def check_model_name(name: str) -> None:
    _refuse([(name.strip().lower().endswith(".gguf"), "GGUF files", _OUR_QUANTIZATION)])


def check_loaded(model: torch.nn.Module, config: Any, has_tower: bool) -> None:
    """What only the built model shows. Takes a VllmConfig."""
    name = config.model_config.architecture
    # These call vLLM's Triton kernel themselves.
    own_experts = {type(module).__name__ for module in model.modules()} & {"NomicMoE", "MiniCPMMoE"}
    # vLLM would index such an encoder's rows by the text's tokens.
    shares_indices = config.model_config.is_encoder_decoder or (
        has_tower and not hasattr(model, "get_mm_mapping")
    )
    _refuse(
        [
            (own_experts, f"the experts of {name}", "Choose a dense model of that family"),
            (config.lora_config and shares_indices, f"LoRA on {name}", "Merge the adapter first"),
        ]
    )


def check_attention(layer: Any) -> None:
    """Takes an AttentionSelectorConfig, which vLLM makes as it builds each layer."""
    kinds = (
        (
            layer.head_size > MAX_HEAD_SIZE,
            f"a head size of {layer.head_size} (over {MAX_HEAD_SIZE})",
        ),
        (layer.attn_type == "decoder" and layer.use_non_causal, "a non-causal decoder"),
        (layer.attn_type == "encoder", "a text encoder for cross-attention"),
        (layer.use_sparse or layer.use_rswa, "sparse attention"),
    )
    _refuse(
        [
            *((hit, name, _OTHER_MODEL) for hit, name in kinds),
            (layer.use_mm_prefix, "bidirectional image attention", "Add --language-model-only"),
        ]
    )
