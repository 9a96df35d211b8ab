"""Speculative decoding: guess the next tokens cheaply, and check them all in one pass.

By default vLLM is given no `speculative_config`, since it would then set aside memory and turn off
parts of its prefix cache. policy.py hands drafts to the scheduler either way.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hw_plugin import logger
from hw_plugin.config import features, settings, slow_paths
from hw_plugin.config.features import Feature, Rule
from hw_plugin.config.model import has_own_clocks, is_recurrent
from hw_plugin.config.units import size
from hw_plugin.config.vllm_types import SpeculativeConfig, VllmConfig
from hw_plugin.connectors.feature import has_peers

HIJACK = "speculative_decoding"
METHODS = "ngram", "draft_model", "mtp", "eagle3", "dflash"
READS_INNER_LAYERS = "eagle3", "dflash"
# The most drafts for a request in one step, unless --speculative-config sets it.
MOST_DRAFTS = 7
# A smaller model's pass is so short that the Python around a draft pass takes most of the gain.
LEAST_COPIED_BYTES = 512 << 20
# Set in `additional_config` where a budget of memory has no room for the copy.
NO_COPY = "hw_plugin_no_weight_copy"
# Options that would change the answers, or that only a GPU's speculators have.
_REFUSED_OPTIONS = (
    "draft_lm_head_quantization",
    "enable_adaptive_verification",
    "prefill_context_kv_only",
    "prefill_skip_draft_verification",
)


def _conflicts(config: VllmConfig) -> list[tuple[object, str]]:
    """Returns the settings that no method works with, each after whether it is in use."""
    model = config.model_config
    return [
        (config.parallel_config.pipeline_parallel_size > 1, "pipeline parallelism"),
        (config.cache_config.kv_sharing_fast_prefill, "--kv-sharing-fast-prefill"),
        (model.enable_trace_replay, "--enable-trace-replay"),
        (model.return_sampling_mask, "--return-sampling-mask"),
        (model.runner_type == "pooling", "a pooling model"),
    ]


def network_conflicts(config: VllmConfig) -> list[tuple[object, str]]:
    """Returns the set-ups that no draft model or head works in, each after whether this is one."""
    model = config.model_config
    return [
        (has_peers(config), "with NIXL or LMCache"),
        (
            model.is_moe and config.parallel_config.data_parallel_size > 1,
            "on data-parallel experts",
        ),
        (model.is_encoder_decoder, "on an encoder-decoder model"),
    ]


def is_assistant(spec: SpeculativeConfig) -> bool:
    """Returns whether the drafter is Gemma 4's assistant, which vLLM counts as MTP."""
    return spec.draft_model_config.hf_config.model_type == "gemma4_mtp"


def why_off(config: VllmConfig) -> str | None:
    """Returns the reason that this engine does not speculate, or None if it does."""
    if config.speculative_config:
        return None
    if not settings.speculation():
        return "HW_PLUGIN_SPECULATION turns it off"
    model = config.model_config
    for hit, what in (
        *_conflicts(config),
        (config.is_mm_encoder_only, "an encoder instance"),
        (model.is_encoder_decoder, "an encoder-decoder model"),
        (model.logits_processors, "--logits-processors, which may expect one row a request"),
        (has_own_clocks(config), "an external launcher"),
    ):
        if hit:
            return f"it is not used with {what}"
    return None if features.hijack_works(HIJACK) else f"it needs the hijack {HIJACK}"


def may_copy_weights(config: VllmConfig) -> bool:
    """Returns whether a 4-bit copy of this model's float weights could draft for it.

    The copy writes to the model's own cache. KV can be overwritten, and a recurrent state cannot.
    A mixture reads more experts for each draft that it checks, which leaves no gain.
    """
    model, more = config.model_config, config.additional_config
    return not (
        config.speculative_config
        or (isinstance(more, dict) and more.get(NO_COPY))
        or why_off(config)
        or model.is_moe
        or is_recurrent(model)
        or model.enforce_eager
        or has_peers(config)
        or config.ec_transfer_config
        or config.parallel_config.use_ubatching
    )


