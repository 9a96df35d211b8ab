// Moving KV between the paged cache and a connector's buffers.
#include <cstring>

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

#include "ops/check.h"
#include "ops/registry.h"
#include "pool.h"

namespace hw {
namespace {

// A plain store first reads the line that it overwrites, and scattered ones wait for each read.
void copy_past_cache(char* to, const char* from, i64 bytes) {
#if defined(__SSE2__)
  if ((uintptr_t(to) | bytes) % 64 == 0) {
    for (i64 i = 0; i < bytes; i += 16) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + i),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i)));
    }
    return;
  }
#endif
  std::memcpy(to, from, bytes);
}

// Streaming stores are not ordered with the others.
void finish_copies() {
#if defined(__SSE2__)
  _mm_sfence();
#endif
}

// Copies tokens between one layer's cache and `chunk`, which is [key or value, layers, tokens,
// heads * head size].
void copy_kv(const Tensor& cache, const Tensor& chunk, i64 layer, const Tensor& slots,
             i64 into_cache) {
  check_shape(cache, "cache", {kAny, kAny, kAny, kAny});
  check_dense_rows(cache, "cache");
  check_ints(slots, "slots", {kAny});
  const i64 tokens = slots.shape[0], heads = cache.shape[1], size = cache.shape[3] / 2;
  require(cache.shape[3] == 2 * size, "the cache must hold a key and a value for each token");
  check_shape(chunk, "chunk", {2, kAny, tokens, heads * size});
  check_dense_rows(chunk, "chunk");
  require(chunk.type == cache.type, "chunk and cache must have one type");
  in_range(layer, chunk.shape[1], "layer");
  const i64 block_size = cache.shape[2], element = size_of(cache.type), bytes = size * element;
  for (i64 t = 0; t < tokens; ++t) {
    if (slots.index(t) >= 0) in_range(slots.index(t), cache.shape[0] * block_size, "slot");
  }
  if (bytes == 0) return;
  // One side runs by token and the other by head. A tile reads and writes whole pages of both.
  constexpr i64 kTile = 32;
  parallel_for(ceil_div(tokens, kTile), [&](i64 tile) {
    char *paged[kTile], *flat[kTile];
    i64 count = 0;
    for (i64 t = tile * kTile; t < std::min(tokens, (tile + 1) * kTile); ++t) {
      const i64 slot = slots.index(t);
      if (slot < 0) continue;
      const i64 offset = slot / block_size * cache.stride[0] + slot % block_size * cache.stride[2];
      paged[count] = cache.data + offset * element;
      flat[count++] = chunk.data + (layer * chunk.stride[1] + t * chunk.stride[2]) * element;
    }
    const i64 head_step = cache.stride[1] * element, value_step = chunk.stride[0] * element;
    const auto piece = [&](i64 t, i64 h, i64 half) {
      char* a = paged[t] + h * head_step + half * bytes;
      char* b = flat[t] + h * bytes + half * value_step;
      into_cache ? copy_past_cache(a, b, bytes) : copy_past_cache(b, a, bytes);
    };
    // In the source's order, which the processor then prefetches.
    for (i64 outer = 0; outer < (into_cache ? count : heads); ++outer) {
      for (i64 inner = 0; inner < (into_cache ? heads : count); ++inner) {
        for (i64 half = 0; half < 2; ++half) {
          into_cache ? piece(outer, inner, half) : piece(inner, outer, half);
        }
      }
    }
    finish_copies();
  });
}
HW_OPERATOR(copy_kv);

}  // namespace
}  // namespace hw
