from types import SimpleNamespace

from hijacks import shared
from hijacks.registry import Hijack, Proceed
from hw_plugin.config import settings
from hw_plugin.features import speculation

hijack = Hijack(
    "speculative_decoding",
    summary="Gives the scheduler drafts to verify, by default or as --speculative-config says, and "
    "counts them in /metrics.",
    reason="vLLM refuses speculative decoding on its CPU runner, and shortens the model's context "
    "to the draft's.",
    retire_when="vLLM's CPU runner speculates, or lets a subclass say that it does.",
    dispensable=True,
)
hijack.joins(shared.unsupported_features, *shared.ENGINE_EVENTS)
shared.add_policies(
    hijack, uses="update_draft_token_ids num_spec_tokens num_lookahead_tokens dynamic_sd_lookup"
)
hijack.relies_on(
    "vllm.v1.request:Request.resumable",
    "vllm.v1.request:Request.spec_token_ids",
    "vllm.config.vllm:VllmConfig.num_spec_tokens_for_verification",
)


@hijack.around("vllm.config.vllm:VllmConfig._limit_max_model_len_to_draft", signature="(self)")
def limit_context(proceed: Proceed) -> None:
    """Does nothing, since our drafters stop at the end of their own context."""


@hijack.around(
    "vllm.v1.spec_decode.metrics:SpecDecodingProm.__init__",
    signature="(self, speculative_config, labelnames, per_engine_labelvalues, is_diffusion=..., "
    "registry=...)",
)
def add_counters(proceed: Proceed, *, speculative_config: object) -> None:
    if speculative_config is None and settings.speculation():
        speculative_config = SimpleNamespace(num_speculative_tokens=speculation.MOST_DRAFTS)
    proceed(speculative_config=speculative_config)
