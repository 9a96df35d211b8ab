// Weights of 8 or 4 bits, each of which stands for (code - zero) * scale.
//
// A step is one record, which holds a group of 32 inputs for each of a panel's outputs. In order:
//  - the codes, in lines of four inputs for each output. At 4 bits, a byte holds input i in its low
//    half and input i + 16 in its high half.
//  - a float16 scale for each output.
//  - at 4 bits, a byte for each output: its zero, in sixteenths. At 8 bits, the zero is 128.
#pragma once

#include "simd/bytes.h"
#include "simd/linear.h"
#include "simd/math.h"

namespace hw::HW_ISA::integers {

using namespace linear;

constexpr i64 kQuantGroup = 32;
constexpr float kZeroSteps = 16;
constexpr i64 code_bytes(int bits) { return kPanel * kQuantGroup * bits / 8; }
constexpr i64 record_bytes(int bits) { return code_bytes(bits) + kPanel * (bits == 4 ? 3 : 2); }

// The scales and zero points of a record's columns, from `col`.
template <int Bits>
HW_INLINE V scales_of(const char* record, i64 col) {
  return from_f16(load_bits<Halves>(record + code_bytes(Bits) + 2 * col));
}

template <int Bits>
HW_INLINE V zeros_of(const char* record, i64 col) {
  if constexpr (Bits == 8) return splat(128);
  const char* from = record + code_bytes(Bits) + 2 * kPanel + col;
  return to_floats(load_bytes(from)) * (1.0f / kZeroSteps);
}

// The codes of inputs 4 * quad to 4 * quad + 3, in the first or the second half of the group.
template <int Bits>
HW_INLINE U codes_of(const char* record, i64 col, int half, int quad) {
  if constexpr (Bits == 8) return load_bits<U>(record + ((4 * half + quad) * kPanel + col) * 4);
  return load_bits<U>(record + (quad * kPanel + col) * 4) >> 4 * half & 0x0f0f0f0f;
}

// The register tile. Each group of x is rounded to 8 bits with a scale of its own, so the products
// are integers, and floats come in once a group.
template <int Bits>
struct Tile {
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
                   const char* const* panels, i64 steps, Prefetch prefetching) {
    constexpr int kVectors = Panels * kVectorsPerPanel;
    for (int r = 0; r < Rows && !resume; ++r)
      std::fill_n(sums + r * sums_stride, Panels * kPanel, 0.0f);
    const char* w[Panels];
    HW_UNROLL
    for (int p = 0; p < Panels; ++p) w[p] = panels[p];
    for (i64 s = 0; s < steps;
         ++s, x += kWordsPerStep, prefetching.offset += prefetching.advance - kStepBytes) {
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
      for (i64 at = 0; at < prefetching.advance; at += kCacheLine) {
        HW_UNROLL
        for (int p = 0; p < Panels; ++p) prefetch(uintptr_t(w[p]) + prefetching.offset + at);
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

// Quantizing: each lane works on one output of a panel.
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

// `codes` are those of the group's inputs, for the outputs from `col`.
template <int Bits>
void write_record(char* record, i64 col, const U* codes, Grid grid) {
  U words[Bits] = {};
  for (int k = 0; k < kQuantGroup; ++k)
    words[k / 4 % Bits] |= codes[k] << (k % 4 * 8 + k / 4 / Bits * 4);
  for (int i = 0; i < Bits; ++i) std::memcpy(record + (i * kPanel + col) * 4, &words[i], sizeof(U));
  const Halves scale = to_f16(grid.scale);
  std::memcpy(record + code_bytes(Bits) + 2 * col, &scale, sizeof scale);
  for (int lane = 0; Bits == 4 && lane < kLanes; ++lane) {
    record[code_bytes(Bits) + 2 * kPanel + col + lane] = char(int(grid.zero[lane] * kZeroSteps));
  }
}

template <int Bits>
void quantize_group(char* record, i64 col, const V* weights) {
  V low{}, high{}, nan_if_not_finite{};
  for (int k = 0; k < kQuantGroup; ++k) {
    low = -max(-low, -weights[k]), high = max(high, weights[k]),
    nan_if_not_finite += 0 * weights[k];
  }
  const Grid grid = Bits == 4 ? fit(weights, low, high)
                              : Grid{storable(max(high, -low) / 127, V{}).scale, splat(128)};
  const V inverse = 1 / grid.scale;
  U codes[kQuantGroup];
  for (int k = 0; k < kQuantGroup; ++k)
    codes[k] = U(code_for<Bits>(weights[k], inverse, grid.zero) + kRounder) & 0xff;
  write_record<Bits>(record, col, codes, {grid.scale + nan_if_not_finite, grid.zero});
}

template <int Bits>
void pack_quantized_panel(const Tensor& packed, const Quantized& weight, i64 panel) {
  const i64 steps = packed.shape[1], steps_per_group = steps / weight.scales.cols();
  for (i64 step = 0; step < steps; ++step) {
    const i64 first = step * kQuantGroup,
              count = std::min(kQuantGroup, weight.codes.cols() - first);
    for (i64 col = 0, row = panel * kPanel; col < kPanel; col += kLanes) {
      U codes[kQuantGroup] = {};
      Grid grid{};
      for (int lane = 0; lane < kLanes && row < weight.codes.shape[0]; ++lane, ++row) {
        const uint8_t* given = weight.codes.at<uint8_t>(row) + first;
        for (i64 k = 0; k < count; ++k) codes[k][lane] = given[k] & ((1 << Bits) - 1);
        const i64 group = step / steps_per_group;
        grid.scale[lane] = *weight.scales.at<float>(row, group);
        grid.zero[lane] = weight.zeros ? *weight.zeros->at<uint8_t>(row, group) : 1 << (Bits - 1);
      }
      write_record<Bits>(packed.at<char>(panel, step), col, codes, grid);
    }
  }
}

template <int Bits>
bool pack_panel(const Tensor& packed, const Tensor& weight, i64 panel) {
  for (i64 group = 0; group < packed.shape[1]; ++group) {
    const i64 first = group * kQuantGroup, count = std::min(kQuantGroup, weight.cols() - first);
    for (i64 col = 0, row = panel * kPanel; col < kPanel; col += kLanes) {
      alignas(64) float line[kQuantGroup];
      V weights[kQuantGroup] = {};
      for (int lane = 0; lane < kLanes && row < weight.shape[0]; ++lane, ++row) {
        widen(line, weight.row(row) + first * size_of(weight.type), weight.type, count);
        for (i64 k = 0; k < count; ++k) weights[k][lane] = line[k];
      }
      quantize_group<Bits>(packed.at<char>(panel, group), col, weights);
    }
  }
  return true;
}

template <int Bits>
void unpack_row(char* to, DType type, i64 inputs, const Tensor& packed, i64 row) {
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

inline bool takes(DType) { return true; }

template <int Bits>
constexpr Format format(const char* name) {
  return {name,
          DType::u8,
          kQuantGroup,
          record_bytes(Bits),
          takes,
          run<Product<Tile<Bits>>>,
          pack_panel<Bits>,
          pack_quantized_panel<Bits>,
          unpack_row<Bits>};
}

}  // namespace hw::HW_ISA::integers
