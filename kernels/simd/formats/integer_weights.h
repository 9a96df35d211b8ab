// Brings a format's records to the tiles of integer_tile.h.
//
// Few rows read the records where they lie. Many rows first restore a piece of a panel to one byte
// for each code, so that formats share their tiles. Both ways give the same bits.
#pragma once

#include "simd/formats/record_tile.h"

namespace hw::HW_ISA::integer_tile {

// The rows that read several streams of records where they lie. Six have room for their sums in
// AVX2's registers. More than four have been timed on no other instruction set.
constexpr int kRowsInStreams = kLanes == 8 ? 6 : 4;

// With Zen's AVX-512, a token and seven drafts read a single stream.
constexpr int kRowsWithDrafts = kZenAvx512 ? 8 : kRowsInStreams;

// Steps [first, first + count) of a panel, as the many-row tile reads them.
template <class F>
void restore(char* buffer, const char* panel, i64 first, i64 count) {
  using Buffer = typename TileOf<F>::Buffer;
  for (i64 step = 0; step < count; ++step) {
    const F weights{{panel, size_t(first + step)}};
    const auto put = [to = buffer + step * Buffer::kBytes](i64 at, auto value) {
      std::memcpy(to + at, &value, sizeof value);
    };
    for (i64 col = 0; col < kPanel; col += kLanes) {
      HW_UNROLL
      for (int quad = 0; quad < kQuantGroup / 4; quad += 2) {
        U first = weights.codes(col, quad), second = weights.codes(col, quad + 1);
        if constexpr (TileOf<F>::kMatrixRows > 0)
          matrix::arrange_codes<typename TileOf<F>::Dot>(first, second);
        put(Buffer::codes_at(col, quad), first);
        put(Buffer::codes_at(col, quad + 1), second);
      }
      HW_UNROLL
      for (int span = 0; span < TileOf<F>::kSpans; ++span) {
        put(Buffer::scale_at(col, span), TileOf<F>::scale_of(weights, col, span));
        if constexpr (TileOf<F>::kHasOffsets)
          put(Buffer::offset_at(col, span), centered_offset(weights, col, span));
      }
    }
  }
  if constexpr (F::kIntegerScales) {
    for (i64 step = 0; step < count; step += kTwoLevelGroups) {
      TileOf<F>::restore_ending(buffer + TileOf<F>::ending_at(step),
                                StoredEnding<F>{panel, size_t(first + step)});
    }
  }
}

// The cache lines that one of F's groups takes.
template <class F>
constexpr int kGroupLines = ceil_div(F::kMeanGroupBytes, kCacheLine);

// Prefetches this quad's share of a group's lines. `address(i)` gives line i.
template <class F, class Address>
HW_INLINE void prefetch_share(int quad, Address address) {
  constexpr int kLines = kGroupLines<F>, kQuads = kQuantGroup / 4;
  const int begin = kLines * quad / kQuads, end = kLines * (quad + 1) / kQuads;
  HW_UNROLL
  for (int i = begin; i < end; ++i) prefetch(address(i));
}

// The few-row tile, on steps [first, first + count) of one panel. Its sums stay in registers.
template <class F, int Rows>
HW_INLINE void single_stream(float* sums, i64 sums_stride, const float* x, const char* panel,
                             size_t first, size_t count, i64 read_ahead) {
  using Tile = TileOf<F>;
  uintptr_t ahead = uintptr_t(panel) + first * F::kMeanGroupBytes + read_ahead;
  alignas(64) float own[Rows * kPanel];
  const auto add_steps = [&](const char* start, size_t begin,
                             size_t end) __attribute__((always_inline)) {
    const auto fetch = [&](int quad) __attribute__((always_inline)) {
      prefetch_share<F>(quad, [&](int line) { return ahead + line * kCacheLine; });
    };
    for (size_t step = begin; step < end; ++step) {
      F weights{{start, step}};
      Tile::template step<Rows, 1, true>(own, kPanel, x, &weights, fetch);
      x += Tile::kWordsPerStep, ahead += F::kMeanGroupBytes;
    }
  };
  HW_UNROLL
  for (int r = 0; r < Rows; ++r)
    store(own + r * kPanel, F::kIntegerScales ? V{} : load(sums + r * sums_stride));
  if constexpr (F::kIntegerScales) {
    for (size_t step = first; step < first + count; step += kTwoLevelGroups) {
      const char* record = panel + step * F::kMeanGroupBytes;
      const float* inputs = x;
      add_steps(record, 0, kTwoLevelGroups);
      Tile::template end_record<Rows>(sums, sums_stride, own, kPanel, inputs,
                                      StoredEnding<F>{record, 0});
    }
  } else {
    add_steps(panel, first, first + count);
    HW_UNROLL
    for (int r = 0; r < Rows; ++r) store(sums + r * sums_stride, load(own + r * kPanel));
  }
}

// The same on each of `streams` panels, which take their steps in turn.
template <class F, int Rows>
HW_INLINE void alternate_streams(float* sums, i64 sums_stride, const float* x,
                                 const char* const* panels, i64 streams, i64 first, i64 count,
                                 i64 read_ahead) {
  constexpr int kLines = kGroupLines<F>;
  // Memory is fastest when the streams ask for one line each in turn, at an even pace. These are
  // the lines of their first step, in that order.
  uintptr_t lines[kStreams * kLines];
  for (i64 line = 0; line < kLines; ++line) {
    for (i64 s = 0; s < streams; ++s)
      lines[line * streams + s] = uintptr_t(panels[s]) + read_ahead + line * kCacheLine;
  }
  constexpr i64 kWidth = kStreams * kPanel, kLast = kTwoLevelGroups - 1;
  alignas(64) float integers[Rows * kWidth];
  if constexpr (F::kIntegerScales) {
    HW_UNROLL
    for (i64 i = 0; i < Rows * kWidth; i += kLanes) store(integers + i, V{});
  }
  for (i64 step = first; step < first + count; ++step, x += TileOf<F>::kWordsPerStep) {
    for (i64 s = 0; s < streams; ++s) {
      const auto fetch = [&](int quad) __attribute__((always_inline)) {
        prefetch_share<F>(quad,
                          [&](int i) { return lines[s * kLines + i] + step * F::kMeanGroupBytes; });
      };
      F weights{{panels[s], size_t(step)}};
      if constexpr (F::kIntegerScales) {
        TileOf<F>::template step<Rows, 1>(integers + s * kPanel, kWidth, x, &weights, fetch);
        if ((step & kLast) < kLast) continue;
        TileOf<F>::template end_record<Rows>(sums + s * kPanel, sums_stride, integers + s * kPanel,
                                             kWidth, x - kLast * TileOf<F>::kWordsPerStep,
                                             StoredEnding<F>{panels[s], size_t(step & ~kLast)});
      } else {
        TileOf<F>::template step<Rows, 1>(sums + s * kPanel, sums_stride, x, &weights, fetch);
      }
    }
  }
}

template <class F, int Rows>
void stream(float* sums, i64 sums_stride, const float* x, const char* const* panels, i64 streams,
            i64 first, i64 count, i64 read_ahead) {
  if constexpr (kZenAvx512) {
    if (streams == 1)
      return single_stream<F, Rows>(sums, sums_stride, x, *panels, first, count, read_ahead);
  }
  if constexpr (Rows <= kRowsInStreams)
    alternate_streams<F, Rows>(sums, sums_stride, x, panels, streams, first, count, read_ahead);
}

// All that is compiled apart for each format.
struct Reader {
  i64 step_bytes;
  void (*restore)(char*, const char*, i64, i64);
  void (*stream[kRowsWithDrafts])(float*, i64, const float*, const char* const*, i64, i64, i64,
                                  i64);
};

template <class F, int... Rows>
constexpr Reader reader_of(std::integer_sequence<int, Rows...>) {
  return {F::kMeanGroupBytes, restore<F>, {stream<F, Rows + 1>...}};
}

// As InPlace in linear.h.
template <class Tile>
class Weights {
 public:
  static constexpr i64 kBufferBytes = Tile::kBufferBytes;
  static constexpr int kStreamSums = kRegisters / 2, kStreamRows = kRowsWithDrafts;

