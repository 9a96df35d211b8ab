// Writing to the paged KV cache, and attending over it or over packed sequences.
#include <cstring>

#include "isa.h"
#include "ops/check.h"
#include "ops/registry.h"
#include "pool.h"

namespace hw {
namespace {

// Returns what a token takes there beyond its key and value.
i64 check_cache(const Tensor& cache, i64 blocks, i64 heads, i64 width) {
  const i64 extra = cache.type == DType::u8 ? kKvTrailerBytes : 0;
  extra ? check_dense_rows(cache, "cache") : check_floats(cache, "cache");
  check_shape(cache, "cache", {blocks, heads, kAny, width + extra});
  return extra;
}

// Stores each token's key and value at its slot. A negative slot marks padding.
void write_kv(const Tensor& cache, const Tensor& key, const Tensor& value, const Tensor& slots) {
  check_ints(slots, "slots", {kAny});
  check_floats(key, "key", {slots.shape[0], kAny, kAny});
  check_floats(value, "value", {key.shape[0], key.shape[1], kAny});
  const i64 tokens = key.shape[0], heads = key.shape[1], size = key.shape[2];
  const i64 extra = check_cache(cache, kAny, heads, size + value.cols());
  require(extra || (key.type == cache.type && value.type == cache.type),
          "key, value and cache must have one type");
  require(!extra || std::max(size, value.cols()) <= kMaxHeadSize, "the head size is over 576");
  const i64 block_size = cache.shape[2], element = size_of(cache.type), bytes = size * element;
  for (i64 t = 0; t < tokens; ++t) {
    if (slots.index(t) >= 0) in_range(slots.index(t), cache.shape[0] * block_size, "slot");
  }
  if (bytes == 0) return;
  parallel_rows(tokens, heads * cache.cols(), [&](i64 first, i64 last) {
    for (i64 t = first; t < last; ++t) {
      const i64 slot = slots.index(t);
      if (slot < 0) continue;
      const i64 offset = slot / block_size * cache.stride[0] + slot % block_size * cache.stride[2];
      for (i64 h = 0; h < heads; ++h) {
        char* to = cache.data + (offset + h * cache.stride[1]) * element;
        if (extra) {
          kernels().quantize_kv(to, key, value, t * heads + h);
        } else {
          std::memcpy(to, key.row(t * heads + h), bytes);
          std::memcpy(to + bytes, value.row(t * heads + h), value.cols() * element);
        }
      }
    }
  });
}
HW_ROW_OPERATOR(write_kv, "decoder", "cache key:rows value:rows slots:columns");

void check_tensors(const Attention& a) {
  check_floats(a.query, "query", {kAny, kAny, kAny});
  check_floats(a.out, "out", {a.query.shape[0], a.query.shape[1], kAny});
  const i64 heads = a.query.shape[1], size = a.query.shape[2];
  require(std::min(size, a.out.cols()) >= 1 && std::max(size, a.out.cols()) <= kMaxHeadSize,
          "the head size must be from 1 to 576");
  const i64 trailer = a.cache.type == DType::u8 ? kKvTrailerBytes : 0;
  const bool latent = a.cache.cols() == size + trailer && a.out.cols() < size;
  check_cache(a.cache, a.block_table ? kAny : 1, kAny, latent ? size : size + a.out.cols());
  require(heads > 0 && a.cache.shape[1] > 0 && heads % a.cache.shape[1] == 0,
          "the query heads must be a multiple of the KV heads");
  if (a.slopes) check_float32(*a.slopes, "slopes", {heads});
  if (a.sinks) check_floats(*a.sinks, "sinks", {heads});
  require(a.soft_cap >= 0 && a.window >= 0, "soft_cap and window must not be negative");
}

// A token sees at least itself and what the token before it sees.
void check_visible(const Attention& a, i64 request) {
  const i64 first = a.query_starts.index(request), length = a.length(request);
  for (i64 t = 0, least = 0; t < a.queries(request); ++t) {
    least = std::max(least, length - a.queries(request) + t + 1);
    const i64 seen = a.visible->index(first + t);
    require(seen >= least && seen <= length, "visible must rise from a token to its request's end");
    least = seen;
  }
}

void check_chosen_keys(const Attention& a, i64 request) {
  const i64 end = a.query_starts.index(request + 1), count = a.chosen->cols();
  for (i64 t = a.query_starts.index(request); t < end; ++t) {
    const i64 keys = a.length(request) - (end - 1 - t);
    const int32_t* own = a.chosen->at<int32_t>(t);
    require(
        keys <= count || (own[0] >= 0 && own[count - 1] < keys && std::is_sorted(own, own + count)),
        "a token's chosen keys must be in order, and no later than itself");
  }
}

void attend(const Attention& a) {
  for (i64 r = 0; r < a.requests(); ++r) {
    // Only where positions count are the queries the last of the keys.
    const i64 least = a.causal || a.window ? a.queries(r) : std::min<i64>(a.queries(r), 1);
    require(a.length(r) >= least, "a request is shorter than its query");
    // The kernels hold positions in floats.
    require(a.length(r) <= 1 << 24, "a request is longer than 2^24 tokens");
    if (a.block_table) check_blocks(*a.block_table, r, a.length(r), a.cache);
    if (a.chosen) check_chosen_keys(a, r);
    if (a.visible) check_visible(a, r);
  }
  if (!products().dotted_attention(a)) kernels().attention(a);
}

// If causal, a request's queries are its last tokens, and are already in the cache.
void attention(const Tensor& out, const Tensor& query, const Tensor& cache,
               const Tensor& query_starts, const Tensor& lengths, const Tensor& block_table,
               const MaybeTensor& slopes, const MaybeTensor& sinks, double scale, double soft_cap,
               i64 window, i64 causal, const MaybeTensor& visible, const MaybeTensor& chosen) {
  Attention a{out,   query,        cache,           query_starts, lengths,     block_table, slopes,
              sinks, float(scale), float(soft_cap), window,       causal != 0, visible};
  if ((a.chosen = chosen)) {
    check_chosen(*chosen, query.shape[0]);
    require(causal && !window && !slopes && !visible,
            "chosen keys go with causal attention that has no window or ALiBi");
  }
  if (visible) check_ints(*visible, "visible", {query.shape[0]});
  check_tensors(a);
  require(cache.shape[2] > 0, "the block size must be positive");
  check_ints(lengths, "lengths", {kAny});
  check_starts(query_starts, "query_starts", lengths.shape[0], query.shape[0]);
  check_ints(block_table, "block_table", {lengths.shape[0], kAny});
  attend(a);
}
HW_ROW_OPERATOR(attention, "tail",
                "out:rows:written query:rows cache query_starts lengths block_table slopes sinks "
                "scale soft_cap window causal visible chosen:rows");

// Attention in both directions, within sequences that lie end to end in one block.
void packed_attention(const Tensor& out, const Tensor& query, const Tensor& block,
                      const Tensor& query_starts, const Tensor& key_starts, double scale,
                      i64 window) {
  const Attention a{out, query,        block, query_starts, key_starts, {}, {},
                    {},  float(scale), 0,     window,       false,      {}};
  check_tensors(a);
  check_starts(query_starts, "query_starts", a.requests(), query.shape[0]);
  check_starts(key_starts, "key_starts", a.requests(), block.shape[2]);
  attend(a);
}
HW_OPERATOR(packed_attention);

// The same among one set of tokens, with a bias for their distances. See RelativeBias in isa.h.
void relative_attention(const Tensor& out, const Tensor& query, const Tensor& block,
                        const Tensor& starts, double scale, const Tensor& buckets,
                        const Tensor& by_query, const MaybeTensor& by_key) {
  const RelativeBias bias{buckets, by_query, by_key};
  Attention a{out, query, block, starts, starts, {}, {}, {}, float(scale), 0, 0, false, {}};
  a.bias = &bias;
  check_tensors(a);
  const i64 tokens = query.shape[0], heads = query.shape[1];
  check_floats(block, "block", {1, heads, tokens, kAny});
  check_starts(starts, "starts", a.requests(), tokens);
  check_float32(by_query, "by_query", {tokens, heads, kAny});
  if (by_key) check_float32(*by_key, "by_key", {tokens, heads, by_query.cols()});
  check_ints(buckets, "buckets", {kAny});
  check_dense_rows(buckets, "buckets");
  require(buckets.type == DType::i32 && buckets.shape[0] % 2,
          "buckets must be an odd number of int32");
  for (i64 i = 0; i < buckets.shape[0]; ++i) in_range(buckets.index(i), by_query.cols(), "bucket");
  attend(a);
}
HW_OPERATOR(relative_attention);

}  // namespace
}  // namespace hw
