// E4M3 floats, with a float32 scale for each record of 128 inputs, in two words. A record is
// widened to float16 and multiplied as that, so x is not rounded. Its sums are then scaled.
#pragma once

#include "simd/formats/floats.h"
#include "simd/formats/records.h"

namespace hw::HW_ISA::float8 {

using namespace records;
using Plain = floats::Tile<F16>;

constexpr i64 kRecordInputs = 4 * kQuantGroup;

// A widened record is Plain's steps, and then the scales.
constexpr i64 kScalesAt = kRecordInputs * Plain::kStepBytes;
constexpr i64 kWidenedBytes = kScalesAt + kPanel * sizeof(float);

// Widens the inputs that one cache line holds to steps of Plain.
constexpr i64 kLineInputs = kCacheLine / kPanel;
HW_INLINE void widen_line(char* to, const char* line) {
  constexpr int kBytes = std::min<int>(sizeof(V), Plain::kStepBytes);
  typedef int16_t Signed __attribute__((vector_size(kBytes)));
  HW_UNROLL
  for (int at = 0; at < kCacheLine; at += kBytes) {
    const Signed pairs = load_bits<Signed>(line + at);
    const Signed even = (pairs << 8 >> 1) & ~0x407f, odd = (pairs >> 1) & ~0x407f;
    char* step = to + at / Plain::kStepBytes * Plain::kStepBytes + at;
    std::memcpy(step, &even, kBytes);
    std::memcpy(step + Plain::kStepBytes, &odd, kBytes);
  }
}

struct Stored : Record<8, 4, 2, 0, 2> {
  // The record that holds `input`.
  HW_INLINE Stored(const char* panel, i64 input) : Record(panel, input / kRecordInputs * 4) {}

  const char* codes() const { return codes_; }

  // With the 256 by which float16's exponent bias shrinks each value.
  HW_INLINE V scale(i64 col) const {
    return V(extend(word(0, col)) | extend(word(1, col)) << 16) * 256;
  }

  void widen(char* to) const {
    for (i64 input = 0; input < kRecordInputs; input += kLineInputs)
      widen_line(to + input * Plain::kStepBytes, codes_ + input * kPanel);
    for (i64 col = 0; col < kPanel; col += kLanes)
      store(reinterpret_cast<float*>(to + kScalesAt) + col, scale(col));
  }
};

// sums[Rows, Panels * kPanel] (+)= a record's own sums * scale(panel, col)
template <int Rows, int Panels, class Scale>
HW_INLINE void add_record(float* sums, i64 sums_stride, bool resume, const float* own,
                          Scale scale) {
  HW_UNROLL
  for (i64 col = 0; col < Panels * kPanel; col += kLanes) {
    const V factor = scale(col / kPanel, col % kPanel);
    HW_UNROLL
    for (int r = 0; r < Rows; ++r) {
      float* to = sums + r * sums_stride + col;
      store(to, fused(resume ? load(to) : V{}, load(own + r * Panels * kPanel + col), factor));
    }
  }
}

// The many-row tile, on widened records.
struct Tile : Plain {
  static constexpr i64 kPassSteps = 2 * kRecordInputs, kPassUnit = kRecordInputs;
  static_assert(kPassSteps <= Plain::kPassSteps);

  // Plain pads x to a whole vector, which is whole lines too.
  static_assert(kLanes % kLineInputs == 0);

  template <int Rows, int Panels>
  static void tile(float* sums, i64 sums_stride, bool resume, const float* x,
                   const char* const* panels, i64 steps, Prefetch prefetching) {
    const char* records[Panels];
    std::copy_n(panels, Panels, records);
    for (i64 step = 0; step < steps; step += kRecordInputs) {
      alignas(64) float own[Rows * Panels * kPanel];
      sum_record<Rows, Panels>(own, x + step, records, std::min(kRecordInputs, steps - step),
                               prefetching);
      add_record<Rows, Panels>(sums, sums_stride, resume || step, own, [&](int p, i64 col) {
        return load_bits<V>(records[p] + kScalesAt + col * sizeof(float));
      });
      prefetching.offset += kRecordInputs * prefetching.advance - kWidenedBytes;
      for (const char*& record : records) record += kWidenedBytes;
    }
  }

 private:
  // Out of line, or GCC spills the sums.
  template <int Rows, int Panels, class... Arguments>
  static HW_NOINLINE void sum_record(float* own, Arguments... arguments) {
    register_tile<Rows, Panels>(own, Panels * kPanel, false, arguments...);
  }
};

// As InPlace in linear.h. A step is one input.
struct Weights {
  static constexpr i64 step_bytes = ceil_div(Stored::kMeanGroupBytes, kQuantGroup);
  static constexpr i64 kBufferBytes = Tile::kPassSteps / kRecordInputs * kWidenedBytes;
  static constexpr int kStreamSums = kRegisters / 2, kStreamRows = 4;

