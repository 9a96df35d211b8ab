// Codes of up to 4 bits that stand for unevenly spaced values. A table turns each into an integer.
#pragma once

#include "simd/formats/integer_weights.h"

namespace hw::HW_ISA::tables {

using namespace integer_tile;

template <int Center, int... Values>
struct Table {
  static constexpr int kCenter = Center;
  static constexpr char kCodes[16] = {char(Center + Values)...};
};

using NonLinear =
    Table<128, -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113>;
// The 4-bit floats, doubled so that they are whole. Their scales are halved to match.
using E2M1 = Table<16, 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12>;

template <class T, int Span, int Groups, int Words, int Bytes, int Bits = 4>
struct LookedUp : Record<Bits, Groups, Words, Bytes> {
  using LookedUp::Record::Record;
  static constexpr int kSpan = Span, kCenter = T::kCenter, kOffsets = false;
  HW_INLINE U codes(i64 col, int quad) const {
    return U(look_up(T::kCodes, Chars(LookedUp::Record::codes(col, quad))));
  }
};

struct Iq4Nl : LookedUp<NonLinear, 32, 1, 1, 0> {
  HW_INLINE V scale(i64 col, int) const { return half(0, col); }
};

// 256 inputs share a float16 factor. A group's byte is the integer that multiplies it, plus 128.
struct Iq4Xs : LookedUp<NonLinear, 32, 8, 1, 1> {
  HW_INLINE V scale(i64 col, int) const { return half(0, col) * to_floats(byte(0, col) - 128); }
};

// A group's byte is the exponent of a power of two. The two least give subnormal scales.
struct Mxfp4 : LookedUp<E2M1, 32, 1, 0, 1> {
  HW_INLINE V scale(i64 col, int) const {
    const I exponent = byte(0, col);
    return V(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);
  }
};

// A span's byte is a positive E4M3 float. The tensor's own scale is applied to the inputs.
struct Nvfp4 : LookedUp<E2M1, 16, 1, 0, 2> {
  HW_INLINE V scale(i64 col, int span) const { return V(byte(span, col) << 20) * 0x1p119f; }
};

}  // namespace hw::HW_ISA::tables
