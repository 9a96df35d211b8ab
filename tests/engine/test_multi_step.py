"""Steps of several passes give the bits of single ones, and end where a request does.

The other engine tests run such steps too, whenever their model is quick enough.
"""

import pytest
from vllm.sampling_params import RequestOutputKind

from hw_plugin.features.multi_step import policy
from tests.engine import tiny
from tests.engine.parity import SMOL, bits, engine, random_prompts, scored
from tests.engine.test_containment import before, fail_if
from tests.engine.test_replay import GEMMA_3N

pytestmark = pytest.mark.plain_steps

LONG_ENOUGH = 1e6


def tokens_by_step(llm, params):
    params.output_kind = RequestOutputKind.DELTA
    llm.llm_engine.add_request("counted", random_prompts([5])[0], params)
    counts = []
    while llm.llm_engine.has_unfinished_requests():
        counts += [len(output.outputs[0].token_ids) for output in llm.llm_engine.step()]
    return counts


def test_where_a_step_ends_and_a_fault_in_a_later_pass(tmp_path, monkeypatch):
    def fail_at_position_20(worker):
        worker.model_runner.model.register_forward_hook(
            lambda _, args, inputs, result: fail_if(inputs["positions"][-1:].eq(20).any()),
            with_kwargs=True,
        )

    monkeypatch.setattr(policy, "STEP_SECONDS", LONG_ENOUGH)
    with tiny.start(tiny.save(tmp_path, "llama"), block_size=16) as llm:
        # The prompt, a step that sets the pace, and then each block's last token by itself.
        assert tokens_by_step(llm, scored(32)) == [1, 1, 9, 1, 15, 1, 4]
        latency = llm.llm_engine.engine_core.get_latency()
        assert latency["tokens"] == [5] + [1] * 31
        assert all(0 < a < b for a, b in zip(latency["forward_s"], latency["step_s"], strict=True))

        drawn = {"temperature": 2, "seed": 0}
        (whole,) = llm.generate(random_prompts([5]), scored(8, **drawn))
        stop = whole.outputs[0].token_ids[4]
        assert tokens_by_step(llm, scored(32, stop_token_ids=[stop], **drawn)) == [1, 1, 3]

        prompts = random_prompts([3, 17])
        (expected,) = llm.generate(prompts[0], scored(12))
        llm.collective_rpc(fail_at_position_20)
        llm.sleep(0)  # So that both come in one step.
        llm.enqueue(prompts, scored(12))
        llm.wake_up(["scheduling"])
        healthy, failed = llm.wait_for_completion()
        assert failed.outputs[0].finish_reason == "error"
        assert bits(healthy) == bits(expected)


@pytest.mark.full
@pytest.mark.parametrize("logprobs", [None, 1])
def test_a_later_pass_fails_the_request_with_the_most_logprobs(tmp_path, monkeypatch, logprobs):
    def fail_at_position_22(worker):
        sampler = worker.model_runner.sampler
        counts = sampler.sampling_states.num_logprobs

        def check(logits, _, slots, rows, positions, *rest):
            fail_if(((counts[rows] == 5) & (positions.numpy() == 22)).any())

        before(sampler, "sample", check)

    monkeypatch.setattr(policy, "STEP_SECONDS", LONG_ENOUGH)
    prompts, params = random_prompts([3, 17]), [scored(12, logprobs=n) for n in (logprobs, 5)]
    with tiny.start(tiny.save(tmp_path, "llama"), block_size=16) as llm:
        expected = llm.generate(prompts[0], params[0])[0].outputs[0]
        llm.collective_rpc(fail_at_position_22)
        llm.sleep(0)
        llm.enqueue(prompts, params)
        llm.wake_up(["scheduling"])
        healthy, failed = (output.outputs[0] for output in llm.wait_for_completion())
    assert failed.finish_reason == "error"
    assert (healthy.token_ids, healthy.logprobs) == (expected.token_ids, expected.logprobs)


@pytest.mark.full
def test_inputs_that_a_hook_derives_from_the_token(tmp_path, monkeypatch):
    folder, results = tiny.save(tmp_path, "gemma3n_text", **GEMMA_3N), []
    for seconds in (0, LONG_ENOUGH):
        monkeypatch.setattr(policy, "STEP_SECONDS", seconds)
        with tiny.start(folder) as llm:
            (output,) = llm.generate(random_prompts([5]), scored(12, temperature=2, seed=0))
            results.append(bits(output))
    assert results[0] == results[1]


def test_stop_strings_and_penalties_on_a_real_model(monkeypatch):
    params = [
        scored(40, stop=["five"], logprobs=2),
        scored(40, stop=[", s"], include_stop_str_in_output=True),
        scored(40, temperature=1, seed=1, repetition_penalty=1.3, frequency_penalty=0.5),
        scored(40, bad_words=["four, five"], min_tokens=9, stop_token_ids=[28], ignore_eos=False),
    ]
    results, prompt = [], "Count to twenty: one, two,"
    for seconds in (0, LONG_ENOUGH):
        monkeypatch.setattr(policy, "STEP_SECONDS", seconds)
        with engine(SMOL) as llm:
            outputs = [llm.generate(prompt, own)[0] for own in params]
            outputs += llm.generate([prompt] * len(params), params)
            results.append([(output.outputs[0].text, bits(output)) for output in outputs])
    assert outputs[0].outputs[0].stop_reason == "five"
    assert results[0] == results[1]
