// GGUF's K types. 256 inputs share a float16 factor, and each span has a small integer that
// multiplies it to give the span's scale. Where there is an offset, it is made in the same way,
// from a factor that has the opposite sign to the one in the file.
#pragma once

#include "simd/formats/integer_weights.h"

namespace hw::HW_ISA::k_quants {

using namespace integer_tile;

// A span's byte holds the integer of its scale in the low half, and of its minimum in the high.
struct Q2 : IntegerScales<Q2, 2, 2, 2> {
  static constexpr int kSpan = 16, kCenter = 0;
  HW_INLINE I multiplier(i64 col, int span) const { return byte(span, col) & 15; }
  HW_INLINE I minimum(i64 col, int span) const { return byte(span, col) >> 4; }
};

// Q3_K and Q6_K. A span's byte is its integer plus 128.
template <int Bits>
struct Symmetric : IntegerScales<Symmetric<Bits>, Bits, 1, 2> {
  static constexpr int kSpan = 16, kCenter = 1 << (Bits - 1);
  HW_INLINE I multiplier(i64 col, int span) const { return this->byte(span, col) - 128; }
};

// Q4_K and Q5_K. The scale's integer and the minimum's have a byte each.
template <int Bits>
struct WithMinimum : IntegerScales<WithMinimum<Bits>, Bits, 2, 2> {
  static constexpr int kSpan = 32, kCenter = 0;
  HW_INLINE I multiplier(i64 col, int) const { return this->byte(0, col); }
  HW_INLINE I minimum(i64 col, int) const { return this->byte(1, col); }
};

}  // namespace hw::HW_ISA::k_quants
