// Sums the results of each token's experts, which lie at `places` among the rows of x.
#pragma once

#include "simd/rows.h"

namespace hw::HW_ISA::rows {

inline void weighted_sum(const Tensor& out, const Tensor& x, const i64* places,
                         const Tensor& weights) {
  each_part(out, weights.cols(), [&](i64 row, auto columns, float* total, float*) {
    const Tensor& given = columns(x);
    const i64 cols = given.cols();
    fill(total, 0, cols);
    for (i64 i = 0; i < weights.cols(); ++i) {
      const i64 place = places[row * weights.cols() + i];
      if (place < 0) continue;
      const float* part = given.at<float>(place);
      const V weight = splat(*weights.at<float>(row, i));
      for (i64 c = 0; c < cols; c += kLanes) {
        store(total + c, fused(load(total + c), load(part + c, cols - c), weight));
      }
    }
    write(columns(out), row, total);
  });
}

}  // namespace hw::HW_ISA::rows
