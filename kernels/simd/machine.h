// A load that does nothing but read.
#pragma once

#include "simd/math.h"

namespace hw::HW_ISA::machine {

constexpr int kMostStreams = 8;

// Each stream has load instructions of its own, without which Zen 5 reads at 0.6 of its rate.
template <int Streams>
uint32_t read_streams(const char* data, i64 bytes) {
  const i64 stretch = bytes / Streams / kCacheLine * kCacheLine;
  U lanes{};
  for (i64 at = 0; at < stretch; at += kCacheLine) {
    HW_UNROLL
    for (int s = 0; s < Streams; ++s) {
      const char* line = data + s * stretch + at;
      prefetch(uintptr_t(line) + 1024);
      HW_UNROLL
      for (size_t i = 0; i < kCacheLine; i += sizeof(U)) lanes ^= load_bits<U>(line + i);
    }
  }
  uint32_t total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total ^= lanes[lane];
  for (i64 at = Streams * stretch; at < bytes; at += 4) total ^= load_bits<uint32_t>(data + at);
  return total;
}

inline uint32_t read_memory(const char* data, i64 bytes, i64 streams) {
  uint32_t total = 0;
  with_count<kMostStreams>(streams, [&](auto n) { total = read_streams<n()>(data, bytes); });
  return total;
}

}  // namespace hw::HW_ISA::machine
