// The matrix product on weights whose spans have integer scales, which multiply one float for each
// record of 256 inputs. x is rounded with one scale for each record too, as llama.cpp rounds it for
// these formats, so a whole record is summed in integers, exactly. A format F derives from
// IntegerScales, and has:
//   kSpan, kCenter, kOffsets  as in integer_tile.h, but with a center of 0 the codes are below 32
//   multiplier(col, i)        of span i of the group
//   minimum(col, i)           if it has offsets. It multiplies the record's second word.
#pragma once

#include "simd/formats/integer_tile.h"

namespace hw::HW_ISA::integer_tile {

template <class F, int Bits, int Words, int Bytes>
struct IntegerScales : Record<Bits, kTwoLevelGroups, Words, Bytes> {
  using IntegerScales::Record::Record;
  static constexpr bool kIntegerScales = true, kOffsets = Words == 2;

  HW_INLINE V factor(i64 col, int word) const { return this->half(word, col); }
  HW_INLINE V scale(i64 col, int span) const {
    return factor(col, 0) * to_floats(static_cast<const F*>(this)->multiplier(col, span));
  }
  HW_INLINE V offset(i64 col, int span) const {
    return factor(col, 1) * to_floats(static_cast<const F*>(this)->minimum(col, span));
  }
};

// What ends the sums of a record: its factors, and the minimums of each two spans as two shorts.
template <class F>
struct StoredEnding {
  HW_INLINE V factor(i64 col, int word) const { return F{{panel, first}}.factor(col, word); }
  HW_INLINE U minimums(i64 col, int pair) const {
    return minimum(col, 2 * pair) | minimum(col, 2 * pair + 1) << 16;
  }
  HW_INLINE U minimum(i64 col, int span) const {
    constexpr int kSpans = kQuantGroup / F::kSpan;
    return U(F{{panel, first + span / kSpans}}.minimum(col, span % kSpans));
  }

  const char* panel;
  size_t first;  // The record's first group.
};

// The same, in the form that the many-row tile reads.
struct RestoredEnding {
  static constexpr i64 factor_at(i64 col, int word) { return (word * kPanel + col) * 4; }
  static constexpr i64 minimums_at(i64 col, int pair) { return factor_at(col, 2 + pair); }

  HW_INLINE V factor(i64 col, int word) const { return load_bits<V>(data + factor_at(col, word)); }
  HW_INLINE U minimums(i64 col, int i) const { return load_bits<U>(data + minimums_at(col, i)); }

  const char* data;
};

// Half of a chain's products share 16 bits, which codes of 5 bits fill in 16 inputs.
template <int Span, bool Centered, bool Offsets, bool FiveBits>
using RecordSums = SharedTile<Span, false, Centered, Offsets, true,
                              FiveBits && ByteDot<4>::kSumsPairs ? 16 : Span>;

template <class Sums, int Center>
struct RecordTile : Sums {
  static constexpr int kGroups = kTwoLevelGroups;
  static constexpr int kPairs = Sums::kWordsPerStep > Sums::kTotal ? kGroups * Sums::kSpans / 2 : 0;
  static constexpr i64 kEndingBytes = RestoredEnding::minimums_at(0, kPairs);

  // The endings of a restored piece follow its groups.
  static constexpr i64 ending_at(i64 step) {
    return Sums::kBufferBytes + step / kGroups * kEndingBytes;
  }
  static constexpr i64 kBufferBytes = ending_at(Sums::kPassSteps);

  static void convert(float* to, const char* from, DType type, i64 count) {
    Sums::round_inputs(to, from, type, count, Center);
  }

  template <class Ending>
  static HW_INLINE void restore_ending(char* to, const Ending& ending) {
    for (i64 col = 0; col < kPanel; col += kLanes) {
      const auto put = [&](i64 at, auto value) { std::memcpy(to + at, &value, sizeof value); };
      put(RestoredEnding::factor_at(col, 0), ending.factor(col, 0));
      if constexpr (kPairs > 0) {
        put(RestoredEnding::factor_at(col, 1), ending.factor(col, 1));
        HW_UNROLL
        for (int pair = 0; pair < kPairs; ++pair)
          put(RestoredEnding::minimums_at(col, pair), ending.minimums(col, pair));
      }
    }
  }

