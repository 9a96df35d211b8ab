import random

import pytest
import torch

import hijacks
from hw_plugin.native.library import FLOAT_TYPES


@pytest.fixture(autouse=True)
def _installed():
    hijacks.install()


def create(
    dtype=torch.float32, heads=2, size=4, hints=None, engine="VLLM", use_mla=False, **options
):
    from lmcache.inprocess.v1 import gpu_connector
    from lmcache.inprocess.v1.config import LMCacheEngineConfig
    from lmcache.inprocess.v1.metadata import LMCacheMetadata
    from lmcache.utils import EngineType

    ranks = {"world_size": 1, "local_world_size": 1, "worker_id": 0, "local_worker_id": 0}
    shape = 3, 2, 16, heads, size
    metadata = LMCacheMetadata("m", **ranks, kv_dtype=dtype, kv_shape=shape, use_mla=use_mla)
    config = LMCacheEngineConfig.from_defaults(**options)
    return gpu_connector.CreateGPUConnector(config, metadata, EngineType[engine], hints)


def buffers(connector, spans, dtype, memory_format):
    from lmcache.v1.memory_allocators.tensor_memory_allocator import TensorMemoryAllocator
    from lmcache.v1.memory_management import MemoryFormat

    allocator = TensorMemoryAllocator(torch.empty(1 << 20, dtype=torch.uint8))
    shapes = (connector.get_shape(end - start) for start, end in spans)
    return [allocator.allocate(shape, dtype, MemoryFormat[memory_format]) for shape in shapes]


def paged_trip(connector, spans, dtype, saved, loaded, damage=lambda buffer: None):
    chunks = buffers(connector, spans, dtype, "KV_2LTD")
    connector.batched_from_gpu(chunks, *zip(*spans, strict=True), **saved)
    damage(chunks[-1])
    connector.batched_to_gpu(chunks, *zip(*spans, strict=True), **loaded)
    return chunks[0].tensor[:, 1]


def layerwise_trip(connector, spans, dtype, saved, loaded, damage=lambda buffer: None):
    layers = [buffers(connector, spans, dtype, "KV_T2D") for _ in range(3)]
    assert len(list(connector.batched_from_gpu(layers, *zip(*spans, strict=True), **saved))) == 4
    damage(layers[1][-1])
    loader = connector.batched_to_gpu(*zip(*spans, strict=True), **loaded)
    next(loader)
    for chunks in layers:
        loader.send(chunks)
    next(loader)
    return layers[1][0].tensor.transpose(0, 1)


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("trip", [paged_trip, layerwise_trip])
def test_a_round_trip_is_bit_exact(trip, dtype):
    rng, bits = random.Random(0), torch.int32 if dtype == torch.float32 else torch.int16
    torch.manual_seed(0)
    for _ in range(40):
        heads, block, size = (
            rng.choice([1, 3, 4]),
            rng.choice([1, 3, 4, 32]),
            rng.choice([1, 20, 64]),
        )
        tokens, layout, physical = (
            rng.randint(1, 50),
            rng.choice(["HND", "NHD"]),
            rng.random() < 0.5,
        )
        cached = rng.choice([0, rng.randrange(tokens)])
        order = (heads, block) if layout == "HND" else (block, heads)
        # Any bits at all, NaNs included.
        source = torch.randint(-(2**15), 2**15, (3, 60 // block + 1, *order, 2 * size), dtype=bits)
        stored = source, torch.zeros_like(source)
        logical = [x if layout == "HND" else x.transpose(2, 3) for x in stored]
        given = [x.view(dtype).unbind() for x in (stored if physical else logical)]
        old, new = (torch.tensor(rng.sample(range(60), tokens)) for _ in range(2))
        connector = create(
            dtype, heads, size, {"kv_layout": layout}, use_layerwise=trip is layerwise_trip
        )
        spans = [(start, min(start + 16, tokens)) for start in range(0, tokens, 16)]
        saved = {"kvcaches": given[0], "slot_mapping": old}
        loaded = {"kvcaches": given[1], "slot_mapping": new, "vllm_cached_tokens": cached}
        chunk = trip(connector, spans, dtype, saved, loaded)[..., : heads * size]
        held = logical[0][:, old // block, :, old % block]  # [tokens, layers, heads, 2 * size]
        expected = torch.zeros_like(logical[1])
        expected[:, new[cached:] // block, :, new[cached:] % block] = held[cached:]
        assert torch.equal(logical[1], expected)
        assert torch.equal(chunk.view(bits), torch.stack(held[:16, 1].chunk(2, -1)).flatten(2))
        assert torch.equal(torch.cat(connector.restored), new[cached:])


@pytest.mark.parametrize("trip", [paged_trip, layerwise_trip])
def test_a_chunk_with_any_bit_changed_is_not_restored(trip):
    rng = random.Random(0)

    def flip_a_bit(buffer):
        data = buffer.tensor.view(-1).view(torch.uint8)
        data[rng.choice([0, -1, rng.randrange(len(data))])] ^= 1 << rng.randrange(8)

    for _ in range(50):
        connector = create(use_layerwise=trip is layerwise_trip)
        step = {"kvcaches": torch.rand(3, 1, 2, 32, 8).unbind(), "slot_mapping": torch.arange(20)}
        trip(connector, [(0, 16), (16, 20)], torch.float32, step, step, flip_a_bit)
        assert torch.cat(connector.restored).tolist() == [*range(16)]


@pytest.mark.parametrize(
    "options",
    [
        {"enable_blending": True},
        {"use_gpu_connector_v3": True},
        {"use_mla": True},
        {"remote_serde": "cachegen", "remote_url": "redis://127.0.0.1:1"},
        {"hints": {"kv_layout": "BLNHC"}},
    ],
    ids=str,
)
def test_what_we_lack_is_refused_by_name(options):
    name = next(iter(options)).replace("hints", "kv_layout BLNHC")
    with pytest.raises(ValueError, match=rf"{name}.* is not supported on cpu.*\. \w+"):
        create(**options)


def test_a_buffer_or_cache_of_another_shape_is_refused():
    connector, step = create(), {"slot_mapping": torch.arange(8)}
    (buffer,) = buffers(connector, [(0, 5)], torch.float32, "KV_2LTD")
    with pytest.raises(ValueError, match=r"not KV_2LTD \[2, 3, 8, 10\]"):
        connector.to_gpu(buffer, 0, 8, kvcaches=[torch.zeros(1, 2, 8, 8)] * 3, **step)
    with pytest.raises(ValueError, match="3 layers of 2 heads of 4"):
        connector.to_gpu(buffer, 0, 5, kvcaches=[torch.zeros(1, 2, 8, 6)] * 3, **step)


def test_other_engines_and_devices_go_to_the_original(monkeypatch):
    assert type(create(engine="MOCK")).__name__ == "MockGPUConnector"
    monkeypatch.setattr("lmcache.torch_device_type", "other")
    with pytest.raises(RuntimeError, match="No supported"):
        create()


def test_without_the_hijack_there_is_no_connector():
    hijack = hijacks.declared()["lmcache_connector"]
    hijack.undo()
    try:
        with pytest.raises(RuntimeError, match="No supported cpu connector"):
            create()
    finally:
        hijack.install()
