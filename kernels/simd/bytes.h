// The vector layer's integer half: the dot products of the bytes or the shorts in each lane.
#pragma once

#include "simd/vec.h"

namespace hw::HW_ISA {

typedef int32_t I __attribute__((vector_size(kLanes * 4)));
typedef int16_t Shorts __attribute__((vector_size(kLanes * 4)));
typedef int8_t Chars __attribute__((vector_size(kLanes * 4)));
typedef uint8_t Quarters __attribute__((vector_size(kLanes)));
typedef uint32_t U4 __attribute__((vector_size(16)));

HW_INLINE V to_floats(I i) { return __builtin_convertvector(i, V); }

// One unsigned byte for each lane.
HW_INLINE I load_bytes(const char* from) {
#if defined(HW_AVX512)
  return I(_mm512_maskz_cvtepu8_epi32(0xffff, load_bits<__m128i>(from)));
#elif defined(HW_AVX2)
  return I(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load_bits<int64_t>(from))));
#else
  return __builtin_convertvector(load_bits<Quarters>(from), I);
#endif
}

// The lowest byte of each lane.
HW_INLINE Quarters low_bytes(U words) {
#if defined(HW_AVX512)
  return Quarters(_mm512_maskz_cvtepi32_epi8(0xffff, __m512i(words)));
#else
  return __builtin_convertvector(truncate(words & 0xff), Quarters);
#endif
}

// Two signed bytes for each lane.
HW_INLINE Shorts load_signed_bytes(const void* from) {
#if defined(HW_AVX512)
  return Shorts(_mm512_maskz_cvtepi8_epi16(0xffffffff, load_bits<__m256i>(from)));
#elif defined(HW_AVX2)
  return Shorts(_mm256_cvtepi8_epi16(load_bits<__m128i>(from)));
#else
  typedef int8_t Bytes __attribute__((vector_size(kLanes * 2)));
  return __builtin_convertvector(load_bits<Bytes>(from), Shorts);
#endif
}

// One unsigned byte for each lane, in the first half of the shorts and again in the second.
HW_INLINE Shorts load_bytes_twice(const char* from) {
#if defined(HW_AVX512)
  const __m256i twice = _mm256_broadcastsi128_si256(load_bits<__m128i>(from));
  return Shorts(_mm512_maskz_cvtepu8_epi16(0xffffffff, twice));
#else
  Shorts twice{};
  for (int i = 0; i < 2 * kLanes; ++i) twice[i] = uint8_t(from[i % kLanes]);
  return twice;
#endif
}

// In each 16 bytes, table[index] for indices below 16.
HW_INLINE Chars look_up(const char* table, Chars indices) {
#if defined(HW_AVX512)
  const __m512i tables = _mm512_maskz_broadcast_i32x4(0xffff, load_bits<__m128i>(table));
  return Chars(_mm512_shuffle_epi8(tables, __m512i(indices)));
#elif defined(HW_AVX2)
  const __m256i tables = _mm256_broadcastsi128_si256(load_bits<__m128i>(table));
  return Chars(_mm256_shuffle_epi8(tables, __m256i(indices)));
#elif defined(HW_NEON)
  return Chars(vqtbl1q_u8(load_bits<uint8x16_t>(table), uint8x16_t(indices)));
#else
  Chars found;
  for (size_t i = 0; i < sizeof found; ++i) found[i] = table[indices[i]];
  return found;
#endif
}

// table[indices[i]] in lane i. The gather instructions are slower than this on Zen, and on Intel's
// cores with the microcode against Downfall.
template <class Index>
HW_INLINE U gather(const uint32_t* table, const Index* indices) {
#if defined(HW_AVX2) || defined(HW_AVX512)
  const auto one = [&](int i) __attribute__((always_inline)) {
    return _mm256_broadcast_ss(reinterpret_cast<const float*>(table + indices[i]));
  };
  const auto four = [&](int i) __attribute__((always_inline)) {
    return _mm256_blend_ps(_mm256_blend_ps(one(i), one(i + 1), 0x22),
                           _mm256_blend_ps(one(i + 2), one(i + 3), 0x88), 0xcc);
  };
  const __m256 low = _mm256_blend_ps(four(0), four(4), 0xf0);
#if defined(HW_AVX512)
  const __m256 high = _mm256_blend_ps(four(8), four(12), 0xf0);
  return U(_mm512_insertf32x8(_mm512_maskz_broadcast_f32x8(0xffff, low), high, 1));
#else
  return U(low);
#endif
#else
  U found{};
  HW_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) found[lane] = table[indices[lane]];
  return found;
