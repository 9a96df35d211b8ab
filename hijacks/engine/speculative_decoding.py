from hijacks import shared
from hijacks.registry import Hijack, Proceed
from hw_plugin.config.vllm_types import DraftTokenIds, Scheduler

hijack = Hijack(
    "speculative_decoding",
    summary="Lets --speculative-config through to our model runner, which drafts and verifies. "
    "A request gets no drafts past the draft model's context, or if its input is streamed.",
    reason="vLLM refuses speculative decoding on its CPU runner, and shortens the model's context "
    "to the draft's.",
    retire_when="vLLM's CPU runner speculates, or lets a subclass say that it does.",
    dispensable=True,
)
hijack.joins(shared.unsupported_features)
hijack.relies_on("vllm.v1.request:Request.resumable")


@hijack.around("vllm.config.vllm:VllmConfig._limit_max_model_len_to_draft", signature="(self)")
def limit_context(proceed: Proceed) -> None:
    """Does nothing, since our drafters stop at the end of their own context."""


@hijack.around(f"{shared.SCHEDULER}.update_draft_token_ids", signature="(self, draft_token_ids)")
def update_draft_token_ids(
    proceed: Proceed, scheduler: Scheduler, *, draft_token_ids: DraftTokenIds
) -> None:
    from hw_plugin.features.speculation import streamed_input

    proceed()
    streamed_input.drop_drafts(scheduler, draft_token_ids.req_ids)
