// Random numbers that depend on a key alone, and on no state.
#pragma once

#include <cstdint>

namespace hw {

// SplitMix64's step from one number to the next, and its finaliser.
constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;

constexpr uint64_t mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

}  // namespace hw
