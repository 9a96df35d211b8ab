import ctypes
import mmap
import re

import pytest
import torch
from vllm.engine.arg_utils import EngineArgs

from hw_plugin import Refusal
from hw_plugin.host import Memory
from hw_plugin.worker import kv_cache
from hw_plugin.worker.kv_cache import GIB
from tests.engine.parity import SMOL

BLOCK = 1 << 20


def size(free, per_request, **options):
    config = EngineArgs(SMOL, **{"max_num_seqs": 16} | options).create_engine_config()
    return kv_cache.size(
        config, lambda length: per_request * length // 8192, BLOCK, Memory(64 * GIB, free)
    )


def test_the_default():
    assert 9.9 * GIB < size(40 * GIB, GIB) < 10 * GIB
    assert size(40 * GIB, GIB // 16) == GIB + BLOCK, "no more than the model can use"
    assert size(40 * GIB, 30 * GIB) == 30 * GIB + BLOCK, "one full-length request at least"


def test_a_context_that_does_not_fit():
    assert 35 * GIB < size(40 * GIB, 80 * GIB) < 36 * GIB
    with pytest.raises(Refusal, match=r"Pass --max-model-len 36\d\d or less") as refusal:
        size(40 * GIB, 80 * GIB, max_model_len=8192)
    advised = int(re.search(r"--max-model-len (\d+)", str(refusal.value))[1])
    assert size(40 * GIB, 80 * GIB, max_model_len=advised) < 36 * GIB


def test_what_the_user_asks_for(monkeypatch):
    assert size(40 * GIB, GIB, kv_cache_memory_bytes=123456) == 123456
    with pytest.raises(Refusal, match="--kv-cache-memory-bytes asks for"):
        size(40 * GIB, GIB, kv_cache_memory_bytes=41 * GIB)
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", " 2")
    assert size(40 * GIB, GIB) == 2 * GIB
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "4GB")
    with pytest.raises(ValueError, match="Give whole GiB"):
        size(40 * GIB, GIB)


def test_a_share_for_a_gpu_only_lowers_the_default():
    assert size(40 * GIB, GIB, gpu_memory_utilization=0.9) == size(40 * GIB, GIB)
    assert GIB < size(40 * GIB, GIB, gpu_memory_utilization=0.125) < 8 * GIB
    with pytest.raises(Refusal, match="raise --gpu-memory-utilization"):
        size(40 * GIB, GIB, gpu_memory_utilization=0.01)


def test_the_cache_takes_no_memory_until_it_is_written():
    with kv_cache.HugePages(BLOCK):
        cache = torch.zeros(64 * BLOCK, dtype=torch.int8)

    def resident_pages():
        found = (ctypes.c_char * (len(cache) // mmap.PAGESIZE))()
        ctypes.CDLL(None).mincore(ctypes.c_void_p(cache.data_ptr()), len(cache), found)
        return sum(found.raw)

    assert resident_pages() == 0
    cache[0] = 1
    assert 0 < resident_pages() <= 2 * BLOCK // mmap.PAGESIZE
