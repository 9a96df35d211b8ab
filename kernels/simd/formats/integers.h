// Evenly spaced integers with one float16 scale for `Groups` groups of 32 inputs. These hold GPTQ,
// AWQ, compressed-tensors, GGUF's older types and our own quantization.
#pragma once

#include "simd/formats/integer_weights.h"

namespace hw::HW_ISA::integers {

using namespace integer_tile;

template <int Bits, int Groups, int Words, int Bytes>
struct Scaled : Record<Bits, Groups, Words, Bytes> {
  using Scaled::Record::Record;
  static constexpr int kSpan = 32;
  HW_INLINE V scale(i64 col, int = 0) const { return this->half(0, col); }
};

// (code - the middle code) * scale
template <int Bits, int Groups = 1>
struct Symmetric : Scaled<Bits, Groups, 1, 0> {
  static constexpr int kCenter = 1 << (Bits - 1), kOffsets = false;
};

// The same, where a group's scale is a shared one times the group's byte less 128.
template <int Bits>
struct TwoLevel : Scaled<Bits, kTwoLevelGroups, 1, 1> {
  static constexpr int kCenter = 1 << (Bits - 1), kOffsets = false;
  HW_INLINE V scale(i64 col, int) const {
    return this->half(0, col) * to_floats(this->byte(0, col) - 128);
  }
};

// code * scale + minimum, which is the second word.
template <int Bits>
struct WithMinimum : Scaled<Bits, 1, 2, 0> {
  static constexpr int kCenter = Bits == 4 ? 0 : 1 << (Bits - 1), kOffsets = true;
  HW_INLINE V offset(i64 col, int) const { return this->half(1, col); }
};

// (code - zero) * scale. The zero is the group's byte, or where groups share it, the second word.
template <int Bits, int Groups = 1>
struct WithZero : Scaled<Bits, Groups, Groups == 1 ? 1 : 2, Groups == 1> {
  static constexpr int kCenter = Bits == 4 ? 0 : 1 << (Bits - 1), kOffsets = true;
  HW_INLINE V offset(i64 col, int) const {
    return -(Groups == 1 ? to_floats(this->byte(0, col)) : this->half(1, col)) * this->scale(col);
  }
};

}  // namespace hw::HW_ISA::integers
