"""Our engine, for the suites that time workloads on it."""

from dataclasses import astuple
from typing import Any, cast

from vllm import LLM

from hw_plugin import Refusal

from . import timing
from .workloads import WARM_UP, Workload


class Offline:
    def __init__(self, model: str, dtype: str, **options: Any) -> None:
        self.llm = LLM(model, dtype=cast(Any, dtype), enable_prefix_caching=False, **options)
        # The client's type does not show the methods that the hijacks add.
        self.utilities: Any = self.llm.llm_engine.engine_core
        self.rate(WARM_UP)

    def check(self, work: Workload) -> None:
        limit = self.llm.model_config.max_model_len
        if work.prompt + work.decode >= limit:
            raise Refusal(f"The row '{work.label}' is longer than the model's {limit} tokens.")

    def rate(self, work: Workload) -> float:
        """Tokens a second."""
        return measured(timing.rate(self.llm, *astuple(work)[1:]), work)


def measured(rate: float | None, work: Workload) -> float:
    if rate is None:
        raise Refusal(f"The KV cache is too small to run '{work.label}' all at once.")
    return rate
