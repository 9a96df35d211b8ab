// From float weights to records, and back. Each lane works on one column of a panel.
#pragma once

#include "simd/bytes.h"
#include "simd/math.h"

namespace hw::HW_ISA::quantize {

// A weight is (code - zero) * scale.
struct Grid {
  V scale, zero;
};

HW_INLINE V clamp(V x, float low, float high) {
  return x > low ? (x < high ? x : splat(high)) : splat(low);
}
HW_INLINE V nearest(V x) { return (x + kRounder) - kRounder; }

// The nearest grid that a record can hold. Its scale is never zero.
HW_INLINE Grid storable(V scale, V zero) {
  return {from_f16(to_f16(clamp(scale, 0x1p-24f, 65504))),
          nearest(clamp(zero * kZeroSteps, 0, 255)) * (1.0f / kZeroSteps)};
}

template <int Bits>
HW_INLINE V code_for(V weight, V inverse, V zero) {
  return nearest(clamp(weight * inverse + zero, 0, (1 << Bits) - 1));
}

// Sixteen levels are few enough that it pays to clip the extremes. From each of several widths,
// alternates between rounding and a least-squares fit to the codes, and keeps the least error.
inline Grid fit(const V* weights, V low, V high) {
  V total{}, least = splat(INFINITY);
  for (int k = 0; k < kQuantGroup; ++k) total += weights[k];
  Grid best = storable((high - low) / 15, low / (low - high) * 15);
  for (const float steps : {15.0f, 14.6f, 15.4f, 15.8f, 16.3f}) {
    Grid grid = storable((high - low) / steps, low / (low - high) * steps + (15 - steps) / 2);
    for (int round = 0; round < 3; ++round) {
      const V inverse = 1 / grid.scale;
      V error{}, codes{}, squares{}, products{};
      for (int k = 0; k < kQuantGroup; ++k) {
        const V code = code_for<4>(weights[k], inverse, grid.zero);
        const V miss = (code - grid.zero) * grid.scale - weights[k];
        error += miss * miss, codes += code, squares += code * code, products += code * weights[k];
      }
      best = {error < least ? grid.scale : best.scale, error < least ? grid.zero : best.zero};
      least = error < least ? error : least;
      constexpr float n = kQuantGroup;
      const V scale = (n * products - codes * total) / (n * squares - codes * codes);
      grid = storable(scale, (codes - total / scale) / n);
    }
  }
  return best;
}

template <int Bits>
void write_record(char* record, i64 col, const V* weights) {
  V low{}, high{}, poison{};
  for (int k = 0; k < kQuantGroup; ++k) {
    low = -max(-low, -weights[k]), high = max(high, weights[k]), poison += 0 * weights[k];
  }
  const Grid grid = Bits == 4 ? fit(weights, low, high)
                              : Grid{storable(max(high, -low) / 127, V{}).scale, splat(128)};
  const V inverse = 1 / grid.scale;
  U words[Bits] = {};
  for (int k = 0; k < kQuantGroup; ++k) {
    const U code = U(code_for<Bits>(weights[k], inverse, grid.zero) + kRounder) & 0xff;
    words[k / 4 % Bits] |= code << (k % 4 * 8 + k / 4 / Bits * 4);
  }
  for (int i = 0; i < Bits; ++i) std::memcpy(record + (i * kPanel + col) * 4, &words[i], sizeof(U));
  const Halves scale = to_f16(grid.scale + poison);  // What was not finite stays so.
  std::memcpy(record + code_bytes(Bits) + 2 * col, &scale, sizeof scale);
  for (int lane = 0; Bits == 4 && lane < kLanes; ++lane) {
    record[code_bytes(Bits) + 2 * kPanel + col + lane] = char(int(grid.zero[lane] * kZeroSteps));
  }
}

inline void panel(const Tensor& packed, const Tensor& weight, i64 panel) {
  for (i64 group = 0; group < packed.shape[1]; ++group) {
    const i64 first = group * kQuantGroup, count = std::min(kQuantGroup, weight.cols() - first);
    for (i64 col = 0, row = panel * kPanel; col < kPanel; col += kLanes) {
      alignas(64) float line[kQuantGroup];
      V weights[kQuantGroup] = {};
      for (int lane = 0; lane < kLanes && row < weight.shape[0]; ++lane, ++row) {
        widen(line, weight.row(row) + first * size_of(weight.type), weight.type, count);
        for (i64 k = 0; k < count; ++k) weights[k][lane] = line[k];
      }
      const auto write = bits_of(packed) == 4 ? write_record<4> : write_record<8>;
      write(packed.at<char>(panel, group), col, weights);
    }
  }
}

template <int Bits>
void restore(char* to, DType type, i64 inputs, const Tensor& packed, i64 row) {
  const i64 lane = row % kLanes, col = row % kPanel - lane;
  for (i64 first = 0; first < inputs; first += kQuantGroup) {
    const char* record = packed.at<char>(row / kPanel, first / kQuantGroup);
    const float scale = scales_of<Bits>(record, col)[lane],
                zero = zeros_of<Bits>(record, col)[lane];
    alignas(64) float line[kQuantGroup];
    for (int quad = 0; quad < kQuantGroup / 4; ++quad) {
      const uint32_t codes = codes_of<Bits>(record, col, quad / 4, quad % 4)[lane];
      for (int i = 0; i < 4; ++i)
        line[4 * quad + i] = (float(codes >> 8 * i & 0xff) - zero) * scale;
    }
    narrow(to + first * size_of(type), type, line, std::min(kQuantGroup, inputs - first));
  }
}

inline void restore_row(char* to, DType type, i64 inputs, const Tensor& packed, i64 row) {
  (bits_of(packed) == 4 ? restore<4> : restore<8>)(to, type, inputs, packed, row);
}

}  // namespace hw::HW_ISA::quantize
