"""Times a workload through vllm.LLM's engine, with all of vLLM's overhead.

It imports nothing of ours, so that another install of vLLM can run it as a program. That takes the
arguments of `LLM` as JSON, reads a workload from each line, and answers with its rates.
"""

import json
import random
import sys
import time
from typing import Any

ANSWER = "tokens a second:"


def rates(
    llm: Any, requests: int, prompt: int, decode: int, sampled: bool
) -> tuple[float, float] | None:
    """Tokens a second in prefill and in decode, or None if the requests never all ran at once."""
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind

    tokens = range(llm.model_config.get_vocab_size())
    prompts = [{"prompt_token_ids": random.choices(tokens, k=prompt)} for _ in range(requests)]
    draw: dict[str, Any] = {"temperature": 0.8, "top_p": 0.95} if sampled else {"temperature": 0}
    kind = RequestOutputKind.DELTA
    params = SamplingParams(max_tokens=decode + 1, ignore_eos=True, output_kind=kind, **draw)
    engine, start = llm.llm_engine, time.perf_counter()
    counts = {str(number): 0 for number in range(requests)}
    for name, each in zip(counts, prompts, strict=True):
        engine.add_request(name, each, params)
    # Requests start a step or two apart. These are the tokens so far and the time, after each
    # step from when the last has started until the first ends.
    marks = []
    while engine.has_unfinished_requests():
        none_had_ended = max(counts.values()) <= decode
        for output in engine.step():
            counts[output.request_id] += len(output.outputs[0].token_ids)
        if none_had_ended and all(counts.values()):
            marks.append((sum(counts.values()), time.perf_counter()))
    if not decode:
        return requests * prompt / (time.perf_counter() - start), 0
    if len(marks) < 2:
        return None
    (first, began), (last, ended) = marks[0], marks[-1]
    return requests * prompt / (began - start), (last - first) / (ended - began)


if __name__ == "__main__":
    from vllm import LLM

    served = LLM(**json.loads(sys.argv[1]))
    for line in sys.stdin:
        print(ANSWER, json.dumps(rates(served, *json.loads(line))), flush=True)
