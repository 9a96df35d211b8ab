// LoRA's two products, in which each token has the index of its own adapter.
//
// Neighbouring tokens with one adapter share each load of its weights. The shapes alone choose the
// order of the sums, so a token has the same bits with any neighbours.
#pragma once

#include "simd/bytes.h"
#include "simd/math.h"

namespace hw::HW_ISA::adapters {

// A task's tokens and outputs. One token's wide product still spreads over the threads.
constexpr i64 kTaskTokens = 32, kTaskOutputs = 1024;

// Some tokens that have one adapter, and some of their outputs.
template <class W>
struct Run {
  // The row of an output. Those past the last repeat it, and their sums are dropped.
  const W* row(i64 output) const { return weights + std::min(output, outputs - 1) * stride; }

  // Stores, or adds, a token's sums for `count` outputs from `output`.
  void finish(i64 token, i64 output, const float* sums, i64 count) const {
    with_type(out.type, [&](auto* tag) {
      auto* to = out.at<std::remove_pointer_t<decltype(tag)>>(token) + output;
      for (i64 i = 0; i < count; i += kLanes) {
        const V before = add ? load(to + i, count - i) : V{};
        store(to + i, fused(before, load(sums + i), splat(scale)), count - i);
      }
    });
  }

  const Tensor out, x;
  const W* const weights;
  const i64 stride, outputs;
  const float scale;
  const bool add;
};

// For many inputs and few outputs. Inputs are in the lanes, and four outputs share a horizontal
// sum.
template <int Tokens, class W>
void shrink(const Run<W>& run, i64 token) {
  const i64 size = run.x.cols(), padded = round_up(size, 16);
  float* const x = thread_scratch(Tokens * padded);
  for (int t = 0; t < Tokens; ++t) widen(x + t * padded, run.x.row(token + t), run.x.type, size);
  alignas(64) float sums[Tokens][kTaskOutputs];
  for (i64 output = 0; output < run.outputs; output += 4) {
    const W* rows[] = {run.row(output), run.row(output + 1), run.row(output + 2),
                       run.row(output + 3)};
    V sum[Tokens][4] = {};
    const auto add = [&](i64 d, i64 count) __attribute__((always_inline)) {
      HW_UNROLL
      for (int r = 0; r < 4; ++r) {
        const V weight = load(rows[r] + d, count);
        HW_UNROLL
        for (int t = 0; t < Tokens; ++t)
          sum[t][r] = fused(sum[t][r], load(x + t * padded + d), weight);
      }
    };
    i64 d = 0;
    for (; d + kLanes <= size; d += kLanes) add(d, kLanes);
    if (d < size) add(d, size - d);
    HW_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      // Whole vectors are read back, so the lanes after these four must be written too.
      if (output % kLanes == 0) store(sums[t] + output, V{});
      const V4 four = sums_of(sum[t][0], sum[t][1], sum[t][2], sum[t][3]);
      std::memcpy(sums[t] + output, &four, sizeof four);
    }
  }
  for (int t = 0; t < Tokens; ++t) run.finish(token + t, 0, sums[t], run.outputs);
}

// The inputs that `expand` transposes at a time, which are 16 bytes or more of a row.
constexpr i64 kInputStep = 8;

// For few inputs and many outputs. The weights are transposed, so that outputs are in the lanes.
template <class W>
void expand(const Run<W>& run) {
  // Eight chains hide the latency of two multiply-add units.
  constexpr int kVectors = 8, kWidth = kVectors * kLanes, kPerWord = 4 / sizeof(W);
  const i64 size = run.x.cols(), padded = round_up(size, 16), tokens = run.x.shape[0];
  float *const columns = thread_scratch(size * kWidth + tokens * padded),
               *x = columns + size * kWidth;
  for (i64 t = 0; t < tokens; ++t) widen(x + t * padded, run.x.row(t), run.x.type, size);
  for (i64 output = 0; output < run.outputs; output += kWidth) {
    for (int v = 0; v < kVectors; ++v) {
      const W* rows[kLanes];
      HW_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) rows[lane] = run.row(output + v * kLanes + lane);
      for (i64 d = 0; d < size; d += 4 * kPerWord) {
        U words[4];
        load_transposed(words, rows, d);
        HW_UNROLL
        for (int i = 0; i < 4 * kPerWord; ++i) {
          store(columns + (d + i) * kWidth + v * kLanes,
                V(element_of<W>(words[i / kPerWord], i % kPerWord)));
        }
      }
    }
    for (i64 t = 0; t < tokens; ++t) {
      V sum[kVectors] = {};
      for (i64 d = 0; d < size; ++d) {
        const V input = splat(x[t * padded + d]);
        HW_UNROLL
        for (int v = 0; v < kVectors; ++v)
          sum[v] = fused(sum[v], load(columns + d * kWidth + v * kLanes), input);
      }
      alignas(64) float sums[kWidth];
      HW_UNROLL
      for (int v = 0; v < kVectors; ++v) store(sums + v * kLanes, sum[v]);
      run.finish(t, output, sums, std::min<i64>(kWidth, run.outputs - output));
    }
  }
}

template <class W>
void multiply_run(const Run<W>& run, bool expands) {
  if (expands) return expand(run);
  // Their sums take half of the registers.
  constexpr int kTokens = kRegisters / 8;
  for (i64 t = 0, tokens = run.x.shape[0]; t < tokens; t += kTokens)
    with_count<kTokens>(tokens - t, [&](auto count) { shrink<count()>(run, t); });
}

inline void multiply(const Tensor& out, const Tensor& x, const Tensor& weights,
                     const Tensor& indices, float scale, bool add) {
  const bool expands = x.cols() < out.cols() && x.cols() % kInputStep == 0;
  const i64 tiles = ceil_div(x.shape[0], kTaskTokens);
  // Where few tokens shrink, the threads share out their outputs.
  const i64 width = expands || tiles >= thread_count()
                        ? kTaskOutputs
                        : std::min(kTaskOutputs, round_up(ceil_div(out.cols(), thread_count()), 4));
  const i64 pieces = ceil_div(out.cols(), width);
  const auto run_task = [&](i64 task) {
    const i64 output = task % pieces * width, outputs = std::min(width, out.cols() - output);
    const i64 end = std::min(x.shape[0], (task / pieces + 1) * kTaskTokens);
    for (i64 first = task / pieces * kTaskTokens, last = first; first < end; first = last) {
      const i64 index = indices.index(first);
      while (last < end && indices.index(last) == index) ++last;
      const Tensor own = out.slice(0, first, last - first).slice(1, output, outputs);
      if (index >= 0) {
        with_type(weights.type, [&](auto* tag) {
          using W = std::remove_pointer_t<decltype(tag)>;
          multiply_run<W>({own, x.slice(0, first, last - first), weights.at<W>(index, output),
                           weights.stride[1], outputs, scale, add},
                          expands);
        });
      } else if (!add) {
        for (i64 t = 0; t < last - first; ++t)
          std::memset(own.row(t), 0, outputs * size_of(out.type));
      }
    }
  };
  // A batch with no adapter should not wake the other threads.
  bool adapted = false;
  for (i64 t = 0; t < x.shape[0]; ++t) adapted |= indices.index(t) >= 0;
  if (!adapted && add) return;
  parallel_rows(tiles * pieces, adapted ? std::min(width, out.cols()) * x.cols() : 1,
                [&](i64 first, i64 last) {
                  for (i64 task = first; task < last; ++task) run_task(task);
                });
}

}  // namespace hw::HW_ISA::adapters