  static Reading reading(i64) { return several_streams(); }

  explicit Weights(const Linear& whole) : steps(round_up(whole.inputs(), kLineInputs)) {}

  static const char* at(const char* panel, i64 step) {
    return panel + step * Stored::kMeanGroupBytes / kQuantGroup;
  }

  const char* piece(char* buffer, const char* panel, i64 first, i64 count) const {
    for (i64 step = 0; step < count; step += kRecordInputs)
      Stored(panel, first + step).widen(buffer + step / kRecordInputs * kWidenedBytes);
    return buffer;
  }

  using Cursor = const char*;
  Cursor start(const char* panel) const { return panel; }

  template <int Rows, int Panels>
  void stream(float* sums, i64 sums_stride, const float* x, Cursor* panels, i64 first, i64 count,
              Prefetch prefetching) const {
    for (i64 step = first; step < first + count; step += kRecordInputs) {
      alignas(64) float own[Rows * Panels * kPanel];
      sum_record<Rows, Panels>(own, x + step - first, panels,
                               Stored(panels[0], step).codes() - panels[0],
                               std::min(kRecordInputs, first + count - step), prefetching.offset);
      add_record<Rows, Panels>(sums, sums_stride, step, own,
                               [&](int p, i64 col) { return Stored(panels[p], step).scale(col); });
    }
  }

  const i64 steps;

 private:
  // Each line is widened into memory, from which Zen converts twice as fast as from half a
  // register. It is multiplied a turn later, so that nothing waits for it.
  template <int Rows, int Panels>
  static HW_NOINLINE void sum_record(float* own, const float* x, const Cursor* panels, i64 at,
                                     i64 count, i64 read_ahead) {
    constexpr int kVectors = Panels * kVectorsPerPanel;
    V sum[Rows * kVectors];
    HW_UNROLL
    for (int i = 0; i < Rows * kVectors; ++i) sum[i] = V{};
    alignas(64) F16 lines[Panels][kLineInputs][kPanel];
    const auto widen = [&](int p) __attribute__((always_inline)) {
      widen_line(reinterpret_cast<char*>(lines[p]), panels[p] + at);
      asm("" : "+m"(lines[p]));
    };
    HW_UNROLL
    for (int p = 0; p < Panels; ++p) widen(p);
    for (const float* const end = x + count; x < end; x += kLineInputs) {
      const uintptr_t ahead = at + read_ahead;
      at += x + kLineInputs < end ? kCacheLine : 0;
      HW_UNROLL
      for (int p = 0; p < Panels; ++p) {
        prefetch(uintptr_t(panels[p]) + ahead);
        HW_UNROLL
        for (int i = 0; i < kLineInputs * kVectorsPerPanel; ++i) {
          const int input = i / kVectorsPerPanel, v = i % kVectorsPerPanel;
          const V weights = load(lines[p][input] + v * kLanes);
          HW_UNROLL
          for (int r = 0; r < Rows; ++r) {
            const int k = r * kVectors + p * kVectorsPerPanel + v;
            sum[k] = fused(sum[k], splat(x[r * Tile::kRowWords + input]), weights);
          }
        }
        widen(p);
      }
    }
    HW_UNROLL
    for (int i = 0; i < Rows * kVectors; ++i) store(own + i * kLanes, sum[i]);
  }
};

inline void unpack_row(char* to, DType type, i64 inputs, const Tensor& packed, i64 row) {
  for (i64 first = 0; first < inputs; first += kRecordInputs) {
    alignas(64) char widened[kWidenedBytes];
    Stored(packed.at<char>(row / kPanel), first).widen(widened);
    const V scale = splat(load_bits<float>(widened + kScalesAt + row % kPanel * 4));
    F16 column[kRecordInputs];
    for (i64 i = 0; i < kRecordInputs; ++i)
      column[i] = load_bits<F16>(widened + i * Plain::kStepBytes + row % kPanel * 2);
    alignas(64) float values[kRecordInputs];
    for (i64 i = 0; i < kRecordInputs; i += kLanes) store(values + i, load(column + i) * scale);
    narrow(to + first * size_of(type), type, values, std::min(kRecordInputs, inputs - first));
  }
}

constexpr Format format(const char* name) {
  return coded_format(name, Stored::kCoding, multiply<Tile, Weights>, unpack_row);
}

}  // namespace hw::HW_ISA::float8
