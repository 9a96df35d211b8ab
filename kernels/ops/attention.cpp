// The paged KV cache: writing to it, and attending over it.
#include <cstring>

#include "isa.h"
#include "ops/check.h"
#include "ops/registry.h"
#include "pool.h"

namespace hw {
namespace {

// Stores each token's key and value at its slot. A negative slot marks padding.
void write_kv(const Tensor& cache, const Tensor& key, const Tensor& value, const Tensor& slots) {
  check_ints(slots, "slots", {kAny});
  check_floats(key, "key", {slots.shape[0], kAny, kAny});
  check_floats_like(value, "value", key);
  const i64 tokens = key.shape[0], heads = key.shape[1], size = key.shape[2];
  check_floats(cache, "cache", {kAny, heads, kAny, 2 * size});
  require(key.type == cache.type && value.type == cache.type,
          "key, value and cache must have one type");
  const i64 block_size = cache.shape[2], element = size_of(cache.type), bytes = size * element;
  for (i64 t = 0; t < tokens; ++t) {
    if (slots.index(t) >= 0) in_range(slots.index(t), cache.shape[0] * block_size, "slot");
  }
  if (bytes == 0) return;
  parallel_rows(tokens, 2 * heads * size, [&](i64 first, i64 last) {
    for (i64 t = first; t < last; ++t) {
      const i64 slot = slots.index(t);
      if (slot < 0) continue;
      const i64 offset = slot / block_size * cache.stride[0] + slot % block_size * cache.stride[2];
      for (i64 h = 0; h < heads; ++h) {
        char* to = cache.data + (offset + h * cache.stride[1]) * element;
        std::memcpy(to, key.row(t * heads + h), bytes);
        std::memcpy(to + bytes, value.row(t * heads + h), bytes);
      }
    }
  });
}
HW_OPERATOR(write_kv);

void check_requests(const Attention& a) {
  check_ints(a.lengths, "lengths", {kAny});
  const i64 requests = a.lengths.shape[0], block_size = a.cache.shape[2];
  check_ints(a.query_starts, "query_starts", {requests + 1});
  check_ints(a.block_table, "block_table", {requests, kAny});
  require(a.query_starts.index(0) == 0 && a.query_starts.index(requests) == a.query.shape[0],
          "query_starts must run from 0 to the number of tokens");
  for (i64 r = 0; r < requests; ++r) {
    const i64 start = a.query_starts.index(r), end = a.query_starts.index(r + 1);
    require(end >= start, "query_starts must not decrease");
    const i64 length = a.lengths.index(r);
    require(length >= end - start, "a request is shorter than its query");
    require(length <= a.block_table.cols() * block_size, "a request outruns its block table");
    // The kernels hold positions in floats.
    require(length <= 1 << 24, "a request is longer than 2^24 tokens");
    for (i64 b = 0, used = ceil_div(length, block_size); b < used; ++b) {
      in_range(a.block_table.index(r, b), a.cache.shape[0], "block");
    }
  }
}

// Causal attention. A request's queries are its last tokens, and are already in the cache.
void attention(const Tensor& out, const Tensor& query, const Tensor& cache,
               const Tensor& query_starts, const Tensor& lengths, const Tensor& block_table,
               const MaybeTensor& slopes, const MaybeTensor& sinks, double scale, double soft_cap,
               i64 window) {
  check_floats(query, "query", {kAny, kAny, kAny});
  check_floats_like(out, "out", query);
  const i64 heads = query.shape[1], size = query.shape[2];
  require(size >= 1 && size <= kMaxHeadSize, "the head size must be from 1 to 512");
  check_floats(cache, "cache", {kAny, kAny, kAny, 2 * size});
  require(heads > 0 && cache.shape[1] > 0 && heads % cache.shape[1] == 0,
          "the query heads must be a multiple of the KV heads");
  require(cache.shape[2] > 0, "the block size must be positive");
  if (slopes) check_float32(*slopes, "slopes", {heads});
  if (sinks) check_floats(*sinks, "sinks", {heads});
  require(soft_cap >= 0 && window >= 0, "soft_cap and window must not be negative");
  const Attention a{out,    query, cache,        query_starts,    lengths, block_table,
                    slopes, sinks, float(scale), float(soft_cap), window};
  check_requests(a);
  kernels().attention(a);
}
HW_OPERATOR(attention);

}  // namespace
}  // namespace hw
