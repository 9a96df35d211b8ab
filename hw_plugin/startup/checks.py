"""Gathers every feature's refusals, and checks a configuration against those that it uses.

Nothing here changes the configuration.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from hw_plugin.config import releases
from hw_plugin.config.features import check_essential_hijacks, refuse
from hw_plugin.connectors.encoder.feature import EC_CONNECTORS, ENCODER_ONLY
from hw_plugin.connectors.feature import KV_CONNECTORS
from hw_plugin.connectors.lmcache.feature import LMCACHE
from hw_plugin.connectors.nixl.feature import NIXL
from hw_plugin.connectors.prompt_cache.feature import PROMPT_CACHE
from hw_plugin.features.speculation.feature import SPECULATION
from hw_plugin.layers.feature import (
    EXPERTS,
    LATENT_ATTENTION,
    LORA,
    MODELS,
    RECURRENT,
)
from hw_plugin.parallel.feature import OVERLAP, RANKS
from hw_plugin.weights.feature import (
    QUANTIZATION,
)
from hw_plugin.worker.feature import (
    LOGITS_PROCESSORS,
    PLATFORM,
    PROMPT_EMBEDS,
    TRANSFORMERS_BACK_END,
)

if TYPE_CHECKING:
    from vllm.config import VllmConfig

FEATURES = (
    *(PROMPT_EMBEDS, LOGITS_PROCESSORS, TRANSFORMERS_BACK_END),
    *(MODELS, EXPERTS, RECURRENT, LATENT_ATTENTION, LORA),
    *(QUANTIZATION, PLATFORM, RANKS, OVERLAP, SPECULATION),
    *(KV_CONNECTORS, NIXL, LMCACHE, PROMPT_CACHE, EC_CONNECTORS, ENCODER_ONLY),
)


def check_config(config: VllmConfig) -> None:
    check_essential_hijacks()
    used = [feature for feature in FEATURES if feature.in_use(config)]
    refuse(rule for feature in used for rule in feature.rules(config))
    # Checking the platform imports the worker, which takes seconds. The worker checks it anyway.
    tested = releases.is_tested()
    checked = [feature for feature in used if feature is not PLATFORM or not tested]
    refuse(rule for feature in checked for rule in feature.drift_rules())
    if not tested:
        releases.warn_of_untested()


# What vLLM refuses on its CPU runner and ours can do, by the hijack that lets it through.
_LET_THROUGH = {
    "encoder_only": "multimodal encoder-only instances",
    "logits_processors": "custom logits processors",
    "prompt_embeds": "prompt embeddings",
    "speculative_decoding": "speculative decoding",
    "two_batch_overlap": "microbatching",
}


def still_unsupported(refused: list[str], hijacks: Collection[str]) -> list[str]:
    return [name for name in refused if name not in map(_LET_THROUGH.get, hijacks)]
