// A load that does nothing but read.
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

}  // namespace hw::HW_ISA::machine
