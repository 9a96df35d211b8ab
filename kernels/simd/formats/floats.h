// Weights in float32, bfloat16 or float16.
//
// A step holds one input for each of a panel's outputs. In bfloat16 it holds a pair, which is what
// the dot-product instructions take, and what a shift and a mask widen without any shuffle.
#pragma once

#include "simd/formats/matrix_tiles.h"

namespace hw::HW_ISA::floats {

using namespace linear;

// The register tile: a few rows of x, broadcast, against whole panels.
template <class W>
struct Tile {
  static constexpr int kGroup = std::is_same_v<W, BF16> ? 2 : 1;
  static constexpr bool kDot = kHasDot && kGroup == 2;
  static constexpr i64 kStepBytes = kPanel * kGroup * sizeof(W);
  // Two multiply-add units of latency 4 to 6 need 8 to 12 independent sums. Three quarters of
  // the registers leaves room for the weights and a broadcast.
  static constexpr int kSums = kRegisters * 3 / 4;
  // 320 inputs of a panel and of a tile's rows fill about half of a 32 KB L1.
  static constexpr i64 kPassSteps = 320 / kGroup, kPassUnit = 16;
  // x is held in 4-byte words: floats, or bfloat16 pairs for the dot product.
  static constexpr int kWordsPerStep = kDot ? 1 : kGroup;
  // A constant distance between rows costs no register. The padding spreads them over L1's sets.
  static constexpr i64 kRowWords = kPassSteps * kWordsPerStep + 16;
  static constexpr int kMatrixRows = kDot ? matrix::kPairRows : 0;

  static void convert(float* to, const char* from, DType type, i64 count) {
    if constexpr (kDot) {
      // Zeros for the partner of an odd last input, and for the rest of a matrix instruction.
      std::fill(to + count / 2, to + round_up(ceil_div(count, 2), matrix::kPairSteps), 0.0f);
      std::memcpy(to, from, count * sizeof(W));
    } else {
      widen(to, from, type, count);
    }
  }

  template <class... Arguments>
  static void matrix_tile(Arguments... arguments) {
    matrix::multiply_pairs<Tile>(arguments...);
  }

  // sums[Rows, Panels * kPanel] (+)= x[Rows, steps] @ panels
  template <int Rows, int Panels>
  static void tile(float* sums, i64 sums_stride, bool resume, const float* x,
                   const char* const* panels, i64 steps, Prefetch prefetching) {
#if defined(HW_AMX)
    if constexpr (kDot) {
      matrix::multiply_few_rows<Rows, Panels>(sums, sums_stride, resume, x, kRowWords, panels,
                                              steps, prefetching);
    } else
#endif
      register_tile<Rows, Panels>(sums, sums_stride, resume, x, panels, steps, prefetching);
  }

