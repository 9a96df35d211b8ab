"""Times workloads through vllm.LLM.generate, with all of vLLM's overhead."""

from __future__ import annotations

import random
import time
from typing import TYPE_CHECKING, Any, cast

from vllm import LLM, SamplingParams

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
        draw = {"temperature": 0.8, "top_p": 0.95} if work.sampled else {"temperature": 0}
        params = SamplingParams(max_tokens=work.decode + 1, ignore_eos=True, **draw)
        engine, ends, finished = self.llm.llm_engine, [], []
        step = engine.step

        def timed_step() -> Any:
            outputs = step()
            ends.append(time.perf_counter())
            finished.append(bool(outputs))
            return outputs

        start = time.perf_counter()
        vars(engine)["step"] = timed_step
        self.llm.generate(prompts, params, use_tqdm=False)
        del engine.step
        if not work.decode:
            return work.requests * work.prompt / (time.perf_counter() - start)
        # Requests start a step or two apart. Between these steps, every one of them is decoding.
        first, last = len(ends) - 1 - work.decode, finished.index(True)
        if last <= first:
            raise Refusal(f"The KV cache is too small to run '{work.label}' all at once.")
        return work.requests * (last - first) / (ends[last] - ends[first])
