"""Models that a graph cannot serve in one piece, or at all."""

import pytest

from hw_plugin.config import slow_paths
from tests.engine import tiny
from tests.engine.parity import assert_parity, graph_steps, on_runner, random_prompts, scored

pytestmark = pytest.mark.plain_steps


def check(llm):
    params = [scored(n, temperature=1, seed=n) for n in (30, 20, 10, 5)]
    assert_parity(llm, llm.generate(random_prompts([40, 3, 70, 9]), params, use_tqdm=False))


def noted(text):
    return [m for ms in slow_paths.of_running_engines().values() for m in ms if text in m]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    with tiny.start(tiny.save(tmp_path_factory.mktemp("llama"), "llama")) as llm:
        yield llm


def recapture_with(llm, extra, prefill_tokens=0):
    """Gives the real model one more step on its hidden states, which must not change them."""

    def change(runner):
        if hook := getattr(runner, "test_hook", None):
            hook.remove()
        norm = runner.model.model.norm
        runner.test_hook = norm.register_forward_hook(lambda _, args, x: extra(x))
        runner.graphs.capture(runner._dummy_run, prefill_tokens)
        runner.graphs.steps.clear()

    on_runner(llm, change)
    llm.reset_prefix_cache()


def test_an_operator_that_we_lack_costs_a_break(llama):
    recapture_with(llama, lambda x: x.flip(-1).flip(-1))
    check(llama)
    assert "eager" not in graph_steps(llama)
    assert noted("2 x aten.flip")


def test_a_branch_on_the_token_count_gets_a_graph_for_each_size(llama):
    recapture_with(llama, lambda x: x * 1 if x.shape[-2] > 3 else x + 0, prefill_tokens=50)
    check(llama)
    served = on_runner(llama, lambda runner: [tuple(g.tokens) for g in runner.graphs.all()])
    assert {(1,), (2,), (3,), (4,), (50,)} <= set(served)
    before = graph_steps(llama)
    assert_parity(llama, llama.generate(random_prompts([1, 50])[1], scored(1), use_tqdm=False))
    assert graph_steps(llama) == before | {"replayed": before["replayed"] + 1}


def test_control_flow_on_data_runs_eagerly_and_says_so_once(llama):
    for _ in range(2):
        recapture_with(llama, lambda x: x if x.isfinite().all() else x * 0)
    check(llama)
    assert "replayed" not in graph_steps(llama)
    (message,) = noted("runs eagerly, with no graph")
    assert "depend on data" in message
