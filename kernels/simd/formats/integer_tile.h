// The matrix product on weights whose codes are integers.
//
// Each group of 32 inputs of x is rounded to 8 bits with a scale of its own, so the products are
// integers, and floats come in only where a scale changes. GGUF's K types have the tile of
// record_tile.h, which builds on this one. Any other format F is a Record with:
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

// The register tile. `Wide` says that a span's products may not fit 16 bits, and `Chain` how many
// inputs are summed at a time. With `IntegerScales`, a weight's scale and the sums are integers,
// and a record of x has one scale.
template <int Span, bool Wide, bool Centered, bool Offsets, bool IntegerScales = false,
          int Chain = Span>
struct SharedTile {
  static_assert(Chain == Span || (IntegerScales && !Centered));
  using Dot = ByteDot<Wide ? 8 : 4>;
  static constexpr int kGroup = kQuantGroup, kSpans = kGroup / Span;
  static constexpr bool kHasOffsets = Offsets && !IntegerScales;  // Those that come with each span.
  using Buffer = Restored<kSpans, kHasOffsets>;
  // The rest hold codes and the steps of a product. The running sums stay in L1, except that
  // AVX-512 has room for a record's integers too.
  static constexpr int kSums = kLanes == 8 ? 10 : kLanes == 16 ? 12 : kRegisters / 2;
  // 512 inputs of two restored panels and of a tile's rows fit a 32 KB L1.
  static constexpr i64 kPassSteps = 16, kPassUnit = IntegerScales ? kTwoLevelGroups : 1;
  static constexpr i64 kBufferBytes = kPassSteps * Buffer::kBytes;
  // A group of x is its codes and its scale. Then, for each span, come the integer from which a dot
  // product starts, which takes the center off, and the sum of the rounded values, for the offset.
  // With `IntegerScales` those sums are shorts, and each even span's word has its own and the next.
  static constexpr int kScale = kGroup / 4, kStart = kScale + 1;
  static constexpr int kTotal = kStart + Centered * kSpans;
  static constexpr int kWordsPerStep = kTotal + Offsets * kSpans;
  static constexpr i64 kRowWords = kPassSteps * kWordsPerStep;
  static constexpr int kMatrixRows = matrix::kByteRows;

  static HW_INLINE int32_t start(const float* group, int span) {
    return Centered ? load_bits<int32_t>(group + kStart + span) : 0;
  }
  static HW_INLINE float total(const float* group, int span) {
    return kHasOffsets ? group[kTotal + span] : 0;
  }

  // Where a record of x has the totals of spans 2 * pair and 2 * pair + 1.
  static constexpr int totals_at(int pair) { return 2 * pair / kSpans * kWordsPerStep + kTotal; }

  // What add_span takes as the scale of a span of the weights.
  template <class Weights>
  static HW_INLINE V scale_of(const Weights& weights, i64 col, int span) {
    if constexpr (IntegerScales && !std::is_same_v<Weights, Buffer>) {
      return V(Dot::spread(weights.multiplier(col, span)));
    } else {
      return weights.scale(col, span);
    }
  }

  // The two scales are multiplied first, so that only one step has to wait for the integers.
  static HW_INLINE void add_span(float* to, I sum, V scale, V row_scale, V offset, V total) {
    if constexpr (IntegerScales) return store(to, V(I(load(to)) + Dot::times(sum, I(scale))));
    const V before = Offsets ? fused(load(to), offset, total) : load(to);
    store(to, fused(before, to_floats(Dot::total(sum)), scale * row_scale));
  }

  static HW_NOINLINE void round_inputs(float* to, const char* from, DType type, i64 count,
                                       int center) {
    alignas(64) float row[kPassSteps * kGroup];
    widen(row, from, type, count);
    constexpr int kSharing = kPassUnit * kGroup;  // The inputs that share a scale.
    std::fill(row + count, row + round_up(count, kSharing), 0.0f);
    // Dot sums the two pairs of each four inputs apart. One exact sum of floats gives both totals.
    constexpr int kSecondPair = 4096;
    V worth;
    for (int lane = 0; lane < kLanes; ++lane) worth[lane] = Centered && lane & 2 ? kSecondPair : 1;
    for (const float* group = row; group < row + count;
         group += kSharing, to += kPassUnit * kWordsPerStep) {
      V top = splat(1e-30f);
      for (int i = 0; i < kSharing; i += kLanes) {
        const V values = load(group + i);
        top = max(top, -minus_abs(values));
        // Few pairs outgrow the largest input by much, and bounding them spares AVX2 two steps.
        if constexpr (Wide) top = max(top, -minus_abs(values + swap_pairs(values)));
      }
      const float scale = max_of(top) * (1.0f / 127), inverse = 1 / scale;
      to[kScale] = scale;
      for (int span = 0; span < kSharing / Span; ++span) {
        float* const own = to + span / kSpans * kWordsPerStep;
        V totals{};
        for (int i = span * Span; i < (span + 1) * Span; i += kLanes) {
          const V rounded = load(group + i) * inverse + kRounder;
          const Quarters codes = low_bytes(U(rounded));
          std::memcpy(own + i % kGroup / 4, &codes, sizeof codes);
          totals += (rounded - kRounder) * worth;
        }
        float total = sum_of(totals);
        to[kScale] += 0 * total;  // A NaN has no code, so it goes in the scale.
        if constexpr (Centered) {
          const int both = total == total ? int(total) : 0;
          const int second = (both + kSecondPair / 2) >> 12, first = both - second * kSecondPair;
          const int32_t start = Dot::start(center, first, second);
          std::memcpy(own + kStart + span % kSpans, &start, sizeof start);
          total = first + second;
        }
        if constexpr (kHasOffsets) {
          to[kTotal + span] = total * scale;
        } else if constexpr (Offsets) {
          const int16_t whole = total == total ? int(total) : 0;
          std::memcpy(reinterpret_cast<char*>(to + totals_at(span / 2)) + span % 2 * 2, &whole, 2);
        }
      }
    }
  }

