"""Times workloads through vllm.LLM's engine, with all of vLLM's overhead."""

from __future__ import annotations

import random
import time
from typing import TYPE_CHECKING, Any, cast

from vllm import LLM, SamplingParams
from vllm.sampling_params import RequestOutputKind

from hw_plugin import Refusal

from .workloads import Workload

if TYPE_CHECKING:
    from vllm.inputs import TokensPrompt


class Offline:
    def __init__(self, model: str, dtype: str, **options: Any) -> None:
        self.llm = LLM(model, dtype=cast(Any, dtype), enable_prefix_caching=False, **options)
        # The client's type does not show the methods that the hijacks add.
        self.utilities: Any = self.llm.llm_engine.engine_core
        self._random = random.Random(0)
        self.rate(Workload("warm-up", 2, 32, 8))

    def check(self, work: Workload) -> None:
        limit = self.llm.model_config.max_model_len
        if work.prompt + work.decode >= limit:
            raise Refusal(f"The row '{work.label}' is longer than the model's {limit} tokens.")

    def rate(self, work: Workload) -> float:
        """Tokens a second."""
        tokens = range(self.llm.model_config.get_vocab_size())
        prompts: list[TokensPrompt] = [
            {"prompt_token_ids": self._random.choices(tokens, k=work.prompt)}
            for _ in range(work.requests)
        ]
        draw: dict[str, Any] = (
            {"temperature": 0.8, "top_p": 0.95} if work.sampled else {"temperature": 0}
        )
        kind = RequestOutputKind.DELTA
        params = SamplingParams(
            max_tokens=work.decode + 1, ignore_eos=True, output_kind=kind, **draw
        )
        engine, start = self.llm.llm_engine, time.perf_counter()
        counts = {str(number): 0 for number in range(work.requests)}
        for name, prompt in zip(counts, prompts, strict=True):
            engine.add_request(name, prompt, params)
        # Requests start a step or two apart. These are the tokens so far and the time, after each
        # step from when the last has started until the first ends.
        marks = []
        while engine.has_unfinished_requests():
            none_had_ended = max(counts.values()) <= work.decode
            outputs: list[Any] = engine.step()
            for output in outputs:
                counts[output.request_id] += len(output.outputs[0].token_ids)
            if none_had_ended and all(counts.values()):
                marks.append((sum(counts.values()), time.perf_counter()))
        if not work.decode:
            return work.requests * work.prompt / (time.perf_counter() - start)
        if len(marks) < 2:
            raise Refusal(f"The KV cache is too small to run '{work.label}' all at once.")
        return (marks[-1][0] - marks[0][0]) / (marks[-1][1] - marks[0][1])
