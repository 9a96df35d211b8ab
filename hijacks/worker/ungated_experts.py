from hijacks.registry import Hijack, Proceed

hijack = Hijack(
    "ungated_experts",
    summary="Lets experts have an activation with no gate, as Nemotron-H's do.",
    reason="The last check of a mixture's configuration refuses such experts on every platform "
    "that is not one of vLLM's own.",
    retire_when="vLLM leaves that check to the method that runs the experts.",
    dispensable=True,
)


@hijack.around(
    "vllm.model_executor.layers.fused_moe.config:FusedMoEConfig.__post_init__", signature="(self)"
)
def post_init(proceed: Proceed) -> None:
    try:
        proceed()
    except NotImplementedError as error:
        if "is_act_and_mul=False" not in str(error):
            raise