#endif
}

// table[index] in each short, for indices below `Entries`, which is 64 times a power of two.
// AVX-512 searches 64 entries at once, and each higher bit of an index chooses between two
// searches.
template <int Entries>
HW_INLINE Shorts look_up_shorts(const uint16_t* table, Shorts indices) {
#if defined(HW_AVX512)
  if constexpr (Entries == 64) {
    return Shorts(_mm512_permutex2var_epi16(load_bits<__m512i>(table), __m512i(indices),
                                            load_bits<__m512i>(table + 32)));
  } else {
    constexpr int kHalf = Entries / 2;
    const __mmask32 upper = _mm512_test_epi16_mask(__m512i(indices), _mm512_set1_epi16(kHalf));
    return Shorts(_mm512_mask_blend_epi16(upper, __m512i(look_up_shorts<kHalf>(table, indices)),
                                          __m512i(look_up_shorts<kHalf>(table + kHalf, indices))));
  }
#else
  Shorts found{};
  for (int i = 0; i < 2 * kLanes; ++i) found[i] = table[indices[i]];
  return found;
#endif
}

// The first or the second half of the shorts, one in each lane.
template <int Half>
HW_INLINE U extend_half(Shorts shorts) {
#if defined(HW_AVX512)
  return extend(Halves(_mm512_maskz_extracti64x4_epi64(0xff, __m512i(shorts), Half)));
#else
  return extend(load_bits<Halves>(reinterpret_cast<const Halves*>(&shorts) + Half));
#endif
}

// In each 16 bytes, takes half number `Half` of `a` and of `b`, byte by byte in turn.
template <int Half, size_t... Byte>
HW_INLINE U interleave_bytes(Chars a, Chars b, std::index_sequence<Byte...>) {
  constexpr auto source = [](size_t byte) {
    return int8_t(byte / 16 * 16 + Half * 8 + byte % 16 / 2 + byte % 2 * sizeof(Chars));
  };
#if defined(__clang__)
  return U(__builtin_shufflevector(a, b, source(Byte)...));
#else
  return U(__builtin_shuffle(a, b, Chars{source(Byte)...}));
#endif
}

template <int Half, size_t... Short>
HW_INLINE U interleave_shorts(Shorts a, Shorts b, std::index_sequence<Short...>) {
  constexpr auto source = [](size_t i) {
    return int16_t(i / 8 * 8 + Half * 4 + i % 8 / 2 + i % 2 * 2 * kLanes);
  };
#if defined(__clang__)
  return U(__builtin_shufflevector(a, b, source(Short)...));
#else
  return U(__builtin_shuffle(a, b, Shorts{source(Short)...}));
#endif
}

// The same for shorts, and both halves.
HW_INLINE void interleave_shorts(U* halves, Shorts a, Shorts b) {
  halves[0] = interleave_shorts<0>(a, b, std::make_index_sequence<2 * kLanes>{});
  halves[1] = interleave_shorts<1>(a, b, std::make_index_sequence<2 * kLanes>{});
}

template <size_t... Short>
HW_INLINE Shorts first_shorts_twice(Shorts a, std::index_sequence<Short...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, a, Short / 2 * 2 ...);
#else
  return __builtin_shuffle(a, Shorts{int16_t(Short / 2 * 2)...});
#endif
}

// The first short of every lane, and then the second of every lane.
HW_INLINE U separate_shorts(U words) {
#if defined(HW_AVX2)
  const __m256i order = _mm256_setr_epi64x(0x0d0c090805040100, 0x0f0e0b0a07060302,
                                           0x0d0c090805040100, 0x0f0e0b0a07060302);
  return U(_mm256_permute4x64_epi64(_mm256_shuffle_epi8(__m256i(words), order), 0xd8));
#else
  const Halves halves[2] = {truncate(words & 0xffff), truncate(words >> 16)};
  return load_bits<U>(halves);
#endif
}