  // Moves a record's integer sums for one panel into `sums`, and leaves zeros in their place.
  template <int Rows, class Ending>
  static HW_INLINE void end_record(float* sums, i64 sums_stride, float* integers,
                                   i64 integers_stride, const float* x, const Ending& ending) {
    U offsets[Rows][kVectorsPerPanel] = {};
    HW_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      U minimums[kVectorsPerPanel];
      HW_UNROLL
      for (int v = 0; v < kVectorsPerPanel; ++v) {
        if constexpr (kPairs > 0) minimums[v] = ending.minimums(v * kLanes, pair);
      }
      HW_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const U totals = splat_word(x + r * Sums::kRowWords + Sums::totals_at(pair));
        HW_UNROLL
        for (int v = 0; v < kVectorsPerPanel; ++v) {
          offsets[r][v] = pair ? dot_shorts(offsets[r][v], minimums[v], totals)
                               : dot_shorts(minimums[v], totals);
        }
      }
    }
    HW_UNROLL
    for (int v = 0; v < kVectorsPerPanel; ++v) {
      const i64 col = v * kLanes;
      const V factor = ending.factor(col, 0), second = kPairs ? ending.factor(col, 1) : V{};
      HW_UNROLL
      for (int r = 0; r < Rows; ++r) {
        float *const own = integers + r * integers_stride + col, *to = sums + r * sums_stride + col;
        V record = to_floats(I(load(own))) * factor;
        if constexpr (kPairs > 0) record = fused(record, to_floats(I(offsets[r][v])), second);
        store(own, V{});
        store(to, fused(load(to), record, splat(x[r * Sums::kRowWords + Sums::kScale])));
      }
    }
  }

  template <int Rows, int Panels>
  static HW_NOINLINE void tile(float* sums, i64 sums_stride, bool resume, const float* x,
                               const char* const* panels, i64 steps, Prefetch prefetching) {
    static_assert(Panels == kTilePanels);
    const auto sum = [](float* integers, auto... record) __attribute__((always_inline)) {
      Sums::template add_steps<Rows, Panels>(integers, kWidth, record...);
    };
    by_record<Rows, Rows>(Rows, sums, sums_stride, resume, x, panels, steps, prefetching, sum);
  }

  template <class... Arguments>
  static void matrix_tile(i64 rows, Arguments... arguments) {
    by_record<Sums::kMatrixRows, 1>(rows, arguments..., [&](float* integers, auto... record) {
      Sums::matrix_tile(rows, integers, kWidth, true, record...);
    });
  }

 private:
  static constexpr i64 kWidth = kTilePanels * kPanel;

  template <int MostRows, int EndedTogether, class Sum>
  static HW_INLINE void by_record(i64 rows, float* sums, i64 sums_stride, bool resume,
                                  const float* x, const char* const* panels, i64 steps,
                                  Prefetch prefetching, Sum sum) {
    alignas(64) float integers[MostRows * kWidth];
    HW_UNROLL
    for (i64 i = 0; i < MostRows * kWidth; i += kLanes) store(integers + i, V{});
    for (i64 r = 0; r < rows && !resume; ++r) std::fill_n(sums + r * sums_stride, kWidth, 0.0f);
    for (i64 step = 0; step < steps; step += kGroups, x += kGroups * Sums::kWordsPerStep) {
      const char* record[kTilePanels];
      for (int p = 0; p < kTilePanels; ++p) record[p] = panels[p] + step * Sums::Buffer::kBytes;
      sum(integers, x, record, i64(kGroups), prefetching);
      prefetching.offset += kGroups * (prefetching.advance - Sums::Buffer::kBytes);
      for (i64 r = 0; r < rows; r += EndedTogether) {
        HW_UNROLL
        for (int p = 0; p < kTilePanels; ++p) {
          end_record<EndedTogether>(
              sums + r * sums_stride + p * kPanel, sums_stride, integers + r * kWidth + p * kPanel,
              kWidth, x + r * Sums::kRowWords, RestoredEnding{panels[p] + ending_at(step)});
        }
      }
    }
  }
};

template <class F>
using TileOf = std::conditional_t<F::kIntegerScales,
                                  RecordTile<RecordSums<F::kSpan, (F::kCenter > 0), F::kOffsets,
                                                        !F::kCenter && F::kCoding.bits == 5>,
                                             F::kCenter>,
                                  Tile<F::kSpan, F::kCenter, F::kOffsets>>;

}  // namespace hw::HW_ISA::integer_tile
