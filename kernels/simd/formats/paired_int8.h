// The bytes of int8, for a weight whose groups of 32 inputs share their scale in pairs.
//
// x is then rounded with a scale for each 64 inputs, which halves the arithmetic on floats, and the
// codes are multiplied where they lie. That suits an encoder, whose products are bound by
// arithmetic.
#pragma once

#include "simd/formats/integers.h"

namespace hw::HW_ISA::paired_int8 {

using namespace linear;
using Group = integers::Symmetric<8>;

struct Tile {
  using Dot = ByteDot<8>;
  static constexpr int kGroup = 2 * kQuantGroup, kQuads = kGroup / 4;
  static constexpr i64 kStepBytes = 2 * Group::kMeanGroupBytes;
  // The rest hold codes, the steps of a product, and most of the float sums.
  static constexpr int kSums = kRegisters / 2;
  // 512 inputs of two panels and of a tile's rows fit a 32 KB L1.
  static constexpr i64 kPassSteps = 8, kPassUnit = 1;
  // A step of x is its codes, its scale, and the integer from which a dot product starts.
  static constexpr int kScale = kQuads, kStart = kScale + 1, kWordsPerStep = kStart + 1;
  static constexpr i64 kRowWords = kPassSteps * kWordsPerStep;
  static constexpr int kMatrixRows = 0;

  // Each stage goes through all the steps, so that their chains of dependent work overlap.
  static HW_NOINLINE void convert(float* to, const char* from, DType type, i64 count) {
    alignas(64) float row[kPassSteps * kGroup], tops[kPassSteps];
    widen(row, from, type, count);
    std::fill(row + count, row + round_up(count, kGroup), 0.0f);
    const i64 steps = ceil_div(count, kGroup);
    for (i64 step = 0; step < steps; ++step) {
      V top = splat(1e-30f);
      HW_UNROLL
      for (int i = 0; i < kGroup; i += kLanes) {
        // Dot needs the sum of each pair to fit in a byte too.
        const V values = load(row + step * kGroup + i);
        top = max(top, max(-minus_abs(values), -minus_abs(values + swap_pairs(values))));
      }
      tops[step] = max_of(top);
    }
    for (i64 step = 0; step < steps; ++step, to += kWordsPerStep) {
      const float scale = tops[step] * (1.0f / 127), inverse = 1 / scale;
      V totals{};
      HW_UNROLL
      for (int i = 0; i < kGroup; i += kLanes) {
        const V rounded = load(row + step * kGroup + i) * inverse + kRounder;
        const Quarters codes = low_bytes(U(rounded));
        std::memcpy(to + i / 4, &codes, sizeof codes);
        totals += rounded - kRounder;
      }
      const float total = sum_of(totals);
      const int32_t start = Dot::start(Group::kCenter, total == total ? int(total) : 0, 0);
      to[kScale] = scale + 0 * total;  // A NaN has no code, so it goes in the scale.
      std::memcpy(to + kStart, &start, sizeof start);
    }
  }

  // sums[Rows, Panels * kPanel] (+)= x[Rows, steps] @ panels
  template <int Rows, int Panels>
  static HW_NOINLINE void tile(float* sums, i64 sums_stride, bool resume, const float* x,
                               const char* const* panels, i64 steps, Prefetch prefetching) {
    constexpr int kVectors = Panels * kVectorsPerPanel;
    const auto weights = [&](int v, i64 group) __attribute__((always_inline)) {
      return Group{{panels[v / kVectorsPerPanel], size_t(group)}};
    };
    V total[Rows][kVectors];
    HW_UNROLL
    for (int r = 0; r < Rows; ++r) {
      HW_UNROLL
      for (int v = 0; v < kVectors; ++v)
        total[r][v] = resume ? load(sums + r * sums_stride + v * kLanes) : V{};
    }
    i64 line = prefetching.offset;
    for (i64 step = 0; step < steps; ++step, x += kWordsPerStep) {
      // Only the lines that start within this step's share.
      for (prefetching.offset += prefetching.advance; line < prefetching.offset;
           line += kCacheLine) {
        HW_UNROLL
        for (int p = 0; p < Panels; ++p) prefetch(uintptr_t(panels[p]) + line);
      }
      I sum[Rows][kVectors];
      HW_UNROLL
      for (int quad = 0; quad < kQuads; ++quad) {
        U codes[kVectors];
        HW_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const Group group = weights(v, 2 * step + quad / (kQuads / 2));
          codes[v] = Dot::prepare(group.codes(v % kVectorsPerPanel * kLanes, quad % (kQuads / 2)));
        }
        HW_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const float* row = x + r * kRowWords;
          const U input = splat_bits(load_bits<uint32_t>(row + quad));
          HW_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            if (quad == 0) sum[r][v] = I(splat_bits(load_bits<uint32_t>(row + kStart)));
            sum[r][v] = Dot::add(sum[r][v], codes[v], input);
          }
        }
      }
      V scales[kVectors];
      HW_UNROLL
      for (int v = 0; v < kVectors; ++v)
        scales[v] = weights(v, 2 * step).scale(v % kVectorsPerPanel * kLanes);
      HW_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const V row_scale = splat(x[r * kRowWords + kScale]);
        HW_UNROLL
        for (int v = 0; v < kVectors; ++v)
          total[r][v] = fused(total[r][v], to_floats(sum[r][v]), scales[v] * row_scale);
      }
    }
    HW_UNROLL
    for (int r = 0; r < Rows; ++r) {
      HW_UNROLL
      for (int v = 0; v < kVectors; ++v) store(sums + r * sums_stride + v * kLanes, total[r][v]);
    }
  }
};

constexpr Format format(const char* name) {
  Format format =
      records::coded_format(name, Group::kCoding, multiply<Tile>, integer_tile::unpack_row<Group>);
  format.step_inputs = Tile::kGroup, format.step_elements = Tile::kStepBytes;
  return format;
}

}  // namespace hw::HW_ISA::paired_int8