// Element `index` of each lane's 32-bit word, as a float.
template <class T>
HW_INLINE U element_of(U words, int index) {
  if constexpr (std::is_same_v<T, float>) return words;
  if constexpr (std::is_same_v<T, F16>) {
    const U sorted = separate_shorts(words);
    return U(from_f16(
        load_bits<Halves>(reinterpret_cast<const char*>(&sorted) + index * sizeof(Halves))));
  }
  return U(index ? second_of_pairs(words) : first_of_pairs(words));
}

// Whether dot_shorts is a product and then an addition.
#if (defined(HW_AVX2) || defined(HW_AVX512)) && !defined(HW_VNNI)
constexpr bool kShortsAddApart = true;
#else
constexpr bool kShortsAddApart = false;
#endif

// In assembly, or GCC reorders the additions of a register tile and spills their operands.
HW_INLINE U add_in_place(U sum, U more) {
#if defined(HW_AVX2) || defined(HW_AVX512)
  asm volatile("vpaddd %1, %0, %0" : "+v"(sum) : "v"(more));
  return sum;
#else
  return sum + more;
#endif
}

// Adds the products of the two signed shorts in each lane. A sum may wrap on its way.
HW_INLINE U dot_shorts(U sum, U a, U b) {
#if defined(HW_AVX512) && defined(HW_VNNI)
  asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(HW_AVX2) && defined(HW_VNNI)
  asm volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#elif defined(HW_AVX2) || defined(HW_AVX512)
  U pairs;
  asm volatile("vpmaddwd %2, %1, %0" : "=v"(pairs) : "v"(a), "v"(b));
  sum = add_in_place(sum, pairs);
#elif defined(HW_NEON)
  const int32x4_t low = vmull_s16(vget_low_s16(int16x8_t(a)), vget_low_s16(int16x8_t(b)));
  sum += U(vpaddq_s32(low, vmull_high_s16(int16x8_t(a), int16x8_t(b))));
#else
  sum += U(I(a << 16) >> 16) * U(I(b << 16) >> 16) + U(I(a) >> 16) * U(I(b) >> 16);
#endif
  return sum;
}

