// Reductions and elementary functions on vectors, good to a few units in float32's last place.
#pragma once

#include "simd/vec.h"

namespace hw::HW_ISA {

HW_INLINE V max(V a, V b) { return a > b ? a : b; }

HW_INLINE V lane_numbers() {
  static constexpr float numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(numbers);
}

// Combines a vector's groups of four lanes.
template <class Combine>
HW_INLINE V4 fold(V v, Combine combine) {
  V4 folded{v[0], v[1], v[2], v[3]};
  HW_UNROLL
  for (int i = 4; i < kLanes; i += 4) {
    folded = combine(folded, V4{v[i], v[i + 1], v[i + 2], v[i + 3]});
  }
  return folded;
}

HW_INLINE V4 fold_sum(V v) {
  return fold(v, [](V4 a, V4 b) { return a + b; });
}

HW_INLINE float sum_of(V v) {
  const V4 f = fold_sum(v);
  return (f[0] + f[2]) + (f[1] + f[3]);
}

HW_INLINE float max_of(V v) {
  const V4 f = fold(v, [](V4 a, V4 b) { return a > b ? a : b; });
  return std::max(std::max(f[0], f[2]), std::max(f[1], f[3]));
}

// The sums of four vectors, for much less than four times the price of one.
HW_INLINE V4 sums_of(V a, V b, V c, V d) {
  const auto halve = [](V4 x, V4 y) {
    return V4{x[0], x[2], y[0], y[2]} + V4{x[1], x[3], y[1], y[3]};
  };
  return halve(halve(fold_sum(a), fold_sum(b)), halve(fold_sum(c), fold_sum(d)));
}

// For x <= 0, which is all that softmax and sigmoid need. Gives 0 below -80, and so never
// a subnormal, which some processors handle a hundred times slower.
HW_INLINE V exp_negative(V x) {
  // Adding 1.5 * 2^23 rounds to an integer, and leaves that integer in the low bits.
  constexpr float kRound = 0x1.8p23f, kLog2E = 1.44269504f;
  constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  const V shifted = x * kLog2E + kRound, n = shifted - kRound;
  const V r = x - n * kLn2High - n * kLn2Low;
  V taylor = r * (1.0f / 720) + 1.0f / 120;
  taylor = (((taylor * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f) * r + 1.0f;
  const V result = (taylor * r + 1.0f) * V((U(shifted) << 23) + 0x3f800000);
  return x < -80.0f ? V{} : result;
}

HW_INLINE V minus_abs(V x) { return V(U(x) | 0x80000000); }

HW_INLINE V sigmoid(V x) {
  const V e = exp_negative(minus_abs(x));
  return (x < 0.0f ? e : splat(1)) / (1.0f + e);
}

HW_INLINE V tanh(V x) {
  const V e = exp_negative(2.0f * minus_abs(x)), x2 = x * x;
  const V far = V(U((1.0f - e) / (1.0f + e)) | (U(x) & 0x80000000));
  // Near zero the subtraction above cancels, and the series is exact enough.
  const V near = x + x * x2 * (-1.0f / 3 + x2 * (2.0f / 15 - x2 * (17.0f / 315)));
  return x2 < 0.02f ? near : far;
}

inline float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

// The standard normal distribution function, by Abramowitz and Stegun's formula 7.1.26 for erf.
HW_INLINE V normal_cdf(V x) {
  const V z = minus_abs(x) * -0.70710678f, t = 1.0f / (1.0f + 0.3275911f * z);
  V series = (t * 1.061405429f - 1.453152027f) * t + 1.421413741f;
  series = ((series * t - 0.284496736f) * t + 0.254829592f) * t;
  const V tail = 0.5f * series * exp_negative(-z * z);
  return x < 0.0f ? tail : 1.0f - tail;
}

}  // namespace hw::HW_ISA
