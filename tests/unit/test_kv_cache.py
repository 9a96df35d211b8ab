import pytest
from vllm.engine.arg_utils import EngineArgs

from hw_plugin import Refusal
from hw_plugin.host import Memory
from hw_plugin.worker import kv_cache
from hw_plugin.worker.kv_cache import GIB
from tests.engine.parity import SMOL

BLOCK = 1 << 20


def size(free, per_request, **options):
    config = EngineArgs(SMOL, **{"max_num_seqs": 16} | options).create_engine_config()
    return kv_cache.size(config, per_request, BLOCK, Memory(64 * GIB, free))


def test_the_default():
    assert 9.9 * GIB < size(40 * GIB, GIB) < 10 * GIB
    assert size(40 * GIB, GIB // 16) == GIB + BLOCK, "no more than the model can use"
    assert size(40 * GIB, 30 * GIB) == 30 * GIB + BLOCK, "one full-length request at least"
    with pytest.raises(Refusal, match="Lower --max-model-len"):
        size(40 * GIB, 40 * GIB)
    assert size(40 * GIB, 40 * GIB, max_model_len=-1) > 39 * GIB


def test_what_the_user_asks_for(monkeypatch):
    assert size(40 * GIB, GIB, kv_cache_memory_bytes=123456) == 123456
    assert 24 * GIB < size(40 * GIB, GIB, gpu_memory_utilization=0.5) < 32 * GIB
    with pytest.raises(Refusal, match="--gpu-memory-utilization asks for"):
        size(40 * GIB, GIB, gpu_memory_utilization=0.9)
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", " 2")
    assert size(40 * GIB, GIB) == 2 * GIB
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "4GB")
    with pytest.raises(ValueError, match="Give whole GiB"):
        size(40 * GIB, GIB)
