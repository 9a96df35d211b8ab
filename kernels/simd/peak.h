// Loads that do nothing but multiply and add. Each returns the operations that it did.
#pragma once

#include "simd/bytes.h"
#include "simd/formats/matrix_tiles.h"
#include "simd/math.h"

namespace hw::HW_ISA::peak {

template <bool Dot>
double floats(i64 rounds) {
  constexpr int kSums = kRegisters * 3 / 4;
  volatile float opaque = 0.5f;
  const V factor = splat(opaque);
  V sum[kSums];
  HW_UNROLL
  for (int i = 0; i < kSums; ++i) sum[i] = splat(opaque);
  for (i64 round = 0; round < rounds; ++round) {
    HW_UNROLL
    for (int i = 0; i < kSums; ++i) {
      sum[i] = Dot ? dot_pairs(sum[i], U(factor), U(factor)) : sum[i] * factor + factor;
    }
  }
  HW_UNROLL
  for (int i = 0; i < kSums; ++i) opaque = sum_of(sum[i]);
  return double(rounds) * kSums * kLanes * (Dot ? 4 : 2);
}

inline double integers(i64 rounds) {
  constexpr int kSums = kRegisters * 3 / 4;
  volatile uint32_t opaque = 0;
  const U zeros = splat_bits(opaque);
  I sum[kSums] = {};
  for (i64 round = 0; round < rounds; ++round) {
    HW_UNROLL
    for (int i = 0; i < kSums; ++i)
      sum[i] = ByteDot<4>::add(sum[i], zeros, U(sum[(i + 1) % kSums]));
  }
  HW_UNROLL
  for (int i = 0; i < kSums; ++i) opaque = sum[i][0];
  return double(rounds) * kSums * kLanes * 8;
}

template <bool Bytes>
double fastest(i64 rounds) {
  if constexpr ((Bytes ? matrix::kByteRows : matrix::kPairRows) > 0)
    return matrix::peak<Bytes>(rounds);
  return Bytes ? integers(rounds) : floats<kHasDot>(rounds);
}

inline double multiply_add(DType type, i64 rounds) {
  if (type == DType::u8) return fastest<true>(rounds);
  return type == DType::bf16 ? fastest<false>(rounds) : floats<false>(rounds);
}

}  // namespace hw::HW_ISA::peak
