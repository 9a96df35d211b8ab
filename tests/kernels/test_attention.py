import itertools
from functools import partial

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from hw_plugin.config.model import TRAILER_BYTES
from hw_plugin.native import ops
from hw_plugin.native.library import KernelError
from tests.kernels.values import assert_close, strided


def reference(q, k, v, scale, window=None, soft_cap=None, slopes=None, sinks=None, causal=True):
    k, v = (x.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * scale
    if soft_cap:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    distance = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    if slopes is not None:
        scores += slopes[:, None, None].double() * distance
    if causal:
        scores.masked_fill_((distance > 0) | (distance <= -(window or len(k))), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.double()[:, None, None].expand(-1, len(q), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(k)], v)


def masked(*parts, mask, scale):
    parts = (part.double().transpose(0, 1) for part in parts)
    return sdpa(*parts, mask, scale=scale, enable_gqa=True).transpose(0, 1)


def dequantized(held, key_size):
    """The key and the value of each token and head of an 8-bit cache."""
    codes = held[..., :-TRAILER_BYTES].view(torch.int8).double()
    trailer = held[..., -TRAILER_BYTES:].clone(memory_format=torch.contiguous_format)
    scales, outliers = trailer.view(torch.bfloat16), trailer.view(torch.int16)[..., 2:].long()
    codes.scatter_add_(-1, outliers & 1023, (outliers >> 10).double() * 256)
    return codes[..., :key_size] * scales[..., :1], codes[..., key_size:] * scales[..., 1:2]


def with_outliers(rng, key):
    """In most of the tokens."""
    channels = rng.sample(range(key.shape[-1]), min(key.shape[-1], rng.randint(1, 8)))
    key[..., channels] *= 1 + 9 * (torch.rand(len(key), 1, 1) < 0.8).to(key.dtype)
    return key


@pytest.fixture(autouse=True)
def _note_the_build(request):
    global DOT_PRODUCT
    DOT_PRODUCT = request.node.callspec.params["remote"].endswith(("bf16", "amx"))


def assert_attended(out, attend, query, key, value, eight_bits=False):
    """Allows for the rounding of the operands, as far as each path rounds them, and no further."""
    expected = attend(query, key, value)
    if eight_bits:
        # Queries and weights have 15 bits. Their errors add up at random, over channels and keys.
        scores = query.abs().max() / 15000 * key.norm(dim=-1).max() * key.shape[-1] ** -0.5
        slack = scores * attend(query, key, value.abs()) + 2**-13 * value.abs().max()
    elif DOT_PRODUCT and query.dtype == torch.bfloat16 and query.shape[-1] % 8 == 0:
        slack = 2**-8 * attend(query, key, value.abs())  # Each weight is a bfloat16.
    else:
        return assert_close(out, expected, 1e-5)
    assert_close(out, out.double().clamp(expected - slack, expected + slack), 1e-5)


def check(rng, dtype, requests, size, group, kv_heads=2, eight_bits=False, **options):
    """`requests` are (queries, length). Every slot that no request owns holds NaN."""
    block_size = rng.choice([1, 7, 16, 32])
    counts = [-(-length // block_size) for _, length in requests]
    blocks = iter(rng.sample(range(sum(counts) + 1), sum(counts)))
    cache = torch.full((sum(counts) + 1, kv_heads, block_size, 2 * size), torch.nan, dtype=dtype)
    if eight_bits:
        cache = torch.full((*cache.shape[:3], 2 * size + TRAILER_BYTES), 255, dtype=torch.uint8)
    table = torch.full((len(requests), max(counts) + 1), -5, dtype=torch.int32)
    starts = [0, *itertools.accumulate(queries for queries, _ in requests)]
    query = strided(rng, starts[-1], kv_heads * group, size, dtype=dtype)
    options["scale"], held = size**-0.5, []
    for index, (queries, length) in enumerate(requests):
        table[index, : counts[index]] = torch.tensor([*itertools.islice(blocks, counts[index])])
        positions = torch.arange(length)
        slots = table[index, positions // block_size] * block_size + positions % block_size
        k, v = (strided(rng, length, kv_heads, size, dtype=dtype) for _ in range(2))
        ops.write_kv(cache, with_outliers(rng, k) if eight_bits else k, v, slots)
        if eight_bits:
            k, v = dequantized(cache[slots // block_size, :, slots % block_size], size)
        held.append((slice(starts[index], starts[index] + queries), k, v))
    out = torch.full(query.shape, torch.nan, dtype=dtype)
    lengths = torch.tensor([length for _, length in requests], dtype=torch.int32)
    ops.attention(out, query, cache, torch.tensor(starts).int(), lengths, table, **options)
    for rows, k, v in held:
        if len(out[rows]):
            assert_attended(out[rows], partial(reference, **options), query[rows], k, v, eight_bits)


def mixed(rng, longest=120):
    lengths = [rng.randint(1, longest) for _ in range(rng.randint(1, 3))]
    return [(rng.choice([1, min(n, 3), rng.randint(1, n), n]), n) for n in lengths]


@pytest.mark.parametrize("size", [1, 5, 16, 40, 64, 67, 136, 512])
def test_head_sizes(rng, dtype, size):
    check(rng, dtype, [(1, 37), (19, 24)], size, group=2, kv_heads=1)
    check(rng, dtype, [(1, 37), (19, 24)], size, group=2, kv_heads=1, eight_bits=True)


def test_mixed_batches_with_every_mix_of_options(rng, dtype):
    for window, soft_cap, alibi, sinks in itertools.product([False, True], repeat=4):
        group = rng.choice([1, 2, 3, 4, 5, 9])
        check(
            rng,
            dtype,
            mixed(rng),
            rng.randint(2, 24),
            group,
            eight_bits=rng.random() < 0.4,
            window=rng.choice([1, 5, 33, 100]) if window else None,
            soft_cap=rng.choice([0.7, 50.0]) if soft_cap else None,
            slopes=torch.rand(2 * group) / 4 if alibi else None,
            sinks=strided(rng, 2 * group, dtype=dtype, scale=3) if sinks else None,
        )


def test_long_requests_are_split_and_merged(rng, dtype):
    check(rng, dtype, [(1, 1500)], 16, 3, sinks=torch.randn(6))
    check(rng, dtype, [(4, 700)], 16, 4, kv_heads=1, eight_bits=True)
    check(rng, dtype, [(150, 400), (0, 9), (1, 700)], 8, 1, window=250)


@pytest.mark.parametrize("window", [None, 2, 97])
def test_drafts_that_straddle_a_block_of_keys(rng, dtype, window):
    requests = [(3, length) for length in (96, 97, 98, 99, 194, 700)]
    check(rng, dtype, requests, 16, 1, window=window, slopes=torch.rand(2) / 4)
    check(rng, dtype, requests[-1:], 16, 1, kv_heads=1, window=window, eight_bits=True)


def test_eight_bits_are_within_half_a_step_and_keep_what_is_not_finite(rng, dtype):
    k, v = (strided(rng, 40, 2, 21, dtype=dtype) for _ in range(2))
    k *= torch.logspace(-4, 3, 40)[:, None, None].to(dtype)
    v[0], v[1, 0, 20], v[1, 1, 3] = 0, torch.nan, -torch.inf
    cache = torch.empty(1, 2, 40, 42 + TRAILER_BYTES, dtype=torch.uint8)
    ops.write_kv(cache, k, v, torch.arange(40))
    for given, held in zip((k, v), dequantized(cache[0].transpose(0, 1), 21), strict=True):
        finite = given.isfinite().all(-1)
        assert held[~finite].isnan().all()
        step = given.double().abs().amax(-1, True) / 127 * (1 + 2**-7)
        assert ((held - given).abs() <= step / 2)[finite].all()


@pytest.mark.parametrize("size", [64, 576])
def test_a_keys_outliers_do_not_coarsen_its_other_channels(rng, dtype, size):
    key = torch.rand(60, 1, size) * 2 - 1
    for row, largest in zip(key[:, 0], torch.logspace(0.6, 3, 60), strict=True):
        channels = rng.sample(range(size), rng.randint(1, 8))
        row[channels] = (torch.rand(len(channels)) * 2 - 1) * largest
        row[channels[0]] = rng.choice([-1, 1]) * largest
    key, cache = key.to(dtype), torch.empty(1, 1, 60, size + 1 + TRAILER_BYTES, dtype=torch.uint8)
    ops.write_kv(cache, key, key[..., :1], torch.arange(60))
    step = (key.double().abs().amax(-1, True) / 8063).clamp(min=1 / 127) * (1 + 2**-7)
    assert ((dequantized(cache[0].transpose(0, 1), size)[0] - key).abs() <= step / 2).all()


@pytest.mark.parametrize("queries", [1, 40])
def test_the_largest_integers_do_not_overflow(queries):
    key, value = torch.ones(96, 1, 576), torch.ones(96, 1, 576)
    key[..., :8], key[1::2], value[1::2] = 63.4, -1, -1
    cache = torch.empty(1, 1, 96, 2 * 576 + TRAILER_BYTES, dtype=torch.uint8)
    ops.write_kv(cache, key, value, torch.arange(96))
    assert (one_request(torch.ones(queries, 1, 576), cache, 576) - 1).abs().max() < 0.01
    ops.write_kv(cache, key, value.abs(), torch.arange(96))
    assert (one_request(torch.zeros(queries, 1, 576), cache, 576) - 1).abs().max() < 0.01


def test_a_damaged_token_spoils_no_earlier_one(rng):
    cache = torch.empty(1, 1, 60, 48 + TRAILER_BYTES, dtype=torch.uint8)
    ops.write_kv(cache, *torch.randn(2, 60, 1, 24), torch.arange(60))
    query = torch.randn(60, 2, 24)
    before = one_request(query, cache, 24)
    cache[0, 0, 50:].random_(256)
    assert torch.equal(one_request(query, cache, 24)[:50], before[:50])
    one_request(query[-1:], cache, 24)  # The sanitizers watch where its outliers lead.


@pytest.mark.parametrize(("rank", "rotary"), [(512, 64), (21, 12)])
def test_an_8_bit_latent_cache(rng, dtype, rank, rotary):
    query, latent = strided(rng, 9, 5, rank + rotary, dtype=dtype), torch.randn(100, 1, rank)
    cache = torch.empty(1, 1, 100, rank + rotary + TRAILER_BYTES, dtype=torch.uint8)
    ops.write_kv(cache, with_outliers(rng, torch.randn(100, 1, rotary)), latent, torch.arange(100))
    rope, latent = dequantized(cache[0].transpose(0, 1), rotary)
    out, key = one_request(query, cache, rank), torch.cat([latent, rope], -1)
    assert_attended(out, partial(reference, scale=0.1), query, key, latent, eight_bits=True)
    assert torch.equal(one_request(query[-1:], cache, rank), out[-1:])


def one_request(query, cache, value_size, **options):
    out = query.new_empty(*query.shape[:2], value_size)
    batch = torch.tensor([0, len(query)]), torch.tensor([cache.shape[2]]), torch.tensor([[0]])
    ops.attention(out, query, cache, *batch, scale=0.1, **options)
    return out


@pytest.mark.parametrize(
    ("size", "value_size", "latent"), [(576, 512, True), (13, 9, True), (7, 20, False)]
)
def test_values_of_another_size_than_keys(request, rng, dtype, size, value_size, latent):
    query, key = strided(rng, 9, 5, size, dtype=dtype), strided(rng, 100, 1, size, dtype=dtype)
    value = key[..., :value_size] if latent else strided(rng, 100, 1, value_size, dtype=dtype)
    halves = (value, key[..., value_size:]) if latent else (key, value)
    cache = key.new_empty(1, 1, 100, sum(half.shape[-1] for half in halves))
    ops.write_kv(cache, *halves, torch.arange(100))
    out = one_request(query, cache, value_size)
    isa = request.node.callspec.params["remote"].split("-")[1]
    # These instruction sets round such latents to integers, whose error the tests below bound.
    rounds = isa in ("avx2", "avx2_vnni", "avx512", "avx512_vnni")
    if not rounds or (size, dtype) != (576, torch.bfloat16):
        assert_attended(out, partial(reference, scale=0.1), query, key, value)
    assert torch.equal(one_request(query[-1:], cache, value_size), out[-1:])


@pytest.mark.parametrize("outliers", [1, 4])
def test_latent_attention_adds_less_error_than_its_cache_of_bfloat16(rng, outliers):
    query, exact = torch.randn(20, 16, 576), torch.randn(200, 1, 576)
    exact[..., 7:512:100] *= outliers
    exact[..., :512] /= 20  # As in DeepSeek, whose rotary keys are the larger part.
    held = exact.bfloat16()
    out = one_request(query, held[None].transpose(1, 2), 512)
    unrounded, expected = (reference(query, key, key[..., :512], 0.1) for key in (exact, held))
    assert (out - expected).norm() < 0.5 * (expected - unrounded).norm()


def test_latent_attention_has_the_same_bits_in_any_chunk(rng, set_threads):
    query = torch.randn(12, 16, 576).bfloat16()
    cache = torch.randn(1, 1, 500, 576).bfloat16()
    cache[0, 0, -1, rng.choice([3, 570])] = rng.choice([torch.nan, torch.inf])
    whole = one_request(query, cache, 512)
    assert whole[:-1].isfinite().all() and whole[-1].isnan().any()
    for first, last in (0, 1), (10, 11), (1, 3), (3, 11):
        set_threads(rng.choice([1, 3]))
        part = one_request(query[first:last], cache[:, :, : 488 + last], 512)
        assert torch.equal(part, whole[first:last])


@pytest.mark.parametrize("queries", [1, 5])
def test_the_largest_latents_overflow_nothing(queries):
    query, cache = torch.ones(queries, 16, 576).bfloat16(), torch.ones(1, 1, 192, 576).bfloat16()
    cache[0, 0, 1::50] = -1
    key = cache[0].transpose(0, 1)
    assert_close(one_request(query, cache, 512), reference(query, key, key[..., :512], 0.1), 1e-3)


@pytest.mark.parametrize("queries", [3, 150])
def test_the_tokens_of_an_image_see_one_another(rng, dtype, queries):
    place = torch.arange(200)
    visible = place + 1
    visible[60:130], visible[190:199] = 130, 199
    query, cache = (
        strided(rng, queries, 1, 8, dtype=dtype),
        strided(rng, 1, 1, 200, 16, dtype=dtype),
    )
    mask = (place < visible[:, None]) & (place > place[:, None] - 50)
    out = one_request(query, cache, 8, window=50, visible=visible[-queries:])
    attend = partial(masked, mask=mask[-queries:], scale=0.1)
    assert_attended(out, attend, query, *cache[0].transpose(0, 1).chunk(2, -1))
    with pytest.raises(KernelError, match="visible must rise"):
        one_request(query, cache, 8, visible=visible[-queries:] + 1)


def test_cross_attention_sees_every_key_of_the_cache(rng, dtype):
    check(rng, dtype, [(1, 300), (40, 7), (3, 1), (20, 130)], 24, 2, causal=False)


def test_packed_sequences_attend_both_ways(rng, dtype):
    for window, crossed in ((None, False), (None, True), (1, False), (7, False), (110, False)):
        size, group = rng.randint(2, 40), rng.choice([1, 2, 5])
        queries = [rng.randint(1, 3), 0, rng.randint(4, 60), rng.randint(130, 220)]
        keys = [rng.randint(1, 150) for _ in queries] if crossed else queries
        q = strided(rng, sum(queries), 2 * group, size, dtype=dtype)
        k, v = (strided(rng, sum(keys), 2, size, dtype=dtype) for _ in range(2))
        starts = (torch.tensor([0, *itertools.accumulate(n)]) for n in (queries, keys))
        outs = ops.packed_attention(q, k, v, *starts, 0.3, window).split(queries)
        for out, *parts in zip(outs, q.split(queries), k.split(keys), v.split(keys), strict=True):
            place = torch.arange(len(out))
            mask = (place - place[:, None]).abs() < window if window else None
            assert_attended(out, partial(masked, mask=mask, scale=0.3), *parts)


@pytest.mark.parametrize("by_key", [False, True])
def test_a_bias_for_each_distance(rng, dtype, by_key):
    size, reach, columns = rng.choice([5, 16, 40]), rng.randint(0, 60), rng.randint(1, 30)
    lengths = [rng.randint(1, 3), 0, rng.randint(4, 60), rng.randint(130, 220)]
    qkv = [strided(rng, sum(lengths), 2, size, dtype=dtype) for _ in range(3)]
    tables = [
        strided(rng, sum(lengths), 2, columns, dtype=torch.float32) for _ in range(1 + by_key)
    ]
    buckets = torch.randint(columns, [2 * reach + 1], dtype=torch.int32)
    starts, out = torch.tensor([0, *itertools.accumulate(lengths)]), torch.empty_like(qkv[0])
    ops.relative_attention(out, qkv, starts, 0.3, ops.RelativeBias(buckets, *tables))
    for own, q, k, v, *rows in zip(*(x.split(lengths) for x in (out, *qkv, *tables)), strict=True):
        place = torch.arange(len(own))
        column = buckets[(place - place[:, None]).clamp(-reach, reach) + reach].long()
        bias = rows[0][place[:, None], :, column] + (rows[1][place, :, column] if by_key else 0)
        attend = partial(masked, mask=bias.double().permute(2, 0, 1), scale=0.3)
        assert_attended(own, attend, q, k, v)
    with pytest.raises(KernelError, match=r"bucket .* is outside"):
        ops.relative_attention(out, qkv, starts, 1, ops.RelativeBias(buckets + columns, *tables))


@pytest.mark.parametrize(
    ("key_starts", "message"),
    [
        ([0, 2, 5], "must run from 0"),
        ([0, 9, 4], "must not decrease"),
        ([0, 4], "key_starts has shape"),
        ([0, 0, 4], "shorter than its query"),
    ],
)
def test_bad_packed_attention_raises(key_starts, message):
    x = torch.zeros(4, 2, 8)
    with pytest.raises(KernelError, match=message):
        ops.packed_attention(x, x, x, torch.tensor([0, 2, 4]), torch.tensor(key_starts), 1)


def test_the_cache_holds_each_token_as_key_then_value(rng, dtype):
    cache = torch.zeros(3, 2, 4, 10, dtype=dtype)
    k, v = (strided(rng, 3, 2, 5, dtype=dtype) for _ in range(2))
    ops.write_kv(cache, k, v, torch.tensor([11, -1, 1]))
    expected = torch.zeros_like(cache)
    expected[2, :, 3], expected[0, :, 1] = torch.cat([k, v], -1)[[0, 2]]
    assert torch.equal(cache, expected)


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("block 3 is outside", {"block_table": torch.tensor([[0, 3]])}),
        ("block -1 is outside", {"block_table": torch.tensor([[-1, 0]])}),
        ("outruns its block table", {"lengths": torch.tensor([9])}),
        ("shorter than its query", {"lengths": torch.tensor([1])}),
        ("must run from 0", {"query_starts": torch.tensor([0, 3])}),
        ("query_starts has shape", {"query_starts": torch.tensor([0])}),
        ("multiple of the KV heads", {"cache": torch.zeros(3, 3, 4, 16)}),
        ("cache has shape", {"cache": torch.zeros(3, 2, 4, 8)}),
        ("out has shape", {"out": torch.zeros(1, 4, 8)}),
        ("slopes has shape", {"slopes": torch.zeros(3)}),
        ("from 1 to 576", {"query": torch.zeros(2, 4, 577), "cache": torch.zeros(3, 2, 4, 585)}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_attention_raises(message, change):
    good = {
        "out": torch.zeros(2, 4, 8),
        "query": torch.zeros(2, 4, 8),
        "cache": torch.zeros(3, 2, 4, 16),
        "query_starts": torch.tensor([0, 2]),
        "lengths": torch.tensor([6]),
        "block_table": torch.tensor([[0, 2]]),
    }
    ops.attention(**good, scale=1)
    with pytest.raises(KernelError, match=message):
        ops.attention(**good | change, scale=1)


def test_chunks_are_gathered_and_scattered_bit_for_bit(rng, dtype):
    for _ in range(6):
        heads, size, block = (
            rng.randint(1, 5),
            rng.choice([1, 7, 32, 64, 80]),
            rng.choice([1, 5, 32]),
        )
        caches = [
            strided(rng, 70 // block + 1, heads, block, 2 * size, dtype=dtype) for _ in range(2)
        ]
        slots = torch.tensor(rng.sample(range(70), rng.randint(0, 70)), dtype=torch.int64)
        chunk = strided(rng, 2, 2, len(slots), heads * size, dtype=dtype)
        ops.copy_kv(caches, chunk, slots, into_cache=False)
        blanks = [torch.zeros_like(cache) for cache in caches]
        ops.copy_kv(blanks, chunk, slots, into_cache=True)
        for layer, (cache, blank) in enumerate(zip(caches, blanks, strict=True)):
            held = cache[slots // block, :, slots % block]
            assert torch.equal(chunk[:, layer], torch.stack(held.chunk(2, -1)).flatten(2))
            assert torch.equal(blank[slots // block, :, slots % block], held)
            assert blank.count_nonzero() == held.count_nonzero()


def test_a_bad_chunk_copies_nothing():
    cache, chunk = torch.zeros(3, 2, 4, 10), torch.ones(2, 1, 2, 10)
    for message, caches, given, slots in (
        ("slot 12 is outside", [cache], chunk, [0, 12]),
        ("chunk has shape", [cache], chunk, [0]),
        ("one type", [cache], chunk.half(), [0, 1]),
        ("layer 1 is outside", [cache, cache], chunk, [-1, -1]),
    ):
        with pytest.raises(KernelError, match=message):
            ops.copy_kv(caches, given, torch.tensor(slots), into_cache=True)
    assert not cache.any()


def test_a_bad_slot_writes_nothing():
    cache, k = torch.zeros(3, 2, 4, 10), torch.ones(2, 2, 5)
    with pytest.raises(KernelError, match="slot 12 is outside"):
        ops.write_kv(cache, k, k, torch.tensor([0, 12]))
    assert not cache.any()
