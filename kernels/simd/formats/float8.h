// E4M3 floats, with a float32 scale for 128 inputs, in two words. They are multiplied as float32,
// so x is not rounded.
#pragma once

#include "simd/formats/floats.h"
#include "simd/formats/records.h"

namespace hw::HW_ISA::float8 {

using namespace records;
using Plain = floats::Tile<float>;

struct Group : Record<8, 4, 2, 0, 2> {
  // With the 256 by which float16's exponent bias shrinks each value.
  HW_INLINE V scale(i64 col) const {
    return V(extend(word(0, col)) | extend(word(1, col)) << 16) * 256;
  }

  // Input `first` of the group, which is even, or else the one after it.
  HW_INLINE V value(i64 col, i64 first, bool second) const {
    typedef int16_t Signed __attribute__((vector_size(sizeof(Halves))));
    const Halves pair = load_bits<Halves>(codes_ + first * kPanel + col * 2);
    return from_f16(Halves(Signed(second ? pair : pair << 8) >> 1) & 0xbf80);
  }
};

// Calls `body(input, vector, weights)` for some inputs of a panel, from an even one.
template <class Body>
HW_INLINE void for_each(const char* panel, i64 first, i64 count, Body body) {
  for (i64 input = first, last = first + count; input < last;) {
    const Group group{{panel, size_t(input / kQuantGroup)}};
    V scales[kVectorsPerPanel];
    HW_UNROLL
    for (int v = 0; v < kVectorsPerPanel; ++v) scales[v] = group.scale(v * kLanes);
    const i64 start = input / kQuantGroup * kQuantGroup;
    for (const i64 stop = std::min(last, start + kQuantGroup); input < stop; input += 2) {
      HW_UNROLL
      for (int i = 0; i < 2 * kVectorsPerPanel; ++i) {
        const int second = i / kVectorsPerPanel, v = i % kVectorsPerPanel;
        body(input + second, v, group.value(v * kLanes, input - start, second) * scales[v]);
      }
    }
  }
}

// As InPlace in linear.h. A step is one input.
struct Weights {
  static constexpr i64 step_bytes = ceil_div(Group::kMeanGroupBytes, kQuantGroup);
  static constexpr i64 kBufferBytes = Plain::kPassSteps * Plain::kStepBytes;
  static constexpr int kStreamSums = Plain::kSums, kStreamRows = 4;

  explicit Weights(const Linear& whole) : steps(round_up(whole.inputs(), 2)) {}

  static const char* at(const char* panel, i64 step) {
    return panel + step * Group::kMeanGroupBytes / kQuantGroup;
  }

  const char* piece(char* buffer, const char* panel, i64 first, i64 count) const {
    for_each(panel, first, count, [&](i64 input, int v, V weights) {
      store(reinterpret_cast<float*>(buffer) + (input - first) * kPanel + v * kLanes, weights);
    });
    return buffer;
  }

  using Cursor = const char*;
  Cursor start(const char* panel) const { return panel; }

  template <int Rows, int Panels>
  void stream(float* sums, i64 sums_stride, const float* x, Cursor* panels, i64 first, i64 count,
              Prefetch prefetching) const {
    // The streams take short turns, so that one's chain of sums overlaps with the next one's.
    constexpr i64 kTurn = 16;
    for (i64 step = first; step < first + count; step += kTurn) {
      for (int p = 0; p < Panels; ++p) {
        for (i64 line = 0; line < kTurn * step_bytes; line += kCacheLine)
          prefetch(uintptr_t(at(panels[p], step)) + prefetching.offset + line);
        V sum[Rows * kVectorsPerPanel];
        const auto place = [&](int i) {
          return sums + i / kVectorsPerPanel * sums_stride + p * kPanel +
                 i % kVectorsPerPanel * kLanes;
        };
        HW_UNROLL
        for (int i = 0; i < Rows * kVectorsPerPanel; ++i) sum[i] = step ? load(place(i)) : V{};
        for_each(panels[p], step, std::min(kTurn, first + count - step),
                 [&](i64 input, int v, V weights) __attribute__((always_inline)) {
                   HW_UNROLL
                   for (int r = 0; r < Rows; ++r) {
                     V& to = sum[r * kVectorsPerPanel + v];
                     to = fused(to, splat(x[r * Plain::kRowWords + input - first]), weights);
                   }
                 });
        HW_UNROLL
        for (int i = 0; i < Rows * kVectorsPerPanel; ++i) store(place(i), sum[i]);
      }
    }
  }

  const i64 steps;
};

inline void unpack_row(char* to, DType type, i64 inputs, const Tensor& packed, i64 row) {
  float* line = thread_scratch(round_up(inputs, 16));
  for_each(packed.at<char>(row / kPanel), 0, inputs, [&](i64 input, int v, V weights) {
    if (v == row % kPanel / kLanes) line[input] = weights[row % kLanes];
  });
  narrow(to, type, line, inputs);
}

constexpr Format format(const char* name) {
  return coded_format(name, Group::kCoding, multiply<Plain, Weights>, unpack_row);
}

}  // namespace hw::HW_ISA::float8