// The same, from a sum of zero.
HW_INLINE U dot_shorts(U a, U b) {
#if defined(HW_AVX2) || defined(HW_AVX512)
  U sum;
  asm volatile("vpmaddwd %2, %1, %0" : "=v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return dot_shorts(U{}, a, b);
#endif
}

// Lanes 0 and 1 change places, and so on.
HW_INLINE V swap_pairs(V v) {
  typedef uint64_t Pairs __attribute__((vector_size(sizeof(V))));
  return V(Pairs(v) << 32 | Pairs(v) >> 32);
}

// Adding 1.5 * 2^23 rounds to an integer, and leaves that integer in the low bits.
constexpr float kRounder = 0x1.8p23f;

// Multiplies unsigned codes by signed inputs that are never -128, and sums those of one span. With
// `Bits` of 8, the inputs of each pair sum to no more than 128 either way, and where signed codes
// suit the instructions, `prepare` first takes kShift off each. With 4, the codes are below 64, and
// the first pairs of a span must sum within 16 bits, as must the second, counting their `start`.
template <int Bits>
struct ByteDot {
#if defined(HW_AVX2) || defined(HW_AVX512) || defined(HW_VNNI)
  static constexpr int kShift = 0;
#else
  static constexpr int kShift = Bits == 8 ? 128 : 0;
#endif

  static HW_INLINE U prepare(U codes) { return kShift ? codes ^ 0x80808080 : codes; }

#if (defined(HW_AVX2) || defined(HW_AVX512)) && !defined(HW_VNNI)
  static constexpr bool kSumsPairs = Bits == 4;  // A sum is two of 16 bits, one for each pair.
#else
  static constexpr bool kSumsPairs = false;
#endif

  // The sum from which to start, so that `center` comes off every code. The others are the totals
  // of the inputs in the first and in the second pairs.
  static HW_INLINE int32_t start(int center, int first, int second) {
    if constexpr (kSumsPairs) return uint16_t(-center * first) | uint32_t(-center * second) << 16;
    return (kShift - center) * (first + second);
  }

  // Puts a 16-bit multiplier in the form that `times` takes.
  static HW_INLINE I spread(I multiplier) {
    if constexpr (!kSumsPairs) return multiplier;
    return I(first_shorts_twice(Shorts(multiplier), std::make_index_sequence<2 * kLanes>{}));
  }

  // total(sum) * multiplier. A sum of pairs takes no more steps for it than for its total.
  static HW_INLINE I times(I sum, I multiplier) {
    if constexpr (!kSumsPairs) return total(sum) * multiplier;
#if defined(HW_AVX2) || defined(HW_AVX512)
    asm volatile("vpmaddwd %1, %0, %0" : "+v"(sum) : "v"(multiplier));
#endif
    return sum;
  }

  // Adds two sums of pairs.
  static HW_INLINE I add_pairs(I sum, [[maybe_unused]] I pairs) {
#if defined(HW_AVX2) || defined(HW_AVX512)
    asm volatile("vpaddw %1, %0, %0" : "+v"(sum) : "v"(pairs));
#endif
    return sum;
  }

  // Where kSumsPairs, `add` is this and then add_pairs.
  static HW_INLINE I multiply_pairs([[maybe_unused]] U w, [[maybe_unused]] U x) {
    I pairs{};
#if defined(HW_AVX2) || defined(HW_AVX512)
    asm volatile("vpmaddubsw %2, %1, %0" : "=v"(pairs) : "v"(w), "v"(x));
#endif
    return pairs;
  }

  // In assembly, or GCC reorders the additions and spills their operands.
#if defined(HW_VNNI)
  // Out of line, because unrolled under the sanitizers it would take minutes to compile.
  static HW_NOINLINE I add_in_plain_cpp(I sum, U w, U x) {
    for (int bit = 0; bit < 32; bit += 8) sum += I(w >> bit & 0xff) * (I(x << (24 - bit)) >> 24);
    return sum;
  }
  static HW_INLINE I add(I sum, U w, U x) {
#if defined(HW_AVX512)
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
#elif defined(HW_AVX2)
    asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(w), "x"(x));
#else
    sum = add_in_plain_cpp(sum, w, x);
#endif
    return sum;
  }
  static HW_INLINE I total(I sum) { return sum; }
#elif defined(HW_AVX2) || defined(HW_AVX512)
  static HW_INLINE I fours(I pairs) {
    asm("vpmaddwd %1, %0, %0" : "+v"(pairs) : "vm"(1 + Shorts{}));
    return pairs;
  }
  // A pair of products has 16 bits. They hold 255 * 128. A sum may wrap on its way.
  static HW_INLINE I add(I sum, U w, U x) {
    const I pairs = multiply_pairs(w, x);
    if constexpr (Bits == 4) return add_pairs(sum, pairs);
    return I(add_in_place(U(sum), U(fours(pairs))));
  }
  static HW_INLINE I total(I sum) { return Bits == 4 ? fours(sum) : sum; }
#else
  static HW_INLINE I add(I sum, U w, U x) {
#if defined(HW_NEON_DOT)
    sum = I(vdotq_s32(int32x4_t(sum), int8x16_t(w), int8x16_t(x)));
#elif defined(HW_NEON)
    const int16x8_t low = vmull_s8(vget_low_s8(int8x16_t(w)), vget_low_s8(int8x16_t(x)));
    const int16x8_t high = vmull_high_s8(int8x16_t(w), int8x16_t(x));
    sum = I(vpadalq_s16(int32x4_t(sum), vpaddq_s16(low, high)));
#else
    // In 16-bit lanes, which every baseline multiplies.
    const U pairs =
        U((Shorts(w) >> 8) * (Shorts(x) >> 8) + (Shorts(w << 8) >> 8) * (Shorts(x << 8) >> 8));
    sum += (I(pairs) >> 16) + (I(pairs << 16) >> 16);
#endif
    return sum;
  }
  static HW_INLINE I total(I sum) { return sum; }
#endif
};

}  // namespace hw::HW_ISA
