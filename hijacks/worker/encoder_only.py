from hijacks import shared
from hijacks.registry import Hijack

hijack = Hijack(
    "encoder_only",
    summary="Lets an instance run the multimodal encoder alone, with no KV cache and no language "
    "model.",
    reason="vLLM refuses --mm-encoder-only, and an EC producer that is not a consumer, on its CPU "
    "runner.",
    retire_when="vLLM has a CPU counterpart of MMEncoderModelRunner.",
    dispensable=True,
)
# The worker then chooses the runner in features/encoder/encoder_only_runner.py.
hijack.joins(shared.unsupported_features)
