// The matrix product on weights whose codes are integers.
//
// Each group of 32 inputs of x is rounded to 8 bits with a scale of its own, so the products are
// integers, and floats come in only where a scale changes. A format F is a Record with:
//   kSpan           the inputs that share a scale: 32 or 16
//   kCenter         the code that stands for no weight. If it is 0, the codes are below 16.
//   kOffsets        whether it has `offset`
//   scale(col, i)   of span i of the group
//   offset(col, i)  with which a weight is code * scale + offset. Without it, a weight is
//                   (code - kCenter) * scale.
#pragma once

#include "simd/formats/matrix_tiles.h"
#include "simd/formats/records.h"
#include "simd/math.h"

namespace hw::HW_ISA::integer_tile {

using namespace records;

// What is added to (code - kCenter) * scale.
template <class F>
HW_INLINE V centered_offset(const F& weights, i64 col, int span) {
  const V offset = weights.offset(col, span);
  return F::kCenter ? fused(offset, weights.scale(col, span), splat(F::kCenter)) : offset;
}

// A group in the form that the many-row tile reads.
template <int Spans, bool Offsets>
struct Restored {
  static constexpr int kCenter = 0;  // Its offsets are centered already.
  static constexpr i64 kCodeBytes = kQuantGroup * kPanel;
  static constexpr i64 kBytes = kCodeBytes + Spans * (1 + Offsets) * kPanel * 4;

  static constexpr i64 codes_at(i64 col, int quad) { return (quad * kPanel + col) * 4; }
  static constexpr i64 scale_at(i64 col, int span) { return kCodeBytes + codes_at(col, span); }
  static constexpr i64 offset_at(i64 col, int span) { return scale_at(col, Spans + span); }

  HW_INLINE U codes(i64 col, int quad) const { return load_bits<U>(data + codes_at(col, quad)); }
  HW_INLINE V scale(i64 col, int i) const { return load_bits<V>(data + scale_at(col, i)); }
  HW_INLINE V offset(i64 col, int i) const { return load_bits<V>(data + offset_at(col, i)); }
  HW_INLINE void forget() { asm volatile("" : "+r"(data)); }

  const char* data;
};

// The register tile. `Wide` says that a span's products may not fit 16 bits.
template <int Span, bool Wide, bool Centered, bool Offsets>
struct SharedTile {
  using Dot = ByteDot<Wide ? 8 : 4>;
  static constexpr int kGroup = kQuantGroup, kSpans = kGroup / Span;
  using Buffer = Restored<kSpans, Offsets>;
  // The rest hold codes and the steps of a product. The float sums stay in L1.
  static constexpr int kSums = kRegisters / 2;
  // 512 inputs of two restored panels and of a tile's rows fit a 32 KB L1.
  static constexpr i64 kPassSteps = 16, kPassUnit = 1;
  // A group of x is its codes and its scale. Then, for each span, come the integer from which a dot
  // product starts, which takes the center off, and the sum of the rounded values, for the offset.
  static constexpr int kScale = kGroup / 4, kStart = kScale + 1;
  static constexpr int kTotal = kStart + Centered * kSpans;
  static constexpr int kWordsPerStep = kTotal + Offsets * kSpans;
  static constexpr i64 kRowWords = kPassSteps * kWordsPerStep;
  static constexpr int kMatrixRows = matrix::kByteRows;
  static constexpr bool kHasOffsets = Offsets;

  static HW_INLINE int32_t start(const float* group, int span) {
    return Centered ? load_bits<int32_t>(group + kStart + span) : 0;
  }
  static HW_INLINE float total(const float* group, int span) {
    return Offsets ? group[kTotal + span] : 0;
  }

  // `scale` is the weights' times that of x, so that only one step has to wait for the integers.
  static HW_INLINE void add_span(float* to, I sum, V scale, V offset, V total) {
    const V before = Offsets ? fused(load(to), offset, total) : load(to);
    store(to, fused(before, to_floats(sum), scale));
  }

  static HW_NOINLINE void round_inputs(float* to, const char* from, DType type, i64 count,
                                       int center) {
    alignas(64) float row[kPassSteps * kGroup];
    widen(row, from, type, count);
    std::fill(row + count, row + round_up(count, kGroup), 0.0f);
    // Dot sums the two pairs of each four inputs apart. One exact sum of floats gives both totals.
    constexpr int kSecondPair = 4096;
    V worth;
    for (int lane = 0; lane < kLanes; ++lane) worth[lane] = Centered && lane & 2 ? kSecondPair : 1;
    for (const float* group = row; group < row + count; group += kGroup, to += kWordsPerStep) {
      V top = splat(1e-30f);
      for (int i = 0; i < kGroup; i += kLanes) {
        const V values = load(group + i);
        top = max(top, -minus_abs(values));
        // Few pairs outgrow the largest input by much, and bounding them spares AVX2 two steps.
        if constexpr (Wide) top = max(top, -minus_abs(values + swap_pairs(values)));
      }
      const float scale = max_of(top) * (1.0f / 127), inverse = 1 / scale;
      to[kScale] = scale;
      for (int span = 0; span < kSpans; ++span) {
        V totals{};
        for (int i = span * Span; i < (span + 1) * Span; i += kLanes) {
          const V rounded = load(group + i) * inverse + kRounder;
          const Quarters codes = low_bytes(U(rounded));
          std::memcpy(to + i / 4, &codes, sizeof codes);
          totals += (rounded - kRounder) * worth;
        }
        float total = sum_of(totals);
        to[kScale] += 0 * total;  // A NaN has no code, so it goes in the scale.
        if constexpr (Centered) {
          const int both = total == total ? int(total) : 0;
          const int second = (both + kSecondPair / 2) >> 12, first = both - second * kSecondPair;
          const int32_t start = Dot::start(center, first, second);
          std::memcpy(to + kStart + span, &start, sizeof start);
          total = first + second;
        }
        if constexpr (Offsets) to[kTotal + span] = total * scale;
      }
    }
  }

