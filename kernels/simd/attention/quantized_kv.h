// The 8-bit KV cache. A token of a head is its key's codes, its value's codes, and a Trailer.
// A number is its code times the scale of its key or value.
//
// In many models a few channels of a key are far larger than the rest, and a scale that fitted them
// would leave the rest a code or two. Such outliers have codes of 14 bits, whose high part is in
// the trailer. They are found in each key by itself, so nothing needs calibrating.
#pragma once

#include <cfloat>
#include <cstddef>
#include <functional>

#include "simd/bytes.h"
#include "simd/math.h"

namespace hw::HW_ISA::attention {

enum class Code : int8_t {};

// Four pairs, since a rotary embedding spreads a large channel over two.
constexpr int kOutliers = 8;
constexpr i64 kChannelNumbers = 1024;

// A channel in the low 10 bits, and above them what its code lacks, in multiples of 256.
struct Outlier {
  int16_t bits;

  // A damaged entry from a connector must not lead outside the key.
  i64 channel(i64 size) const { return std::min<i64>(bits & (kChannelNumbers - 1), size - 1); }
  int excess() const { return (bits >> 10) * 256; }
};
constexpr int kLargestOutlier = 31 * 256 + 127;

struct Trailer {
  uint16_t key_scale, value_scale;  // In bfloat16.
  Outlier outliers[kOutliers];      // Those in use come first, and the rest are zeros.
};
static_assert(sizeof(Trailer) == kKvTrailerBytes);

HW_INLINE float from_bfloat16(uint16_t half) {
  const uint32_t bits = uint32_t(half) << 16;
  return load_bits<float>(&bits);
}

HW_INLINE Outlier outlier_at(const Code* trailer, int i) {
  return load_bits<Outlier>(trailer + offsetof(Trailer, outliers) + i * sizeof(Outlier));
}

// NaN if any number is not finite, so that the request fails as it would with a cache of floats.
inline float largest_magnitude(const float* row, i64 size) {
  V largest{}, zeros{};
  for (i64 d = 0; d < size; d += kLanes) {
    const V x = load(row + d);
    largest = max(largest, max(x, -x));
    zeros += 0 * x;
  }
  return max_of(largest) + sum_of(zeros);
}

// Rounded up, so that no code overflows.
inline uint16_t round_scale(float exact) {
  return exact == exact ? (load_bits<uint32_t>(&exact) + 0xffff) >> 16 : 0x7fc0;
}

// Outliers cost attention time, so a key has them only if they make its scale three times finer.
inline float scale_for_key(const float* row, i64 size) {
  const float largest = largest_magnitude(row, size);
  V large{};
  for (i64 d = 0; d < size; d += kLanes)
    large += minus_abs(load(row + d)) < -largest / 3 ? splat(1) : V{};
  if (size <= kOutliers || !(largest > 0) || sum_of(large) > kOutliers) return largest / 127;
  float magnitudes[kMaxHeadSize];
  std::transform(row, row + size, magnitudes, [](float x) { return std::abs(x); });
  std::nth_element(magnitudes, magnitudes + kOutliers, magnitudes + size, std::greater<>());
  return std::max(magnitudes[kOutliers] / 127, largest / kLargestOutlier);
}

// Writes the low byte of each code, and the rest of those that do not fit in one to `outliers`.
inline void write_codes(char* to, const float* row, i64 size, uint16_t scale, Outlier* outliers) {
  const float divisor = std::max(from_bfloat16(scale), FLT_MIN);
  for (i64 d = 0, found = 0; d < size; d += kLanes) {
    const V exact = load(row + d) / divisor;
    const U codes = U(exact + kRounder) - U(splat(kRounder));
    const Quarters low = __builtin_convertvector(codes, Quarters);
    std::memcpy(to + d, &low, std::min<i64>(kLanes, size - d));
    if (!outliers || divisor != divisor || max_of(max(exact, -exact)) < 127.5f) continue;
    for (int lane = 0; lane < kLanes && found < kOutliers; ++lane) {
      if (const int high = (int32_t(codes[lane]) + 128) >> 8)
        outliers[found++].bits = high * 1024 + d + lane;
    }
  }
}

inline void quantize(char* to, const Tensor& key, const Tensor& value, i64 row) {
  alignas(64) float numbers[kMaxHeadSize];
  Trailer trailer{};
  widen(numbers, key.row(row), key.type, key.cols());
  trailer.key_scale = round_scale(scale_for_key(numbers, key.cols()));
  write_codes(to, numbers, key.cols(), trailer.key_scale, trailer.outliers);
  widen(numbers, value.row(row), value.type, value.cols());
  trailer.value_scale = round_scale(largest_magnitude(numbers, value.cols()) / 127);
  write_codes(to + key.cols(), numbers, value.cols(), trailer.value_scale, nullptr);
  std::memcpy(to + key.cols() + value.cols(), &trailer, sizeof trailer);
}

}  // namespace hw::HW_ISA::attention
