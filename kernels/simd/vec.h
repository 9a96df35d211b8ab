// The vector layer: all that differs between instruction sets. Arithmetic is the compiler's
// generic vector syntax, so only conversions and the bfloat16 dot product need intrinsics.
#pragma once

#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>

#include "isa.h"
#include "pool.h"

#if defined(HW_AVX2) || defined(HW_AVX512)
#include <immintrin.h>
#elif defined(HW_NEON)
#include <arm_neon.h>
#endif

#define HW_INLINE inline __attribute__((always_inline))
#define HW_NOINLINE __attribute__((noinline))
#define HW_UNROLL _Pragma("GCC unroll 32")

namespace hw::HW_ISA {

// HW_WIDE gives plain C++ the shape of AVX-512, so that its tiling can be tested anywhere.
#if defined(HW_AVX512) || defined(HW_WIDE)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(HW_AVX2)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(HW_NEON)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

#if defined(HW_BF16_DOT)
constexpr bool kHasDot = true;
#else
constexpr bool kHasDot = false;
#endif

#if defined(HW_AMX)
constexpr bool kHasAmx = true;
#else
constexpr bool kHasAmx = false;
#endif

// The instruction set of Zen 4 and later, and of few other processors.
constexpr bool kZenAvx512 = kLanes == 16 && kHasDot && !kHasAmx;

constexpr i64 kCacheLine = 64;

typedef float V __attribute__((vector_size(kLanes * 4)));
typedef uint32_t U __attribute__((vector_size(kLanes * 4)));
typedef uint16_t Halves __attribute__((vector_size(kLanes * 2)));
typedef float V4 __attribute__((vector_size(16)));

enum class BF16 : uint16_t {};
enum class F16 : uint16_t {};

template <class Vector>
HW_INLINE Vector load_bits(const void* from) {
  Vector v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

// Subtracting zero, unlike adding it, changes no value, so this compiles to a bare broadcast.
HW_INLINE V splat(float x) { return x - V{}; }
HW_INLINE U splat_bits(uint32_t x) { return x + U{}; }
HW_INLINE U splat_word(const float* from) { return splat_bits(load_bits<uint32_t>(from)); }

#if defined(HW_AVX512)
// The zero-masked forms are the same instructions, and spare a false warning from GCC 12.
HW_INLINE U extend(Halves h) { return U(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(h))); }
HW_INLINE Halves truncate(U u) { return Halves(_mm512_maskz_cvtepi32_epi16(0xffff, __m512i(u))); }
HW_INLINE V from_f16(Halves h) { return V(_mm512_maskz_cvtph_ps(0xffff, __m256i(h))); }
HW_INLINE Halves to_f16(V v) { return Halves(_mm512_maskz_cvtps_ph(0xffff, __m512(v), 0)); }
#elif defined(HW_AVX2)
HW_INLINE U extend(Halves h) { return U(_mm256_cvtepu16_epi32(__m128i(h))); }
HW_INLINE Halves truncate(U u) {
  return Halves(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(u)),
                                 _mm256_extracti128_si256(__m256i(u), 1)));
}
HW_INLINE V from_f16(Halves h) { return V(_mm256_cvtph_ps(__m128i(h))); }
HW_INLINE Halves to_f16(V v) { return Halves(_mm256_cvtps_ph(__m256(v), 0)); }
#elif defined(HW_NEON)
HW_INLINE U extend(Halves h) { return U(vmovl_u16(uint16x4_t(h))); }
HW_INLINE Halves truncate(U u) { return Halves(vmovn_u32(uint32x4_t(u))); }
HW_INLINE V from_f16(Halves h) { return V(vcvt_f32_f16(float16x4_t(h))); }
HW_INLINE Halves to_f16(V v) { return Halves(vcvt_f16_f32(float32x4_t(v))); }
#else
HW_INLINE U extend(Halves h) { return __builtin_convertvector(h, U); }
HW_INLINE Halves truncate(U u) { return __builtin_convertvector(u, Halves); }
HW_INLINE V from_f16(Halves h) {
  const U bits = extend(h), body = (bits & 0x7fff) << 13;
  // Scaling moves the exponent from one bias to the other, and normalises subnormals.
  const U magnitude = body >= 0x0f800000 ? body | 0x7f800000 : U(V(body) * 0x1p112f);
  return V(magnitude | (bits & 0x8000) << 16);
}
HW_INLINE Halves to_f16(V v) {
  const U body = U(v) & 0x7fffffff;
  U bits = (body - 0x38000000 + 0xfff + (body >> 13 & 1)) >> 13;
  // Beside 0.5, a float's last place is worth float16's smallest subnormal.
  bits = body < 0x38800000 ? U(V(body) + 0.5f) - 0x3f000000 : bits;
  bits = body >= 0x477ff000 ? splat_bits(0x7c00) : bits;
  bits = body > 0x7f800000 ? splat_bits(0x7e00) : bits;
  return truncate(bits | (U(v) >> 16 & 0x8000));
}
#endif

