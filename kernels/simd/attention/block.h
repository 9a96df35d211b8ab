// The keys and values that attention takes at a time.
#pragma once

#include "simd/vec.h"

namespace hw::HW_ISA::attention {

// Whole tiles of either kernel, and enough keys to amortise merging them.
constexpr i64 kBlock = 96;

// The kernels read keys and values in steps of up to this many elements, and ignore the surplus.
constexpr i64 kOverread = 64;
constexpr i64 kMostTokenBytes = (2 * kMaxHeadSize + kOverread) * sizeof(float);

// The tokens from position `start`, a multiple of kBlock. Those outside [first, last) are zeros.
template <class T>
struct Block {
  i64 start, first, last;
  const T* tokens[128];  // Whole vectors of words of four tokens.

  void keep(i64 from, i64 to) {
    alignas(64) static constexpr T zeros[kMostTokenBytes / sizeof(T)] = {};
    first = from, last = to;
    std::fill(tokens, tokens + first, zeros);
    std::fill(tokens + last, std::end(tokens), zeros);
  }
};

// Prefetches the next block at the rate at which this one is used. The pages of the cache are too
// short for the hardware to do it. It takes a line from each half of the block in turn: the memory
// serves two streams faster than one, and a burst would stall the arithmetic behind it.
template <class T>
class Prefetcher {
 public:
  // This block costs `work` in all.
  Prefetcher(const Block<T>& next, i64 token_bytes, i64 work)
      : next_(next.tokens),
        end_(next.tokens + (next.first < next.last ? std::min(next.last, kStretch) : 0)),
        token_bytes_(token_bytes),
        steps_(ceil_div((end_ - next_) * token_bytes, kCacheLine)),
        work_(work) {}

  HW_INLINE void advance(i64 work) {
    for (done_ += work * steps_; done_ >= 0 && next_ < end_; done_ -= work_) {
      HW_UNROLL
      for (i64 t = 0; t < kBlock; t += kStretch) prefetch(uintptr_t(next_[t]) + at_);
      at_ += kCacheLine;
      const bool past = at_ >= token_bytes_;
      next_ += past, at_ -= past ? token_bytes_ : 0;
    }
  }

 private:
  static constexpr i64 kStretch = kBlock / 2;
  const T *const *next_, *const *end_;
  i64 token_bytes_, steps_, work_;
  i64 done_ = 0, at_ = 0;
};

// Writes `count` columns of the kLanes rows as rows of `to`, and up to three more.
inline void transpose(float* to, i64 stride, const float* const* rows, i64 count) {
  for (i64 at = 0; at < count; at += 4, to += 4 * stride) {
    U columns[4];
    load_transposed(columns, rows, at);
    HW_UNROLL
    for (int c = 0; c < 4; ++c) store(to + c * stride, V(columns[c]));
  }
}

// Those of one block's tokens, in an 8-bit cache.
struct Scales {
  float key[kBlock], value[kBlock];
};

}  // namespace hw::HW_ISA::attention