  // Alternating streams share their load instructions, and Zen 5 then reads at 0.6 of its rate.
  static Reading reading(i64 rows) {
    if (is_zen5_or_later()) return {1, 8192};
    const Reading several = several_streams();
    return rows <= kRowsInStreams ? several : Reading{1, several.streams * several.ahead};
  }

  Weights(const Linear& whole, const Reader& reader)
      : steps(round_up(ceil_div(whole.inputs(), kQuantGroup), Tile::kPassUnit)),
        step_bytes(reader.step_bytes),
        reader_(reader) {}

  const char* at(const char* panel, i64 step) const { return panel + step * step_bytes; }

  const char* piece(char* buffer, const char* panel, i64 first, i64 count) const {
    reader_.restore(buffer, panel, first, count);
    return buffer;
  }

  using Cursor = const char*;
  Cursor start(const char* panel) const { return panel; }

  template <int Rows, int Panels>
  void stream(float* sums, i64 sums_stride, const float* x, Cursor* panels, i64 first, i64 count,
              Prefetch prefetching) const {
    static_assert(Rows <= std::extent_v<decltype(Reader::stream)>);
    for (int r = 0; r < Rows && first == 0; ++r)
      std::fill_n(sums + r * sums_stride, Panels * kPanel, 0.0f);
    reader_.stream[Rows - 1](sums, sums_stride, x, panels, Panels, first, count,
                             prefetching.offset);
  }

