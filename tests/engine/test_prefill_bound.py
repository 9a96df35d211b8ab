"""The steps in which a long prompt goes by a decoding request."""

import pytest

from tests.engine import tiny
from tests.engine.parity import bits, random_prompts, scored

pytestmark = pytest.mark.plain_steps

OPTIONS = {"max_num_batched_tokens": 160}


def steps_beside_a_stream(model, monkeypatch, **options):
    """The tokens of each step that had more than two, and the long prompt's answer."""
    monkeypatch.setenv("HW_PLUGIN_PREFILL_SECONDS", "0.000001")  # No chunk is quick enough.
    stream, long = random_prompts([1, 140])
    with tiny.start(model, max_model_len=4000, **OPTIONS | options) as llm:
        engine = llm.llm_engine
        engine.add_request("stream", stream, scored(3990))
        while not engine.engine_core.get_latency()["tokens"][1:]:
            pass
        engine.add_request("long", long, scored(4))
        while not (done := [each for each in engine.step() if each.finished]):
            pass
        engine.abort_request(["stream"])
        steps = [count for count in engine.engine_core.get_latency()["tokens"] if count > 2]
        llm.reset_prefix_cache()
        engine.engine_core.init_metric()
        (alone,) = llm.generate(long, scored(4), use_tqdm=False)
        assert engine.engine_core.get_latency()["tokens"][0] >= 128  # A hybrid stops at a block.
    assert bits(done[0]) == bits(alone)
    return steps


def long_model(folder, family="llama"):
    return tiny.save(folder, family, max_position_embeddings=4000)


def test_the_prompt_goes_in_blocks_and_the_stream_is_in_every_step(tmp_path, monkeypatch):
    assert steps_beside_a_stream(long_model(tmp_path), monkeypatch) == [33, 33, 33, 33, 13]


@pytest.mark.full
def test_a_hybrid(tmp_path, monkeypatch):
    assert len(steps_beside_a_stream(long_model(tmp_path, "lfm2"), monkeypatch)) > 1
