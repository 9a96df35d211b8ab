// Loads that do nothing but read, or nothing but multiply and add.
#pragma once

#include "simd/math.h"

namespace hw::HW_ISA::machine {

inline uint32_t read_memory(const char* data, i64 bytes, i64 streams) {
  const i64 stretch = bytes / streams / kCacheLine * kCacheLine;
  U lanes{};
  for (i64 at = 0; at < stretch; at += kCacheLine) {
    for (i64 s = 0; s < streams; ++s) {
      const char* line = data + s * stretch + at;
      prefetch(uintptr_t(line) + 1024);
      HW_UNROLL
      for (size_t i = 0; i < kCacheLine; i += sizeof(U)) lanes ^= load_bits<U>(line + i);
    }
  }
  uint32_t total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total ^= lanes[lane];
  for (i64 at = streams * stretch; at < bytes; at += 4) total ^= load_bits<uint32_t>(data + at);
  return total;
}

template <bool Dot>
double multiply_add(i64 rounds) {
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

inline double multiply_add(DType type, i64 rounds) {
  return type == DType::bf16 ? multiply_add<kHasDot>(rounds) : multiply_add<false>(rounds);
}

}  // namespace hw::HW_ISA::machine
