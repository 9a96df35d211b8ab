// The register tile for float weights: a few rows of x, broadcast, against whole panels.
#pragma once

#include "simd/linear.h"

namespace hw::HW_ISA::linear {

template <class W>
struct Floats {
  static constexpr int kGroup = std::is_same_v<W, BF16> ? 2 : 1;
  static constexpr bool kDot = kHasDot && kGroup == 2;
  static constexpr i64 kStepBytes = kPanel * kGroup * sizeof(W);
  // Two multiply-add units of latency 4 to 6 need 8 to 12 independent sums. Three quarters of
  // the registers leaves room for the weights and a broadcast.
  static constexpr int kSums = kRegisters * 3 / 4;
  // 320 inputs of a panel and of a tile's rows fill about half of a 32 KB L1.
  static constexpr i64 kPassSteps = 320 / kGroup, kPassUnit = 16;
  // x is held in 4-byte words: floats, or bfloat16 pairs for the dot product.
  static constexpr int kWordsPerStep = kDot ? 1 : kGroup;
  // A constant distance between rows costs no register. The padding spreads them over L1's sets.
  static constexpr i64 kRowWords = kPassSteps * kWordsPerStep + 16;

  static void convert(float* to, const char* from, DType type, i64 count) {
    if constexpr (kDot) {
      to[(count - 1) / 2] = 0;  // The partner of an odd last input.
      std::memcpy(to, from, count * sizeof(W));
    } else {
      widen(to, from, type, count);
    }
  }

  // sums[Rows, Panels * kPanel] (+)= x[Rows, steps] @ panels
  template <int Rows, int Panels>
  static void tile(float* sums, i64 sums_stride, bool resume, const float* x,
                   const char* const* panels, i64 steps, Ahead ahead) {
    constexpr int kVectors = Panels * kVectorsPerPanel;
    V sum[Rows][kVectors];
    const W* w[Panels];
    HW_UNROLL
    for (int p = 0; p < Panels; ++p) w[p] = reinterpret_cast<const W*>(panels[p]);
    HW_UNROLL
    for (int r = 0; r < Rows; ++r) {
      HW_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sum[r][v] = resume ? load(sums + r * sums_stride + v * kLanes) : V{};
      }
    }
    const bool passing = Panels == kStreams && ahead.passing;
    i64 offset = ahead.offset;
    for (i64 s = 0; s < steps; ++s, offset += ahead.advance - kStepBytes) {
      HW_UNROLL
      for (int p = 0; p < Panels; ++p) prefetch(uintptr_t(w[p]) + offset, passing);
      HW_UNROLL
      for (int word = 0; word < kWordsPerStep; ++word, ++x) {
        V weights[kVectors];
        HW_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const W* from = w[v / kVectorsPerPanel] + v % kVectorsPerPanel * kLanes * kGroup;
          if constexpr (kDot) {
            weights[v] = load_bits<V>(from);
          } else if constexpr (kGroup == 2) {
            const U pairs = load_bits<U>(from);
            weights[v] = word ? second_of_pairs(pairs) : first_of_pairs(pairs);
          } else {
            weights[v] = load(from);
          }
        }
        HW_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const U input = splat_bits(load_bits<uint32_t>(x + r * kRowWords));
          HW_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            if constexpr (kDot) {
              sum[r][v] = dot_pairs(sum[r][v], input, U(weights[v]));
            } else {
              sum[r][v] = multiply_add(sum[r][v], V(input), weights[v]);
            }
          }
        }
        // Makes the compiler load the pairs again, where keeping them would spill the sums.
        HW_UNROLL
        for (int p = 0; p < Panels; ++p) asm("" : "+r"(w[p]));
      }
      HW_UNROLL
      for (int p = 0; p < Panels; ++p) w[p] += kPanel * kGroup;
    }
    HW_UNROLL
    for (int r = 0; r < Rows; ++r) {
      HW_UNROLL
      for (int v = 0; v < kVectors; ++v) store(sums + r * sums_stride + v * kLanes, sum[r][v]);
    }
  }
};

}  // namespace hw::HW_ISA::linear
