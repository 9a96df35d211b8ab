// The register tile for quantized weights. Each group of x is rounded to 8 bits with a scale of
// its own, so the products are integers, and floats come in once a group.
#pragma once

#include "simd/bytes.h"
#include "simd/linear.h"
#include "simd/math.h"

namespace hw::HW_ISA::linear {

template <int Bits>
struct Integers {
  using Dot = ByteDot<Bits>;
  static constexpr int kGroup = kQuantGroup;
  static constexpr i64 kStepBytes = record_bytes(Bits);
  // The rest hold codes and the steps of a product. The float sums stay in L1.
  static constexpr int kSums = kRegisters / 2;
  // 512 inputs of two 8-bit panels and of a tile's rows fill under three quarters of a 32 KB L1.
  static constexpr i64 kPassSteps = 16, kPassUnit = 1;
  // A group of x is its codes, then its scale and the sum of its codes. At 8 bits, where the
  // zero is fixed, that sum is held as the integer from which a dot product starts.
  static constexpr int kScale = kGroup / 4, kTotal = kScale + 1, kWordsPerStep = kTotal + 1;
  static constexpr i64 kRowWords = kPassSteps * kWordsPerStep;

  static void convert(float* to, const char* from, DType type, i64 count) {
    alignas(64) float row[kPassSteps * kGroup];
    widen(row, from, type, count);
    std::fill(row + count, row + round_up(count, kGroup), 0.0f);
    for (const float* group = row; group < row + count; group += kGroup, to += kWordsPerStep) {
      V top = splat(1e-30f), total{};
      for (int i = 0; i < kGroup; i += kLanes) {
        const V values = load(group + i);
        top = max(top, -minus_abs(values));
        // Few pairs outgrow the largest input by much, and bounding them spares AVX2 two steps.
        if constexpr (Bits == 8) top = max(top, -minus_abs(values + swap_pairs(values)));
      }
      const float scale = max_of(top) * (1.0f / 127), inverse = 1 / scale;
      for (int i = 0; i < kGroup; i += kLanes) {
        const V rounded = load(group + i) * inverse + kRounder;
        const Quarters codes = __builtin_convertvector(truncate(U(rounded) & 0xff), Quarters);
        std::memcpy(to + i / 4, &codes, sizeof codes);
        total += rounded - kRounder;
      }
      to[kTotal] = sum_of(total);
      to[kScale] = scale + 0 * to[kTotal];  // A NaN has no code, so it goes in the scale.
      if constexpr (Bits == 8) {
        const int32_t start = std::lrint((Dot::kShift - 128) * to[kTotal]);
        std::memcpy(to + kTotal, &start, sizeof start);
      }
    }
  }

  // sums[Rows, Panels * kPanel] (+)= x[Rows, steps] @ panels
  template <int Rows, int Panels>
  static void tile(float* sums, i64 sums_stride, bool resume, const float* x,
                   const char* const* panels, i64 steps, Ahead ahead) {
    constexpr int kVectors = Panels * kVectorsPerPanel;
    for (int r = 0; r < Rows && !resume; ++r)
      std::fill_n(sums + r * sums_stride, Panels * kPanel, 0.0f);
    const char* w[Panels];
    HW_UNROLL
    for (int p = 0; p < Panels; ++p) w[p] = panels[p];
    for (i64 s = 0; s < steps;
         ++s, x += kWordsPerStep, ahead.offset += ahead.advance - kStepBytes) {
      I sum[Rows][kVectors];
      HW_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const int32_t start = Bits == 8 ? load_bits<int32_t>(x + r * kRowWords + kTotal) : 0;
        HW_UNROLL
        for (int v = 0; v < kVectors; ++v) sum[r][v] = start + I{};
      }
      HW_UNROLL
      for (int quad = 0; quad < 4; ++quad) {
        HW_UNROLL
        for (int half = 0; half < 2; ++half) {
          U codes[kVectors];
          HW_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            codes[v] = Dot::prepare(
                codes_of<Bits>(w[v / kVectorsPerPanel], v % kVectorsPerPanel * kLanes, half, quad));
          }
          HW_UNROLL
          for (int r = 0; r < Rows; ++r) {
            const U input = splat_bits(load_bits<uint32_t>(x + r * kRowWords + 4 * half + quad));
            HW_UNROLL
            for (int v = 0; v < kVectors; ++v) sum[r][v] = Dot::add(sum[r][v], codes[v], input);
          }
          // Makes the compiler load the codes again, where keeping them would spill the sums.
          HW_UNROLL
          for (int p = 0; p < Panels; ++p) asm volatile("" : "+r"(w[p]));
        }
      }
      for (i64 at = 0; at < ahead.advance; at += kCacheLine) {
        HW_UNROLL
        for (int p = 0; p < Panels; ++p) prefetch(uintptr_t(w[p]) + ahead.offset + at);
      }
      HW_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const i64 panel = v / kVectorsPerPanel, col = v % kVectorsPerPanel * kLanes;
        const V scale = scales_of<Bits>(w[panel], col), zero = zeros_of<Bits>(w[panel], col);
        HW_UNROLL
        for (int r = 0; r < Rows; ++r) {
          V product = to_floats(Dot::total(sum[r][v]));
          if constexpr (Bits == 4)
            product = fused(product, -zero, splat(x[r * kRowWords + kTotal]));
          float* to = sums + r * sums_stride + v * kLanes;
          store(to, fused(load(to), product, scale * x[r * kRowWords + kScale]));
        }
      }
      HW_UNROLL
      for (int p = 0; p < Panels; ++p) w[p] += kStepBytes;
    }
  }
};

}  // namespace hw::HW_ISA::linear