  template <int Rows, int Panels>
  static HW_INLINE void register_tile(float* sums, i64 sums_stride, bool resume, const float* x,
                                      const char* const* panels, i64 steps, Prefetch prefetching) {
    constexpr int kVectors = Panels * kVectorsPerPanel;
    V sum[Rows][kVectors];
    const W* w[Panels];
    HW_UNROLL
    for (int p = 0; p < Panels; ++p) w[p] = reinterpret_cast<const W*>(panels[p]);
    HW_UNROLL
    for (int r = 0; r < Rows; ++r) {
      HW_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sum[r][v] = resume ? load(sums + r * sums_stride + v * kLanes) : V{};
      }
    }
    const bool non_temporal = Panels == kStreams && prefetching.non_temporal;
    uintptr_t ahead = prefetching.offset;
    const auto step = [&](int prefetched_steps) __attribute__((always_inline)) {
      HW_UNROLL
      for (int p = 0; p < Panels && prefetched_steps; ++p)
        prefetch(uintptr_t(panels[p]) + ahead + (Panels == kTilePanels ? p * prefetching.skew : 0),
                 non_temporal);
      ahead += prefetched_steps * prefetching.advance;
      HW_UNROLL
      for (int word = 0; word < kWordsPerStep; ++word, ++x) {
        V weights[kVectors];
        HW_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const W* from = w[v / kVectorsPerPanel] + v % kVectorsPerPanel * kLanes * kGroup;
          if constexpr (kDot) {
            weights[v] = load_bits<V>(from);
          } else if constexpr (kGroup == 2) {
            const U pairs = load_bits<U>(from);
            weights[v] = word ? second_of_pairs(pairs) : first_of_pairs(pairs);
          } else {
            weights[v] = load(from);
          }
        }
        HW_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const U input = splat_bits(load_bits<uint32_t>(x + r * kRowWords));
          HW_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            if constexpr (kDot) {
              sum[r][v] = dot_pairs(sum[r][v], input, U(weights[v]));
            } else {
              sum[r][v] = multiply_add(sum[r][v], V(input), weights[v]);
            }
          }
        }
        // Makes the compiler load the pairs again, where keeping them would spill the sums.
        HW_UNROLL
        for (int p = 0; p < Panels && kWordsPerStep > 1; ++p) asm("" : "+r"(w[p]));
      }
      HW_UNROLL
      for (int p = 0; p < Panels; ++p) w[p] += kPanel * kGroup;
    };
    // A core that is shared with another thread runs short of slots for instructions. So the
    // tallest tiles, which do nearly all of a long step's work, count and prefetch less often.
    if constexpr (Panels == kTilePanels && (Rows + 1) * kVectors >= kSums) {
      constexpr int kStepsPerLine = kCacheLine / kStepBytes;
      for (; steps >= 4; steps -= 4) {
        HW_UNROLL
        for (int s = 0; s < 4; ++s) step(s % kStepsPerLine ? 0 : kStepsPerLine);
      }
    }
    for (; steps > 0; --steps) step(1);
    HW_UNROLL
    for (int r = 0; r < Rows; ++r) {
      HW_UNROLL
      for (int v = 0; v < kVectors; ++v) store(sums + r * sums_stride + v * kLanes, sum[r][v]);
    }
  }
};

// Where in a packed weight one output's input lies.
template <class W>
W& element(const Tensor& packed, i64 output, i64 input) {
  constexpr int kGroup = Tile<W>::kGroup;
  W* panel = packed.at<W>(output / kPanel);
  return panel[(input / kGroup * kPanel + output % kPanel) * kGroup + input % kGroup];
}

template <class W>
constexpr DType kType = std::is_same_v<W, BF16>  ? DType::bf16
                        : std::is_same_v<W, F16> ? DType::f16
                                                 : DType::f32;

template <class W>
bool pack_panel(const Tensor& packed, const Tensor& weight, i64 panel) {
  std::memset(packed.at<W>(panel), 0, packed.shape[1] * packed.cols() * sizeof(W));
  const i64 inputs = weight.cols(), last = std::min(weight.shape[0], (panel + 1) * kPanel);
  float* scratch = thread_scratch(2 * round_up(inputs, 16));
  for (i64 output = panel * kPanel; output < last; ++output) {
    const char* row = weight.row(output);
    if (weight.type != kType<W>) {
      char* rounded = reinterpret_cast<char*>(scratch + round_up(inputs, 16));
      widen(scratch, row, weight.type, inputs);
      narrow(rounded, kType<W>, scratch, inputs);
      row = rounded;
    }
    for (i64 i = 0; i < inputs; ++i)
      element<W>(packed, output, i) = load_bits<W>(row + i * sizeof(W));
  }
  return true;
}

template <class W>
void unpack_row(char* to, DType type, i64 inputs, const Tensor& packed, i64 output) {
  float* scratch = thread_scratch(2 * round_up(inputs, 16));
  char* row = type == kType<W> ? to : reinterpret_cast<char*>(scratch + round_up(inputs, 16));
  for (i64 i = 0; i < inputs; ++i)
    std::memcpy(row + i * sizeof(W), &element<W>(packed, output, i), sizeof(W));
  if (row == to) return;
  widen(scratch, row, kType<W>, inputs);
  narrow(to, type, scratch, inputs);
}

// The dot-product instructions take x in bfloat16. The other tiles widen any type to float32.
template <class W>
bool takes(DType x) {
  return x == kType<W> || kType<W> != DType::bf16;
}

template <class W>
constexpr Format format(const char* name) {
  constexpr i64 kGroup = Tile<W>::kGroup;
  return {name,     kType<W>,          kGroup,        kPanel * kGroup,
          takes<W>, multiply<Tile<W>>, pack_panel<W>, unpack_row<W>};
}

}  // namespace hw::HW_ISA::floats
