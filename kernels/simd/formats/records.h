// Reads the records in which every quantized format is stored. Coding, in isa.h, describes them.
#pragma once

#include "simd/bytes.h"
#include "simd/linear.h"

namespace hw::HW_ISA::records {

using namespace linear;

// One group of 32 inputs of a panel. Each accessor gives a vector of outputs, from `col`.
template <int LowBits, int HighBits, int Groups, int Words, int Bytes, int LaneBytes = 4>
class Record {
 public:
  static constexpr Coding kCoding{LowBits, HighBits, Groups, Words, Bytes, LaneBytes};
  // With its share of the record's words.
  static constexpr i64 kMeanGroupBytes = kCoding.record_bytes() / Groups;

  HW_INLINE Record(const char* panel, size_t group)
      : words_(panel + group / Groups * kCoding.record_bytes()),
        codes_(words_ + kCoding.word_bytes() + group % Groups * kCoding.group_bytes()) {}

  // The codes of inputs 4 * quad to 4 * quad + 3, one in each byte.
  HW_INLINE U codes(i64 col, int quad) const {
    const U low = plane<LowBits, 0>(col, quad);
    if constexpr (HighBits > 0) return low | plane<HighBits, LowBits>(col, quad);
    return low;
  }

  // Makes the compiler load the codes again, where keeping them would spill the sums.
  HW_INLINE void forget() { asm volatile("" : "+r"(codes_)); }

 protected:
  HW_INLINE Halves word(int index, i64 col) const {
    return load_bits<Halves>(words_ + (index * kPanel + col) * 2);
  }
  HW_INLINE V half(int index, i64 col) const { return from_f16(word(index, col)); }
  HW_INLINE I byte(int index, i64 col) const {
    return load_bytes(codes_ + kCoding.code_bytes() + index * kPanel + col);
  }

  const char *words_, *codes_;

 private:
  // `Bits` bits of each code, moved to where they belong in it, which is `Place` bits up.
  template <int Bits, int Place>
  HW_INLINE U plane(i64 col, int quad) const {
    const U line = load_bits<U>(codes_ + ((Place + quad % Bits) * kPanel + col) * 4);
    if constexpr (Bits == 8) return line;
    const int shift = quad / Bits * Bits - Place;
    return (shift >= 0 ? line >> shift : line << -shift) & 0x01010101u * ((1 << Bits) - 1) << Place;
  }
};

inline bool takes(DType) { return true; }

constexpr Format coded_format(const char* name, Coding coding, decltype(Format::linear) linear,
                              decltype(Format::unpack_row) unpack) {
  const i64 inputs = coding.groups * kQuantGroup, bytes = coding.record_bytes();
  return {name, DType::u8, inputs, bytes, takes, linear, nullptr, unpack, nullptr, coding};
}

}  // namespace hw::HW_ISA::records
