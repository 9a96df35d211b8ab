// A latent cache of bfloat16, as 13-bit integers. Where there is no bfloat16 dot product, x86
// multiplies shorts faster than floats, and the many heads that share a token repay rounding it.
//
// A rounded token is laid out as in the 8-bit cache, with a short for each code and no outliers. It
// depends on that token alone, so both kernels get the same integers.
#pragma once

#include "simd/attention/block.h"
#include "simd/attention/quantized_kv.h"

namespace hw::HW_ISA::attention {

constexpr int kLargestLatent = 4095;

// Rounds `count` numbers, a multiple of 2 * kLanes, and returns their scale in bfloat16.
HW_INLINE uint16_t round_to_shorts(BF16* to, const BF16* from, i64 count) {
  Shorts largest{};
  for (i64 d = 0; d < count; d += 2 * kLanes) {
    const Shorts size = load_bits<Shorts>(from + d) & 0x7fff;
    largest = size > largest ? size : largest;
  }
  const V first = first_of_pairs(U(largest)), second = second_of_pairs(U(largest));
  const float top = max_of(max(first, second)) + sum_of(0 * first + 0 * second);
  const uint16_t scale = round_scale(top * (1.0f / kLargestLatent));
  const V inverse = splat(1 / std::max(from_bfloat16(scale), FLT_MIN));
  for (i64 d = 0; d < count; d += 2 * kLanes) {
    const U pairs = load_bits<U>(from + d);
    const U low = U(fused(splat(kRounder), first_of_pairs(pairs), inverse));
    const U high = U(fused(splat(kRounder), second_of_pairs(pairs), inverse));
    const U codes = (low & 0xffff) | high << 16;
    std::memcpy(to + d, &codes, sizeof codes);
  }
  return scale;
}

// Room for one block's rounded tokens.
class RoundedLatents {
 public:
  static i64 floats(i64 size) { return kBlock * stride(size) / 2 + kOverread; }

  RoundedLatents(float* memory, i64 size, i64 value_size)
      : memory_(reinterpret_cast<BF16*>(memory)), size_(size), value_size_(value_size) {}

  // Makes the block point at its rounded tokens, which last until the next call.
  void round(Block<BF16>& block) const {
    const i64 rest = size_ - value_size_;
    for (i64 t = block.first; t < block.last; ++t) {
      BF16* to = memory_ + t * stride(size_);
      const uint16_t scales[] = {round_to_shorts(to, block.tokens[t] + value_size_, rest),
                                 round_to_shorts(to + rest, block.tokens[t], value_size_)};
      std::memcpy(to + size_, scales, sizeof scales);
      block.tokens[t] = to;
    }
  }

 private:
  // With its trailer, a token takes an odd number of cache lines, so that a block spans L1's sets.
  static i64 stride(i64 size) { return round_up(size, 64) + 32; }

  BF16* const memory_;
  const i64 size_, value_size_;
};

}  // namespace hw::HW_ISA::attention
