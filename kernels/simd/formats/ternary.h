// GGUF's TQ types. A weight is its code less 1, times a scale that 256 inputs share.
#pragma once

#include "simd/formats/integer_weights.h"

namespace hw::HW_ISA::ternary {

using namespace integer_tile;

template <int Bits, int Bytes>
struct Scaled : Record<Bits, 8, 1, Bytes> {
  using Scaled::Record::Record;
  static constexpr int kSpan = 32, kCenter = 1, kOffsets = false;
  HW_INLINE V scale(i64 col, int) const { return this->half(0, col); }
};

struct Expanded : Scaled<2, 0> {};

// A byte of a group's one line is a fraction of 256, less 128, whose first five digits in base 3
// are codes of the first five quads. Each of the other quads is a byte, with two bits for each
// code.
struct Compact : Scaled<1, 3> {
  HW_INLINE U codes(i64 col, int quad) const {
    if (quad >= 5) {
      const U stored = U(byte(quad - 5, col)), pairs = stored | stored << 12;
      return (pairs | pairs << 6) & mask(2);
    }
    typedef uint8_t Bytes __attribute__((vector_size(sizeof(U))));
    Bytes fraction = Bytes(line(0, col));
    HW_UNROLL
    for (int i = 0; i < quad; ++i) fraction += fraction + fraction;
    return U(-(Chars(fraction) > -43) - (Chars(fraction) > 42));
  }
};

}  // namespace hw::HW_ISA::ternary