def describe(config: VllmConfig, head: str | None, copy_bytes: int) -> str:
    """Returns what the summary and `doctor` say about drafts. `head` names the model's own."""
    if reason := why_off(config):
        return f"none: {reason}"
    if spec := config.speculative_config:
        return f"up to {spec.num_speculative_tokens} by {spec.method}, from --speculative-config"
    copy = f", and a 4-bit copy of the weights ({size(copy_bytes)})" if copy_bytes else ""
    network = f", and {head}" if head else copy
    sources = f"the request's text, earlier answers, grammars{network}"
    return f"up to {MOST_DRAFTS} from {sources}; HW_PLUGIN_SPECULATION=off turns them off"


@contextmanager
def drafts_may_fail(check: Callable[[Exception], None] = lambda error: None) -> Iterator[None]:
    """Logs an error in drafting and goes on, unless `check` raises it."""
    try:
        yield
    except Exception as error:
        check(error)
        slow_paths.note(f"Drafting raised {type(error).__name__}, so some steps have no drafts.")
        logger.exception("Drafting failed.")


def _network_rules(config: VllmConfig, spec: SpeculativeConfig) -> Iterator[Rule]:
    model, draft = config.model_config, spec.draft_model_config
    overlaps, is_dflash = config.parallel_config.use_ubatching, spec.method == "dflash"
    for hit, what in (
        *network_conflicts(config),
        (spec.method in READS_INNER_LAYERS and overlaps, "with two-batch overlap"),
        (spec.method == "draft_model" and is_recurrent(draft), "from a recurrent draft model"),
        (is_dflash and draft.architecture != "DFlashDraftModel", f"from {draft.architecture}"),
    ):
        yield hit, f"{spec.method} speculation {what}", 'Use "method": "ngram"'
    yield is_dflash and draft.dtype != model.dtype, "DFlash in float16", "Pass --dtype bfloat16"
    if is_assistant(spec):
        fits = draft.hf_config.backbone_hidden_size == model.get_hidden_size()
        yield not fits, "an assistant that was made for another model", "Use this model's own"


def _rules(config: VllmConfig) -> Iterator[Rule]:
    spec = config.speculative_config
    assert spec
    known = f"Use {', '.join(METHODS[:-1])} or {METHODS[-1]}"
    yield spec.method not in METHODS, f"speculation by {spec.method}", known
    options = [name for name in _REFUSED_OPTIONS if getattr(spec, name, None)]
    if spec.parallel_drafting and spec.method != "dflash":
        options.append("parallel_drafting")
    if spec.rejection_sample_method != "standard":
        options.append("rejection_sample_method")
    for name in options:
        yield True, f"speculation with {name}", "Drop it from --speculative-config"
    for hit, what in _conflicts(config):
        yield hit, f"speculative decoding with {what}", "Drop --speculative-config"
    if spec.method in METHODS and spec.method != "ngram":
        yield from _network_rules(config, spec)


def check(config: VllmConfig) -> None:
    """Raises Refusal if we cannot run the configuration's `speculative_config`."""
    features.refuse(_rules(config))


CONFIGURED = Feature(
    "speculative decoding",
    lambda config: config.speculative_config,
    relies_on=[
        "vllm.v1.worker.gpu_worker:Worker.take_draft_token_ids",
        "vllm.v1.worker.gpu.spec_decode.eagle.utils:load_eagle_model",
        "vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils:set_eagle3_aux_hidden_state_layers",
    ],
    rules=_rules,
    needs=HIJACK,
    lets_through="speculative decoding",
)
# Every worker can check drafts, whatever its own environment says. The scheduler decides.
DRAFTS = Feature(
    "drafts",
    policies=[f"{__name__}.policy:Drafting"],
    worker=[f"{__name__}.worker:Speculation"],
)
