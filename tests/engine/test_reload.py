"""reload_weights gives a running engine all of the new weights, or none."""

import shutil

import pytest
from safetensors.torch import load_file

from tests.engine import tiny
from tests.engine.parity import assert_parity, bits, graph_steps, random_prompts, scored
from tests.engine.test_checkpoints import without


def answers(llm):
    return llm.generate(random_prompts([70]), scored(), use_tqdm=False)


def reload(llm, folder):
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})


def assert_serves(llm, folder):
    llm.model_config.model = str(folder)
    assert_parity(llm, answers(llm))


def broken_copies(good, root):
    (root / "empty").mkdir()
    yield root / "empty", "Cannot find any model weights"
    file = shutil.copytree(good, root / "cut") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    yield root / "cut", "SafetensorError"
    for size in (96, 104):
        other = tiny.save(root / str(size), "llama", intermediate_size=size)
        yield other, rf"down_proj.weight is \[72, {size}\], and this model needs \[72, 100\]"
    yield without(shutil.copytree(good, root / "mlp"), "1.mlp"), "lacks some of model.layers.1.mlp"
    yield without(shutil.copytree(good, root / "short"), "layers.1"), "model.layers.1"


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.full)])
def test_reloading(tmp_path, monkeypatch, ranks):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    first, second = (
        tiny.save(
            tmp_path / str(spread), "llama", tie_word_embeddings=True, initializer_range=spread
        )
        for spread in (0.12, 0.2)
    )
    with tiny.start(first, enable_sleep_mode=True, tensor_parallel_size=ranks) as llm:
        before = [*map(bits, answers(llm))]  # It fills the prefix cache too.
        for folder, cause in broken_copies(second, tmp_path):
            with pytest.raises(Exception, match=f"old weights remain.*{cause}"):
                reload(llm, folder)
            assert [*map(bits, answers(llm))] == before
        llm.collective_rpc("reload_weights")  # From the first folder, still.
        assert [*map(bits, answers(llm))] == before
        reload(llm, second)
        assert_serves(llm, second)
        assert graph_steps(llm)["eager"] == 1  # The warm-up.

        llm.sleep()
        reload(llm, first)
        llm.llm_engine.engine_core.recapture_model()
        llm.wake_up()
        assert [*map(bits, answers(llm))] == before

        def in_two_parts(worker):
            weights = [*load_file(second / "model.safetensors").items()]
            worker.reload_weights(iter(weights[:9]))
            worker.reload_weights(iter(weights[9:]))

        llm.collective_rpc(in_two_parts)
        assert llm.reset_prefix_cache()
        assert_serves(llm, second)
