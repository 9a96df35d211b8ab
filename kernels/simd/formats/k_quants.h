// GGUF's K types. 256 inputs share a float16 factor, and each span has a small integer that
// multiplies it to give the span's scale. Where there is an offset, it is made in the same way,
// from a factor that has the opposite sign to the one in the file.
#pragma once

#include "simd/formats/integer_weights.h"

namespace hw::HW_ISA::k_quants {

using namespace integer_tile;

// A span's byte holds the integer of its scale in the low half, and of its minimum in the high.
struct Q2 : Record<2, 8, 2, 2> {
  static constexpr int kSpan = 16, kCenter = 0, kOffsets = true;
  HW_INLINE V scale(i64 col, int i) const { return half(0, col) * to_floats(byte(i, col) & 15); }
  HW_INLINE V offset(i64 col, int i) const { return half(1, col) * to_floats(byte(i, col) >> 4); }
};

// Q3_K and Q6_K. A span's byte is its integer plus 128.
template <int Bits>
struct Symmetric : Record<Bits, 8, 1, 2> {
  static constexpr int kSpan = 16, kCenter = 1 << (Bits - 1), kOffsets = false;
  HW_INLINE V scale(i64 col, int span) const {
    return this->half(0, col) * to_floats(this->byte(span, col) - 128);
  }
};

// Q4_K and Q5_K. The scale's integer and the minimum's have a byte each.
template <int Bits>
struct WithMinimum : Record<Bits, 8, 2, 2> {
  static constexpr int kSpan = 32, kCenter = (Bits - 4) * 16, kOffsets = true;
  HW_INLINE V scale(i64 col, int) const { return times(0, col); }
  HW_INLINE V offset(i64 col, int) const { return times(1, col); }

 private:
  HW_INLINE V times(int i, i64 col) const {
    return this->half(i, col) * to_floats(this->byte(i, col));
  }
};

}  // namespace hw::HW_ISA::k_quants