  const i64 steps, step_bytes;

 private:
  const Reader& reader_;
};

template <class F>
void multiply(const Linear& whole) {
  static constexpr Reader kReader =
      reader_of<F>(std::make_integer_sequence<int, kRowsWithDrafts>{});
  using Shared = Weights<TileOf<F>>;
  Product<TileOf<F>, Shared>::multiply(whole, Shared(whole, kReader));
}

template <class F>
void unpack_row(char* to, DType type, i64 inputs, const Tensor& packed, i64 row) {
  const i64 lane = row % kLanes, col = row % kPanel - lane;
  for (i64 first = 0; first < inputs; first += kQuantGroup) {
    const F weights{{packed.at<char>(row / kPanel), size_t(first / kQuantGroup)}};
    uint32_t quads[kQuantGroup / 4];
    for (int quad = 0; quad < kQuantGroup / 4; ++quad) quads[quad] = weights.codes(col, quad)[lane];
    alignas(64) float line[kQuantGroup];
    for (int span = 0; span < TileOf<F>::kSpans; ++span) {
      const V scale = splat(weights.scale(col, span)[lane]);
      for (int i = span * F::kSpan; i < (span + 1) * F::kSpan; i += kLanes) {
        const V codes = to_floats(load_bytes(reinterpret_cast<const char*>(quads) + i));
        if constexpr (F::kOffsets) {
          store(line + i, codes * scale + weights.offset(col, span)[lane]);
        } else {
          store(line + i, (codes - float(F::kCenter)) * scale);
        }
      }
    }
    narrow(to + first * size_of(type), type, line, std::min(kQuantGroup, inputs - first));
  }
}

template <class F>
constexpr Format format(const char* name) {
  Format format = coded_format(name, F::kCoding, multiply<F>, unpack_row<F>);
  format.codebook = F::kCodebook;
  return format;
}

}  // namespace hw::HW_ISA::integer_tile
