// The scores by which sparse attention chooses its keys. Indexing, in isa.h, has the equation.
//
// They are summed in float32 with the heads in the lanes, so a key's score depends on nothing but
// that key and the token.
#pragma once

#include "simd/attention/strip_product.h"

namespace hw::HW_ISA::indexer {

using attention::prefill::kStrip;
using attention::prefill::kTileRows;

// The keys that are widened at a time, which stay in L1 beside a strip of heads.
constexpr int kKeys = 24;
static_assert(kKeys % kTileRows == 0 && kKeys % 4 == 0);

// Writes a token's heads in strips, with a head in each lane, and zeros after the last.
inline void read_heads(float* columns, float* spare, const Indexing& x) {
  const i64 heads = x.query.shape[0], size = x.query.cols(), padded = round_up(size, 16);
  for (i64 first = 0; first < round_up(heads, kStrip); first += kLanes) {
    const float* rows[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      float* const row = spare + i * padded;
      std::fill_n(row, padded, 0.0f);
      if (first + i < heads) widen(row, x.query.row(first + i), x.query.type, size);
      rows[i] = row;
    }
    float* const strip = columns + first / kStrip * kStrip * padded;
    attention::transpose(strip + first % kStrip, kStrip, rows, size);
  }
}

inline void score(float* scores, const Indexing& x, i64 first_key, i64 count) {
  const i64 size = x.query.cols(), padded = round_up(size, 16), block_size = x.cache.shape[1];
  const i64 heads = round_up(x.query.shape[0], kStrip);
  float* const keys = thread_scratch((kKeys + heads) * padded + heads);
  float *const columns = keys + kKeys * padded, *const weights = columns + heads * padded;
  read_heads(columns, keys, x);
  std::fill_n(weights, heads, 0.0f);
  widen(weights, x.weights.data, x.weights.type, x.weights.cols());
  const auto address = [&](i64 n) {
    const i64 key = first_key + std::min(n, count - 1), block = quotient(key, block_size);
    return x.cache.select(0, x.blocks.index(block)).row(key - block * block_size);
  };
  for (i64 done = 0; done < count; done += kKeys) {
    for (int t = 0; t < kKeys; ++t) {
      const uintptr_t later = uintptr_t(address(done + kKeys + t));
      for (i64 at = 0; at < size * size_of(x.cache.type); at += kCacheLine) prefetch(later + at);
      widen(keys + t * padded, address(done + t), x.cache.type, size);
    }
    V totals[kKeys] = {};
    for (i64 head = 0; head < heads; head += kStrip) {
      alignas(64) float products[kKeys * kStrip];
      for (int t = 0; t < kKeys; t += kTileRows) {
        attention::prefill::tile<attention::Floats<float>, kTileRows>(
            products, {keys, padded, columns + head * padded, size, size}, t);
      }
      for (int i = 0; i < 2 * kKeys; ++i) {
        // In this order a NaN stays one.
        const V positive = max(V{}, load(products + i * kLanes));
        totals[i / 2] = fused(totals[i / 2], positive, load(weights + head + i % 2 * kLanes));
      }
    }
    for (int t = 0; t < kKeys && done + t < count; t += 4) {
      const V4 four = sums_of(totals[t], totals[t + 1], totals[t + 2], totals[t + 3]);
      std::memcpy(scores + done + t, &four, std::min<i64>(4, count - done - t) * sizeof(float));
    }
  }
}

}  // namespace hw::HW_ISA::indexer
