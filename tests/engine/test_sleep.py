"""Sleep mode gives memory back, and changes no answer."""

import shutil
from pathlib import Path

import pytest
import torch

from hw_plugin.features.sleep import worker as sleep
from tests.engine import tiny
from tests.engine.parity import bits, graph_steps, on_runner, random_prompts, scored

full = pytest.mark.full
LARGER = tiny.WHOLE_GROUPS | {"vocab_size": 4000}


def written_bytes(llm):
    """Of the weights and of the cache. A page that has been given back reads as zeros."""

    def count(runner):
        caches = (cache.flatten().view(torch.uint8) for cache in runner.kv_caches)
        groups = sleep._weights((model for model, _ in runner.networks())), caches
        return [sum(int(each.count_nonzero()) for each in group) for group in groups]

    return on_runner(llm, count)


def take_the_last_ranks_folder_away(worker):
    if worker.rank == worker.parallel_config.world_size - 1:
        sleep.Path = lambda *parts: Path("/dev/null")


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"dtype": "bfloat16"}),
        pytest.param("mixtral", {"quantization": "hw_int4"}, marks=full),
        pytest.param("lfm2", {}, marks=full),
        pytest.param("qwen2", {"tensor_parallel_size": 2, "enable_lora": True}, marks=full),
    ],
)
def test_sleeping_and_waking(tmp_path, monkeypatch, family, options):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    model, prompts = tiny.save(tmp_path / "model", family, **LARGER), random_prompts([70, 5])

    def answers():
        return [*map(bits, llm.generate(prompts, scored(), use_tqdm=False))]

    with tiny.start(model, enable_sleep_mode=True, **options) as llm:
        before = answers()
        shutil.rmtree(model)
        for level in (1, 2):
            weights, cache = written_bytes(llm)
            assert cache
            llm.sleep(level)
            asleep = written_bytes(llm)
            assert asleep[0] < weights / 4
            assert asleep[1] == 0
            for tags in [None] if level == 1 else [["weights"], ["kv_cache"]]:
                llm.wake_up(tags)
            assert answers() == before
        assert graph_steps(llm)["eager"] == 1  # The warm-up.
        llm.collective_rpc(take_the_last_ranks_folder_away)
        with pytest.raises(Exception, match="Set VLLM_CACHE_ROOT"):
            llm.sleep()
        llm.wake_up()
        assert answers() == before
