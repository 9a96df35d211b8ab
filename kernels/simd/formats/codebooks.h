// GGUF's IQ1, IQ2 and IQ3 types, where each four or eight inputs are an entry of a codebook.
//
// Each type has two formats, which give the same bits. The compact one keeps the entries' indices,
// and is about as large as the file. The expanded one keeps what they stand for, and spares a core
// the looking up. In both, a span's scale is an odd number times the record's first word.
#pragma once

#include "simd/formats/tables.h"

namespace hw::HW_ISA::codebooks {

using namespace tables;

// The values of a type. The highest bit of a code is its sign, or in IQ1 that of the eighth which
// is added to -1, 0 or 1. They are multiplied by `Divisor`, so that they are whole.
template <int Bits, int Divisor, int Center, int... Values>
struct Levels : Table<Center, Values...> {
  static constexpr int kBits = Bits, kEntries = Bits == 4 ? 8 : 4;  // Entries in a group.
  static constexpr float kUnit = 1.0f / Divisor;
};
using Iq1 = Levels<3, 8, 16, -7, 1, 9, 0, -9, -1, 7, 0>;
using Iq2 = Levels<3, 8, 64, 8, 25, 43, 0, -8, -25, -43, 0>;
using Iq3Xxs =
    Levels<4, 4, 64, 4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62>;
using Iq3S = Levels<4, 1, 16, 1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15>;

// A span's byte is its odd number.
template <class T, int Span>
struct Expanded : LookedUp<T, Span, 8, 1, kQuantGroup / Span, T::kBits> {
  HW_INLINE V scale(i64 col, int span) const {
    return this->half(0, col) * T::kUnit * to_floats(this->byte(span, col));
  }
};

// A group's codes are its signs, if `Signs` is 1. Its bytes are the low byte of each index, and
// then the `HighBits` others of each, end to end. `More` bytes follow.
template <Codebook* Book, class T, int Signs, int HighBits, int Words = 1, int More = 1>
class Indexed : public Record<Signs, 8, Words, ceil_div(T::kEntries * (8 + HighBits), 8) + More> {
 public:
  static constexpr Codebook* kCodebook = Book;
  static constexpr int kCenter = T::kCenter, kOffsets = false;
  static_assert(256 << HighBits <= Codebook::kMostEntries);

  HW_INLINE Indexed(const char* panel, size_t group)
      : Indexed::Record(panel, group), group_(group % 8) {
    if constexpr (kFolded) {
      HW_UNROLL
      for (int i = 0; i < kEntries; i += 2) {
        Shorts indices = load_signed_bytes(bytes(i)) & 255;
        if constexpr (HighBits > 0) {
          // Both entries have their high bits in one byte.
          const Shorts high = load_bytes_twice(bytes(kEntries + i * HighBits / 8));
          Shorts shifts;
          HW_UNROLL
          for (int j = 0; j < 2 * kLanes; ++j) shifts[j] = 8 - (i + j / kLanes) * HighBits % 8;
          indices |= high << shifts & int16_t((256 << HighBits) - 256);
        }
        const Shorts found = look_up_shorts<(256 << HighBits)>(Book->folded, indices);
        folded_[i] = extend_half<0>(found), folded_[i + 1] = extend_half<1>(found);
      }
    } else if constexpr (HighBits > 0) {
      HW_UNROLL
      for (int i = 0; i < kEntries; ++i) {
        HW_UNROLL
        for (i64 col = 0; col < kPanel; col += kLanes) {
          const I high = this->byte(kEntries + i * HighBits / 8, col) << (8 - i * HighBits % 8);
          const I index = this->byte(i, col) | (high & ((256 << HighBits) - 256));
          std::memcpy(indices_[i] + col, &index, sizeof index);
        }
      }
      asm("" : "+m"(indices_));  // Taking each from a register would be slower than loading it.
    }
  }

  HW_INLINE U codes(i64 col, int quad) const {
    U codes =
        kEntries == 8 ? entry(quad, col) : entry(quad / 2, col) >> quad % 2 * 4 & this->mask(4);
    if constexpr (kFolded) codes &= this->mask(T::kBits - 1);
    if constexpr (Signs) {
      const int shift = quad - (T::kBits - 1);
      const U signs = shift < 0 ? this->line(0, col) << -shift : this->line(0, col) >> shift;
      codes |= signs & this->mask(1) << (T::kBits - 1);
    }
    return U(look_up(T::kCodes, Chars(codes)));
  }

  // Loading the codes again would mean looking them up again.
  HW_INLINE void forget() {}

 protected:
  HW_INLINE V times(i64 col, I odd) const { return this->half(0, col) * T::kUnit * to_floats(odd); }
  HW_INLINE I last_byte(i64 col) const { return this->byte(this->kCoding.bytes - 1, col); }

  const int group_;

 private:
  static constexpr int kEntries = T::kEntries;

  // Zen searches a codebook faster than it gathers from one, but IQ1's is too long for that.
  static constexpr bool kFolded = kZenAvx512 && Signs;

  HW_INLINE const char* bytes(int index) const {
    return this->codes_ + this->kCoding.code_bytes() + index * kPanel;
  }

  HW_INLINE U entry(int i, i64 col) const {
    if constexpr (kFolded) return folded_[i] | folded_[i] << Codebook::fold(kQuantGroup / kEntries);
    if constexpr (HighBits > 0) return gather(Book->entries, indices_[i] + col);
    return gather(Book->entries, reinterpret_cast<const uint8_t*>(bytes(i) + col));
  }

  uint32_t indices_[kEntries][kPanel];
  U folded_[kEntries];
};

// The last byte is the group's odd number. With two spans, it has n of 2n + 1 in each nibble.
template <Codebook* Book, class T, int Signs, int HighBits, int Span>
struct Compact : Indexed<Book, T, Signs, HighBits> {
  static constexpr int kSpan = Span;
  HW_INLINE V scale(i64 col, int span) const {
    const I stored = this->last_byte(col);
    return this->times(col, Span == 32 ? stored : ((span ? stored >> 3 : stored << 1) & 30) | 1);
  }
};

// IQ1_S has no room for that byte. Two more words have each group's odd number in a nibble.
struct CompactIq1S : Indexed<&codebook::iq1, Iq1, 0, 4, 3, 0> {
  static constexpr int kSpan = 32;
  HW_INLINE V scale(i64 col, int) const {
    return times(col, I(extend(word(1 + group_ / 4, col))) >> group_ % 4 * 4 & 15);
  }
};

}  // namespace hw::HW_ISA::codebooks