// The two bfloat16 values in each lane.
HW_INLINE V first_of_pairs(U pairs) { return V(pairs << 16); }
HW_INLINE V second_of_pairs(U pairs) {
#if defined(HW_AVX2)
  // From memory, because the many-row tile has no register to spare for the mask.
  static constexpr U mask = U{} + 0xffff0000;
  asm("vpand %1, %0, %0" : "+x"(pairs) : "m"(mask));
  return V(pairs);
#else
  return V(pairs & 0xffff0000);
#endif
}

HW_INLINE V dot_pairs(V sum, U a, U b) {
#if defined(HW_AVX512) && defined(HW_BF16_DOT)
  return V(_mm512_dpbf16_ps(__m512(sum), __m512bh(a), __m512bh(b)));
#elif defined(HW_NEON) && defined(HW_BF16_DOT)
  asm("bfdot %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(a), "w"(b));
  return sum;
#else
  return sum + first_of_pairs(a) * first_of_pairs(b) + second_of_pairs(a) * second_of_pairs(b);
#endif
}

// sum + a * b, rounded once on every instruction set that can. Left to itself, the compiler fuses
// an expression in one place and not in another, and their results then differ.
HW_INLINE V fused(V sum, V a, V b) {
#if defined(HW_AVX512)
  return V(_mm512_fmadd_ps(__m512(a), __m512(b), __m512(sum)));
#elif defined(HW_AVX2)
  return V(_mm256_fmadd_ps(__m256(a), __m256(b), __m256(sum)));
#elif defined(HW_NEON)
  return V(vfmaq_f32(float32x4_t(sum), float32x4_t(a), float32x4_t(b)));
#else
  return sum + a * b;  // The portable build is compiled with fusing off.
#endif
}

// The same, for register tiles. With most registers in use, GCC's own choice among the
// forms of this instruction moves and spills the sums, and loses a third of the speed.
// By value: an array whose element is an operand of assembly stays in memory.
HW_INLINE V multiply_add(V sum, V a, V b) {
#if defined(HW_AVX2) || defined(HW_AVX512)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum = fused(sum, a, b);
#endif
  return sum;
}

HW_INLINE V load(const float* p) { return load_bits<V>(p); }
HW_INLINE V load(const BF16* p) { return V(extend(load_bits<Halves>(p)) << 16); }
HW_INLINE V load(const F16* p) { return from_f16(load_bits<Halves>(p)); }

HW_INLINE void store(float* p, V v) { std::memcpy(p, &v, sizeof v); }
HW_INLINE void store(BF16* p, V v) {
#if defined(HW_AVX512) && defined(HW_BF16_DOT)
  const Halves h = Halves(_mm512_cvtneps_pbh(__m512(v)));
#else
  const U nearest_even = (U(v) + 0x7fff + (U(v) >> 16 & 1)) >> 16;
  const Halves h = truncate(v == v ? nearest_even : splat_bits(0x7fc0));
#endif
  std::memcpy(p, &h, sizeof h);
}
HW_INLINE void store(F16* p, V v) {
  const Halves h = to_f16(v);
  std::memcpy(p, &h, sizeof h);
}

// These touch only the first `count` elements, if that is under a vector. Other lanes load as 0.
template <class T>
HW_INLINE V load(const T* p, i64 count) {
  if (__builtin_expect(count >= kLanes, 1)) return load(p);
  T part[kLanes] = {};
  std::copy_n(p, count, part);
  return load(part);
}

template <class T>
HW_INLINE void store(T* p, V v, i64 count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(p, v);
  T part[kLanes];
  store(part, v);
  std::copy_n(part, count, p);
}

// Gives each group of four lanes the 16 bytes at element `offset` of every fourth row.
template <class T>
HW_INLINE U load_quads(const T* const* rows, i64 offset) {
#if defined(HW_AVX2) || defined(HW_AVX512)
  const auto quad = [&](int row) { return load_bits<__m128>(rows[row] + offset); };
#endif
#if defined(HW_AVX512)
  const __m512 two = _mm512_insertf32x4(_mm512_maskz_broadcast_f32x4(0xffff, quad(0)), quad(4), 1);
  return U(_mm512_insertf32x4(_mm512_insertf32x4(two, quad(8), 2), quad(12), 3));
#elif defined(HW_AVX2)
  return U(_mm256_set_m128(quad(4), quad(0)));
#else
  uint32_t words[kLanes];
  for (int row = 0; row < kLanes; row += 4) std::memcpy(words + row, rows[row] + offset, 16);
  return load_bits<U>(words);
#endif
}

// Within each group of four lanes, takes lanes First and First + 1 of `a` and of `b`: alternately,
// or with Pairs, both of `a` and then both of `b`.
template <int First, bool Pairs, size_t... Lane>
HW_INLINE U interleave(U a, U b, std::index_sequence<Lane...>) {
  constexpr auto source = [](size_t lane) {
    const size_t low = lane % 2, high = lane % 4 / 2;
    return lane / 4 * 4 + First + (Pairs ? low + high * kLanes : high + low * kLanes);
  };
#if defined(__clang__)
  return __builtin_shufflevector(a, b, source(Lane)...);
#else
  return __builtin_shuffle(a, b, U{source(Lane)...});
#endif
}

// Lane i of columns[c] gets the 32-bit word c of rows[i], counted from element `offset`.
template <class T>
HW_INLINE void load_transposed(U* columns, const T* const* rows, i64 offset) {
  constexpr auto lanes = std::make_index_sequence<kLanes>{};
  const U a = load_quads(rows, offset), b = load_quads(rows + 1, offset);
  const U c = load_quads(rows + 2, offset), d = load_quads(rows + 3, offset);
  const U ab[2] = {interleave<0, false>(a, b, lanes), interleave<2, false>(a, b, lanes)};
  const U cd[2] = {interleave<0, false>(c, d, lanes), interleave<2, false>(c, d, lanes)};
  HW_UNROLL
  for (int half = 0; half < 2; ++half) {
    columns[2 * half] = interleave<0, true>(ab[half], cd[half], lanes);
    columns[2 * half + 1] = interleave<2, true>(ab[half], cd[half], lanes);
  }
}

// Calls `body` with a null pointer to the C++ type of a float DType.
template <class Body>
HW_INLINE void with_type(DType type, Body body) {
  if (type == DType::bf16) return body(static_cast<BF16*>(nullptr));
  if (type == DType::f16) return body(static_cast<F16*>(nullptr));
  body(static_cast<float*>(nullptr));
}

// Calls `body` with `n`, from 1 to Max, as a compile-time constant.
template <int Max, class Body>
HW_INLINE void with_count(i64 n, Body body) {
  if constexpr (Max > 1) {
    if (n < Max) return with_count<Max - 1>(n, body);
  }
  body(std::integral_constant<int, Max>{});
}

// Converts a row to floats, and fills its last vector with zeros.
inline void widen(float* to, const void* from, DType type, i64 count) {
  with_type(type, [&](auto* tag) {
    const auto* p = static_cast<const std::remove_pointer_t<decltype(tag)>*>(from);
    float* const out = to;
    const i64 whole = count / kLanes * kLanes;
    for (i64 i = 0; i < whole; i += kLanes) store(out + i, load(p + i));
    if (whole < count) store(out + whole, load(p + whole, count - whole));
  });
}

inline void narrow(void* to, DType type, const float* from, i64 count) {
  with_type(type, [&](auto* tag) {
    auto* p = static_cast<decltype(tag)>(to);
    const float* const in = from;
    const i64 whole = count / kLanes * kLanes;
    for (i64 i = 0; i < whole; i += kLanes) store(p + i, load(in + i));
    if (whole < count) store(p + whole, load(in + whole), count - whole);
  });
}

// Takes an integer, since the address may lie beyond the array.
HW_INLINE void prefetch(uintptr_t address, bool non_temporal = false) {
  const void* line = reinterpret_cast<const void*>(address);
  non_temporal ? __builtin_prefetch(line, 0, 0) : __builtin_prefetch(line);
}

inline bool is_zen4_or_later() {
#if defined(HW_AVX512)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// Whether data that is read once should be fetched with the non-temporal hint. Zen then keeps it
// out of L3, where the interpreter and the KV cache stay. On Intel the hint skips L2 and its
// prefetcher.
inline bool non_temporal_pays() { return is_zen4_or_later(); }

// Of its family, it alone has AVX-512.
inline bool is_zen4() {
#if defined(HW_AVX512)
  return __builtin_cpu_is("amdfam19h");
#else
  return false;
#endif
}

inline bool is_zen5_or_later() { return is_zen4_or_later() && !is_zen4(); }

}  // namespace hw::HW_ISA
