"""Our engine, for the suites that time workloads on it."""

from collections.abc import Sequence
from dataclasses import astuple
from typing import Any, cast

from vllm import LLM

from hw_plugin import Refusal

from . import timing
from .workloads import WARM_UP, Rates, Workload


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

    def rates(self, work: Workload) -> Rates:
        return measured(timing.rates(self.llm, *astuple(work)[1:]), work)

    def rate(self, work: Workload) -> float:
        """Runs the workload, and returns its tokens a second."""
        return self.rates(work).of(work)


def measured(rates: Sequence[float] | None, work: Workload) -> Rates:
    if rates is None:
        raise Refusal(f"The KV cache is too small to run '{work.label}' all at once.")
    return Rates(*rates)