  // sums[Rows, Panels * kPanel] += one group of x[Rows] @ one group of each panel
  // `pace(quad)` is called before each quad of inputs.
  template <int Rows, int Panels, class Weights, class Pace>
  static HW_INLINE void step(float* sums, i64 sums_stride, const float* x, Weights* w, Pace pace) {
    constexpr int kVectors = Panels * kVectorsPerPanel, kQuads = Span / 4;
    HW_UNROLL
    for (int span = 0; span < kSpans; ++span) {
      I sum[Rows][kVectors];
      HW_UNROLL
      for (int quad = span * kQuads; quad < (span + 1) * kQuads; ++quad) {
        pace(quad);
        U codes[kVectors];
        HW_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          codes[v] =
              Dot::prepare(w[v / kVectorsPerPanel].codes(v % kVectorsPerPanel * kLanes, quad));
        }
        HW_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const float* row = x + r * kRowWords;
          const U input = splat_bits(load_bits<uint32_t>(row + quad));
          HW_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            if (quad % kQuads) {
              sum[r][v] = Dot::add(sum[r][v], codes[v], input);
            } else if constexpr (Centered) {
              sum[r][v] = Dot::add(start(row, span) + I{}, codes[v], input);
            } else {
              sum[r][v] = Dot::first(codes[v], input);
            }
          }
        }
        HW_UNROLL
        for (int p = 0; p < Panels && Rows > 1; ++p) w[p].forget();
      }
      V scales[kVectors], offsets[kVectors] = {};
      HW_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Weights& panel = w[v / kVectorsPerPanel];
        const i64 col = v % kVectorsPerPanel * kLanes;
        scales[v] = panel.scale(col, span);
        if constexpr (Offsets) offsets[v] = centered_offset(panel, col, span);
      }
      HW_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const float* row = x + r * kRowWords;
        const V row_scale = splat(row[kScale]), row_total = splat(total(row, span));
        HW_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          add_span(sums + r * sums_stride + v * kLanes, Dot::total(sum[r][v]),
                   scales[v] * row_scale, offsets[v], row_total);
        }
      }
    }
  }

  template <class... Arguments>
  static void matrix_tile(i64 rows, float* sums, i64 sums_stride, bool resume,
                          Arguments... arguments) {
    for (int r = 0; r < rows && !resume; ++r)
      std::fill_n(sums + r * sums_stride, kTilePanels * kPanel, 0.0f);
    matrix::multiply_bytes<SharedTile>(rows, sums, sums_stride, arguments...);
  }

  // sums[Rows, Panels * kPanel] (+)= x[Rows, steps] @ restored panels
  template <int Rows, int Panels>
  static HW_NOINLINE void tile(float* sums, i64 sums_stride, bool resume, const float* x,
                               const char* const* panels, i64 steps, Prefetch prefetching) {
    for (int r = 0; r < Rows && !resume; ++r)
      std::fill_n(sums + r * sums_stride, Panels * kPanel, 0.0f);
    Buffer w[Panels];
    HW_UNROLL
    for (int p = 0; p < Panels; ++p) w[p].data = panels[p];
    uintptr_t ahead = uintptr_t(panels[0]) + prefetching.offset;
    const i64 apart = uintptr_t(panels[Panels - 1]) - uintptr_t(panels[0]) + prefetching.skew;
    for (uintptr_t line = ahead; steps > 0; --steps, x += kWordsPerStep) {
      step<Rows, Panels>(sums, sums_stride, x, w, [](int) {});
      // Only the lines that start within this step's share.
      for (ahead += prefetching.advance; line < ahead; line += kCacheLine) {
        HW_UNROLL
        for (int p = 0; p < Panels; ++p) prefetch(line + p * apart);
      }
      HW_UNROLL
      for (int p = 0; p < Panels; ++p) w[p].data += Buffer::kBytes;
    }
  }
};

// Half of a span's products share 16 bits, and each is up to 127 times the center.
template <int Span, int Center, bool Offsets>
struct Tile : SharedTile<Span, (Center * Span > 512), (Center > 0), Offsets> {
  static void convert(float* to, const char* from, DType type, i64 count) {
    Tile::round_inputs(to, from, type, count, Center);
  }
};

template <class F>
using TileOf = Tile<F::kSpan, F::kCenter, F::kOffsets>;

}  // namespace hw::HW_ISA::integer_tile
