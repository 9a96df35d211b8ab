// Kernels in which each token has an index of its own: its adapter, or its place among an expert's.
#pragma once

#include "simd/rows.h"

namespace hw::HW_ISA::indexed {

// Outputs per task: one token's wide product still spreads over the threads.
constexpr i64 kOutputs = 256;

// Four outputs at once share the loads of x and one horizontal sum.
template <class W>
void dot_rows(float* out, const W* weights, i64 stride, i64 count, const float* x, i64 size) {
  for (i64 first = 0; first < count; first += 4) {
    V sum[4] = {};
    for (i64 d = 0; d < size; d += kLanes) {
      HW_UNROLL
      for (int r = 0; r < 4; ++r) {
        sum[r] +=
            load(x + d) * load(weights + std::min(first + r, count - 1) * stride + d, size - d);
      }
    }
    const V4 four = sums_of(sum[0], sum[1], sum[2], sum[3]);
    std::memcpy(out + first, &four, sizeof four);
  }
}

inline void multiply(const Tensor& out, const Tensor& x, const Tensor& weights,
                     const Tensor& indices, float scale, bool add) {
  const i64 pieces = ceil_div(out.cols(), kOutputs), size = x.cols();
  parallel_rows(
      x.shape[0] * pieces, std::min(kOutputs, out.cols()) * size, [&](i64 begin, i64 end) {
        float* row = thread_scratch(round_up(size, 16));
        for (i64 task = begin; task < end; ++task) {
          const i64 token = task / pieces, first = task % pieces * kOutputs,
                    index = indices.index(token);
          if (index < 0 && add) continue;
          const i64 count = std::min(kOutputs, out.cols() - first);
          char* to = out.row(token) + first * size_of(out.type);
          alignas(64) float sums[kOutputs] = {}, before[kOutputs] = {};
          if (index >= 0) {
            rows::read(row, x, token);
            with_type(weights.type, [&](auto* tag) {
              using W = std::remove_pointer_t<decltype(tag)>;
              dot_rows(sums, weights.at<W>(index, first), weights.stride[1], count, row, size);
            });
          }
          if (add) widen(before, to, out.type, count);
          rows::update(sums, before, count, [scale](V sum, V old) { return old + sum * scale; });
          narrow(to, out.type, sums, count);
        }
      });
}

inline void weighted_sum(const Tensor& out, const Tensor& x, const i64* places,
                         const Tensor& weights) {
  rows::each_part(out, weights.cols(), [&](i64 row, auto columns, float* total, float*) {
    const Tensor& given = columns(x);
    const i64 cols = given.cols();
    rows::fill(total, 0, cols);
    for (i64 i = 0; i < weights.cols(); ++i) {
      const i64 place = places[row * weights.cols() + i];
      if (place < 0) continue;
      const float* part = given.at<float>(place);
      const V weight = splat(*weights.at<float>(row, i));
      for (i64 c = 0; c < cols; c += kLanes) {
        store(total + c, fused(load(total + c), load(part + c, cols - c), weight));
      }
    }
    rows::write(columns(out), row, total);
  });
}

}  // namespace hw::HW_ISA::indexed
