"""A processor that is written for vLLM's GPU runner runs here unchanged."""

import pytest
import torch
from vllm.exceptions import VLLMValidationError
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from tests.engine import tiny
from tests.engine.parity import assert_parity, bits, random_prompts, scored


class CountOn(LogitsProcessor):
    """Forces the prompt's first token plus `step` times the position."""

    def __init__(self, vllm_config, req_states):
        self.states, self.steps = req_states, {}

    @classmethod
    def validate_params(cls, sampling_params):
        if not isinstance((sampling_params.extra_args or {}).get("step", 0), int):
            raise ValueError("step must be a whole number")

    def add_request(self, req_idx, sampling_params):
        assert self.states.prompt_len.np[req_idx] == self.states.prompt_len.gpu[req_idx]
        self.steps[req_idx] = (sampling_params.extra_args or {}).get("step")
        return self.steps[req_idx] is not None

    def apply(self, logits, ctx):
        for row, request in enumerate(ctx.expanded_idx_mapping.tolist()):
            if (step := self.steps[request]) is not None:
                token = self.states.all_token_ids.gpu[request, 0] + step * ctx.pos[row]
                logits[row, token] = 1e4  # It raises for a token past the vocabulary.
        return logits


class Careless(LogitsProcessor):
    """It raises as a prompt that starts with 6 comes, and in every step of one with 8."""

    def __init__(self, vllm_config, req_states):
        self.tokens = req_states.all_token_ids.gpu

    def add_request(self, req_idx, sampling_params):
        assert self.tokens[req_idx, 0] != 6
        return True

    def apply(self, logits, ctx):
        assert len(logits) == len(ctx.pos)
        assert not (self.tokens[ctx.idx_mapping, 0] == 8).any()
        return logits


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param(
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}},
            marks=pytest.mark.full,
        ),
        pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.full),
    ],
)
def test_it_steers_its_own_requests_and_fails_them_alone(tmp_path, options):
    prompt, model = {"prompt_token_ids": [7, 9, 9]}, tiny.save(tmp_path, "qwen2")
    steered = [scored(extra_args={"step": step}) for step in (2, 0, 1000)]
    names = [f"{__name__}:CountOn", f"{__name__}:Careless"]
    with tiny.start(model, logits_processors=names, **options) as llm:
        prompts = [prompt] * 3 + random_prompts([20])
        rising, level, bad, plain = llm.generate(prompts, [*steered, scored()], use_tqdm=False)
        assert list(rising.outputs[0].token_ids) == (7 + 2 * torch.arange(2, 26)).tolist()
        assert list(level.outputs[0].token_ids) == [7] * 24
        assert bad.outputs[0].finish_reason == "error"
        assert_parity(llm, [plain])
        prompts = [{"prompt_token_ids": [first, 9]} for first in (6, 8)] + prompts[-1:]
        *failed, beside = llm.generate(prompts, scored(), use_tqdm=False)
        assert [each.outputs[0].finish_reason for each in failed] == ["error"] * 2
        assert bits(beside) == bits(plain)
        with pytest.raises(VLLMValidationError, match="whole number"):
            llm.generate(prompt, scored(extra_args={"step": "x"}), use_tqdm=False)
