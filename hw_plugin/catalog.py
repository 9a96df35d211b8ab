"""The one ordered list of features. No other module of this package may import a feature."""

from hw_plugin.config.features import Feature
from hw_plugin.config.vllm_types import VllmConfig
from hw_plugin.connectors.feature import KV_CONNECTORS
from hw_plugin.features import (
    containment,
    core,
    draining,
    encoder,
    fairness,
    input_checks,
    lmcache,
    long_waits,
    metrics,
    multi_step,
    nixl,
    overlap,
    prefill_bound,
    prompt_cache,
    prompt_embeds,
    routing,
    sentence_transformers,
    sleep,
    slicing,
    speculation,
    speech,
    tool_use,
    transformers_back_end,
    utilities,
)
from hw_plugin.layers.feature import (
    EXPERTS,
    JAMBA,
    LATENT_ATTENTION,
    LORA,
    MODELS,
    RECURRENT,
    SPARSE_ATTENTION,
)
from hw_plugin.parallel.feature import RANKS
from hw_plugin.weights.feature import QUANTIZATION

PLATFORM = core.PLATFORM

# A request passes their middleware in this order, and events reach their policies and worker hooks
# in it. Where several wrap one stage of the runner, the first is outermost.
FEATURES: tuple[Feature, ...] = (
    *(MODELS, EXPERTS, RECURRENT, JAMBA, LATENT_ATTENTION, SPARSE_ATTENTION),
    *(LORA, QUANTIZATION, RANKS, KV_CONNECTORS),
    PLATFORM,
    core.LOGITS_PROCESSORS,
    tool_use.TOOL_USE,
    sentence_transformers.SAVED_SETTINGS,
    routing.RANK_ROUTING,
    utilities.STEP_FLAGS,  # The policies below obey the flags that it sets.
    fairness.FAIRNESS,
    core.PACKING,
    prompt_embeds.PROMPT_EMBEDS,
    core.TOWERS,
    slicing.SLICING,
    core.GRAPHS,  # It records what those above have made of the model.
    prefill_bound.PREFILL_BOUND,
    multi_step.MULTI_STEP,
    overlap.OVERLAP,
    speculation.CONFIGURED,
    speculation.DRAFTS,
    transformers_back_end.TRANSFORMERS_BACK_END,  # After drafts, which may read inner states.
    speech.SPEECH,
    encoder.EC_CONNECTORS,
    encoder.ENCODER_ONLY,
    # Its error for a request overrides the encoder's. It retries stages, so it wraps them last.
    containment.CONTAINMENT,
    nixl.NIXL,
    nixl.POLLING,
    lmcache.LMCACHE,
    prompt_cache.PROMPT_CACHE,  # It must know of every error in a step.
    utilities.STEP_LOG,
    metrics.METRICS,
    draining.DRAINING,
    input_checks.INPUT_CHECKS,
    long_waits.LONG_WAITS,
    sleep.SLEEP,  # The others must have stopped reading the weights.
)


def in_use(config: VllmConfig) -> list[Feature]:
    return [feature for feature in FEATURES if feature.in_use(config)]
