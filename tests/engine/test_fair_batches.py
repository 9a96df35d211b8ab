"""The texts of several API requests take turns in the scheduler."""

import pytest
import transformers as hf
from vllm import EngineArgs, PoolingParams
from vllm.v1.request import Request

import hijacks
from tests.unit.test_policies import BLOCK, scheduler_of


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["fair_batches"], ["large-0", "short-0", "large-1"]),
        ([], ["large-0", "large-1", "large-2"]),
    ],
)
def test_a_short_request_is_in_the_next_step(tmp_path, names, expected):
    hijacks.install()
    hf.LlamaConfig(architectures=["LlamaForCausalLM"], dtype="bfloat16").save_pretrained(tmp_path)
    options = {"max_model_len": 64, "max_num_seqs": 3, "enable_prefix_caching": False}
    config = EngineArgs(
        str(tmp_path), runner="pooling", skip_tokenizer_init=True, block_size=BLOCK, **options
    ).create_engine_config()
    config.cache_config.num_gpu_blocks = 100
    scheduler = scheduler_of(config, *names)
    for name in (*(f"large-{index}" for index in range(20)), "short-0"):
        scheduler.add_request(
            Request(f"embd-{name}-0a1b2c3d", [5], None, PoolingParams(task="embed"))
        )
    assert [*scheduler.schedule().num_scheduled_tokens] == [f"embd-{x}-0a1b2c3d" for x in expected]
    assert len(scheduler.waiting) == 18