  // One row's products with a quad of inputs. The first of a chain is added to `start` instead.
  template <int Vectors>
  static HW_INLINE void add_quad(I* sum, const U* codes, U input, bool first, I start) {
    // Zen 3 is 3% faster when the products come together, and then the additions.
    I pairs[Vectors];
    HW_UNROLL
    for (int v = 0; v < Vectors && Dot::kSumsPairs; ++v)
      pairs[v] = Dot::multiply_pairs(codes[v], input);
    HW_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      if constexpr (!Dot::kSumsPairs) {
        sum[v] = Dot::add(first ? start : sum[v], codes[v], input);
      } else if (first) {
        sum[v] = Centered ? Dot::add_pairs(pairs[v], start) : pairs[v];
      } else {
        sum[v] = Dot::add_pairs(sum[v], pairs[v]);
      }
    }
  }

  // sums[Rows, Panels * kPanel] += one group of x[Rows] @ one group of each panel
  // `pace(quad)` is called before each quad of inputs. `InRegisters` says that `sums` fit there.
  template <int Rows, int Panels, bool InRegisters = false, class Weights, class Pace>
  static HW_INLINE void step(float* sums, i64 sums_stride, const float* x, Weights* w, Pace pace) {
    constexpr int kVectors = Panels * kVectorsPerPanel, kQuads = Chain / 4;
    HW_UNROLL
    for (int chain = 0; chain < kGroup / Chain; ++chain) {
      const int span = chain * Chain / Span;
      I sum[Rows][kVectors];
      HW_UNROLL
      for (int quad = chain * kQuads; quad < (chain + 1) * kQuads; ++quad) {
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
          const U input = splat_word(row + quad);
          add_quad<kVectors>(sum[r], codes, input, quad % kQuads == 0, start(row, span) + I{});
        }
        HW_UNROLL
        for (int p = 0; p < Panels && Rows > 1; ++p) w[p].forget();
      }
      // Or GCC keeps a second copy of them on the stack.
      if constexpr (!InRegisters) asm volatile("" : "+r"(sums));
      V scales[kVectors], offsets[kVectors] = {};
      HW_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Weights& panel = w[v / kVectorsPerPanel];
        const i64 col = v % kVectorsPerPanel * kLanes;
        scales[v] = scale_of(panel, col, span);
        if constexpr (kHasOffsets) offsets[v] = centered_offset(panel, col, span);
      }
      HW_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const float* row = x + r * kRowWords;
        const V row_scale = splat(row[kScale]), row_total = splat(total(row, span));
        HW_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          add_span(sums + r * sums_stride + v * kLanes, sum[r][v], scales[v], row_scale, offsets[v],
                   row_total);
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
    add_steps<Rows, Panels>(sums, sums_stride, x, panels, steps, prefetching);
  }

  template <int Rows, int Panels>
  static HW_INLINE void add_steps(float* sums, i64 sums_stride, const float* x,
                                  const char* const* panels, i64 steps, Prefetch prefetching) {
    Buffer w[Panels];
    HW_UNROLL
    for (int p = 0; p < Panels; ++p) w[p].data = panels[p];
    uintptr_t ahead = uintptr_t(panels[0]) + prefetching.offset;
    const i64 apart = uintptr_t(panels[Panels - 1]) - uintptr_t(panels[0]) + prefetching.skew;
    for (uintptr_t line = ahead; steps > 0; --steps, x += kWordsPerStep) {
      step<Rows, Panels, IntegerScales && kLanes == 16>(sums, sums_stride, x, w, [](int) {});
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

}  // namespace hw::HW_ISA::integer_tile
