// Reads the records in which every quantized format is stored. Coding, in isa.h, describes them.
#pragma once

#include "simd/bytes.h"
#include "simd/linear.h"

namespace hw::HW_ISA::records {

using namespace linear;

// One group of 32 inputs of a panel. Each accessor gives a vector of outputs, from `col`.
template <int Bits, int Groups, int Words, int Bytes, int LaneBytes = 4>
class Record {
 public:
  static constexpr Coding kCoding{Bits, Groups, Words, Bytes, LaneBytes};
  static constexpr Codebook* kCodebook = nullptr;
  static constexpr bool kIntegerScales = false;  // See record_tile.h.
  // With its share of the record's words.
  static constexpr i64 kMeanGroupBytes = kCoding.record_bytes() / Groups;

  HW_INLINE Record(const char* panel, size_t group)
      : words_(panel + group / Groups * kCoding.record_bytes()),
        codes_(words_ + kCoding.word_bytes() + group % Groups * kCoding.group_bytes()) {}

  // The codes of inputs 4 * quad to 4 * quad + 3, one in each byte.
  HW_INLINE U codes(i64 col, int quad) const {
    const int first = quad * Bits / 8, shift = quad * Bits % 8, low = std::min(Bits, 8 - shift);
    if constexpr (Bits == 8) return line(first, col);
    const U codes = line(first, col) >> shift & mask(low);
    return low == Bits ? codes : codes | (line(first + 1, col) << low & (mask(Bits) ^ mask(low)));
  }

  // Makes the compiler load the codes again, where keeping them would spill the sums.
  HW_INLINE void forget() { asm volatile("" : "+r"(codes_)); }

 protected:
  static constexpr uint32_t mask(int bits) { return 0x01010101u * ((1 << bits) - 1); }

  HW_INLINE U line(int index, i64 col) const {
    return load_bits<U>(codes_ + (index * kPanel + col) * 4);
  }
  HW_INLINE Halves word(int index, i64 col) const {
    return load_bits<Halves>(words_ + (index * kPanel + col) * 2);
  }
  HW_INLINE V half(int index, i64 col) const { return from_f16(word(index, col)); }
  HW_INLINE I byte(int index, i64 col) const {
    return load_bytes(codes_ + kCoding.code_bytes() + index * kPanel + col);
  }

  const char *words_, *codes_;
};

inline bool takes(DType) { return true; }

constexpr Format coded_format(const char* name, Coding coding, decltype(Format::linear) linear,
                              decltype(Format::unpack_row) unpack) {
  const i64 inputs = coding.groups * kQuantGroup, bytes = coding.record_bytes();
  return {name, DType::u8, inputs, bytes, takes, linear, nullptr, unpack, nullptr, coding};
}

}  // namespace hw::HW_ISA::records
