// Few rows of bfloat16 on a processor with AMX. The tile unit is slow to start and to hand its
// results back, and few rows are bound by reading the weights, so the vector units take them. A row
// must have the same bits in any batch, so they sum in the order that Intel gives for TDPBF16PS:
// of each 16 pairs, the first values in one chain and the second in another, then those two.
#pragma once

#include <random>

#include "simd/formats/amx_tiles.h"

namespace hw::HW_ISA::matrix {

// While it lives, subnormal operands and results count as zeros, as they do in the tile unit.
class FlushToZero {
#if defined(HW_AVX512)
 public:
  FlushToZero() {
    if (~before_ & kBits) _mm_setcsr(before_ | kBits);
  }
  ~FlushToZero() {
    if (~before_ & kBits) _mm_setcsr(before_);
  }

 private:
  static constexpr unsigned kBits = 0x8040;
  const unsigned before_ = _mm_getcsr();
#endif
};

// As multiply_halves. It is out of line so that no arithmetic can be moved past a FlushToZero.
template <int Rows, int Panels>
HW_NOINLINE void multiply_on_vectors(float* sums, i64 sums_stride, bool resume, const float* x,
                                     i64 x_stride, const char* const* panels, i64 steps,
                                     Prefetch prefetching) {
  for (i64 start = 0; start < steps; start += kPairSteps) {
    const i64 count = std::min(kPairSteps, steps - start);
    for (int p = 0; p < Panels; ++p) {
      V first[Rows] = {}, second[Rows] = {};
      for (i64 step = start; step < start + count; ++step) {
        const size_t turn = p * count + step - start;  // The streams take turns to fetch a line.
        prefetch(uintptr_t(panels[turn % Panels]) + prefetching.offset +
                 (start + turn / Panels) * prefetching.advance);
        const U weights = load_bits<U>(panels[p] + step * kCacheLine);
        HW_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const U inputs = splat_bits(load_bits<uint32_t>(x + r * x_stride + step));
          first[r] = fused(first[r], first_of_pairs(inputs), first_of_pairs(weights));
          second[r] = fused(second[r], second_of_pairs(inputs), second_of_pairs(weights));
        }
      }
      HW_UNROLL
      for (int r = 0; r < Rows; ++r) {
        float* to = sums + r * sums_stride + p * kPanel;
        store(to, (resume || start > 0 ? load(to) : V{}) + (first[r] + second[r]));
      }
    }
  }
}

// Whether this processor's tile unit does sum in that order. If not, it takes few rows too.
inline bool vectors_match_tiles() {
  static const bool matches = [] {
    constexpr i64 kSteps = 2 * kPairSteps + 5, kStride = 3 * kPairSteps;
    std::minstd_rand random;
    // Some rounds have products that are subnormal, or operands.
    for (uint32_t round = 0; round < 64; ++round) {
      const auto pair = [&](uint32_t least_exponent) {
        const uint32_t bits = random() ^ random() << 16;
        return (bits & 0x83ff83ff) + 0x00800080 * least_exponent;
      };
      uint32_t weights[kSteps * kPanel], words[kStride] = {};
      for (uint32_t& word : weights) word = pair(round % 4 ? 120 : 0);
      for (i64 i = 0; i < kSteps; ++i) words[i] = pair(round % 8 == 1 ? 4 : 123);
      const char* panel = reinterpret_cast<const char*>(weights);
      float x[kStride], found[2][kPanel];
      std::memcpy(x, words, sizeof x);
      multiply_halves<1, 1>(1, found[0], kPanel, false, x, kStride, &panel, kSteps, {0, 0});
      {
        [[maybe_unused]] const FlushToZero flushing;
        multiply_on_vectors<1, 1>(found[1], kPanel, false, x, kStride, &panel, kSteps, {0, 0});
      }
      if (!std::equal(found[0], found[0] + kPanel, found[1])) return false;
    }
    return true;
  }();
  return matches;
}

template <int Rows, int Panels, class... Arguments>
void multiply_few_rows(Arguments... arguments) {
  if (!vectors_match_tiles()) return multiply_halves<1, Panels>(Rows, arguments...);
  [[maybe_unused]] const FlushToZero flushing;
  multiply_on_vectors<Rows, Panels>(arguments...);
}

}  // namespace hw::HW_ISA::matrix
