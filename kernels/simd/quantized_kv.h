// The 8-bit KV cache. Each key and each value of a head is signed codes, followed by one scale in
// bfloat16. A number is its code times that scale.
#pragma once

#include <cfloat>

#include "simd/bytes.h"
#include "simd/math.h"

namespace hw::HW_ISA::attention {

enum class Code : int8_t {};

template <class T>
constexpr bool kQuantized = std::is_same_v<T, Code>;

using hw::HW_ISA::load;

HW_INLINE V load(const Code* p) {
#if defined(HW_AVX512)
  return to_floats(I(_mm512_maskz_cvtepi8_epi32(0xffff, load_bits<__m128i>(p))));
#elif defined(HW_AVX2)
  return to_floats(I(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load_bits<int64_t>(p)))));
#else
  return to_floats(load_bytes(reinterpret_cast<const char*>(p)) << 24 >> 24);
#endif
}

HW_INLINE float scale_at(const Code* p) {
  const uint32_t bits = uint32_t(load_bits<uint16_t>(p)) << 16;
  return load_bits<float>(&bits);
}

inline void quantize(char* to, const char* from, DType type, i64 size) {
  alignas(64) float row[kMaxHeadSize];
  widen(row, from, type, size);
  V largest{}, zeros{};
  for (i64 d = 0; d < size; d += kLanes) {
    const V x = load(row + d);
    largest = max(largest, max(x, -x));
    zeros += 0 * x;
  }
  // The scale is rounded up, so that no code overflows. It is NaN if any number is not finite, so
  // that the request fails as it would with a cache of floats.
  const float exact = max_of(largest) / 127;
  const uint16_t scale = sum_of(zeros) == 0 ? (load_bits<uint32_t>(&exact) + 0xffff) >> 16 : 0x7fc0;
  std::memcpy(to + size, &scale, kKvScaleBytes);
  const float divisor = std::max(scale_at(reinterpret_cast<Code*>(to + size)), FLT_MIN);
  Quarters codes[kMaxHeadSize / kLanes];
  for (i64 d = 0; d < size; d += kLanes) {
    codes[d / kLanes] = __builtin_convertvector(U(load(row + d) / divisor + kRounder), Quarters);
  }
  std::memcpy(to, codes, size);
}

}  // namespace hw::HW_ISA::attention
