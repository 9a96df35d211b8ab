"""Speculative decoding: guess the next tokens cheaply, and check them all in one pass."""

from collections.abc import Iterator

from hw_plugin.config.features import Feature, Rule
from hw_plugin.config.model import is_recurrent
from hw_plugin.config.vllm_types import SpeculativeConfig, VllmConfig
from hw_plugin.connectors.feature import has_peers

METHODS = "ngram", "draft_model", "mtp", "eagle3"
# Options that would change the answers, or that only a GPU's speculators have.
_REFUSED_OPTIONS = (
    "parallel_drafting",
    "draft_lm_head_quantization",
    "enable_adaptive_verification",
    "prefill_context_kv_only",
    "prefill_skip_draft_verification",
)


def _network_rules(config: VllmConfig, spec: SpeculativeConfig) -> Iterator[Rule]:
    model, draft = config.model_config, spec.draft_model_config
    parallel = config.parallel_config
    for hit, what in (
        (has_peers(config), "with NIXL or LMCache"),
        (model.is_moe and parallel.data_parallel_size > 1, "on data-parallel experts"),
        (model.is_encoder_decoder, "on an encoder-decoder model"),
        (spec.method == "eagle3" and parallel.use_ubatching, "with two-batch overlap"),
        (spec.method == "draft_model" and is_recurrent(draft), "from a recurrent draft model"),
        (spec.method == "mtp" and spec.use_multi_module_mtp(), "from several MTP modules"),
        (draft.hf_config.model_type == "gemma4_mtp", "from Gemma 4's assistant"),
    ):
        yield hit, f"{spec.method} speculation {what}", 'Use "method": "ngram"'


def _rules(config: VllmConfig) -> Iterator[Rule]:
    spec, model = config.speculative_config, config.model_config
    assert spec
    known = f"Use {', '.join(METHODS[:-1])} or {METHODS[-1]}"
    yield spec.method not in METHODS, f"speculation by {spec.method}", known
    options = [name for name in _REFUSED_OPTIONS if getattr(spec, name, None)]
    if spec.rejection_sample_method != "standard":
        options.append("rejection_sample_method")
    for name in options:
        yield True, f"speculation with {name}", "Drop it from --speculative-config"
    for hit, what in (
        (config.parallel_config.pipeline_parallel_size > 1, "pipeline parallelism"),
        (config.cache_config.kv_sharing_fast_prefill, "--kv-sharing-fast-prefill"),
        (model.enable_trace_replay, "--enable-trace-replay"),
        (model.return_sampling_mask, "--return-sampling-mask"),
        (model.runner_type == "pooling", "a pooling model"),
    ):
        yield hit, f"speculative decoding with {what}", "Drop --speculative-config"
    if spec.method in METHODS and spec.method != "ngram":
        yield from _network_rules(config, spec)


SPECULATION = Feature(
    "speculative decoding",
    lambda config: config.speculative_config,
    relies_on=[
        "vllm.v1.worker.gpu_worker:Worker.take_draft_token_ids",
        "vllm.v1.worker.gpu.spec_decode.eagle.utils:load_eagle_model",
        "vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils:set_eagle3_aux_hidden_state_layers",
    ],
    rules=_rules,
    needs="speculative_decoding",
    lets_through="speculative decoding",
    worker=[f"{__name__}.worker:Speculation"],
)
