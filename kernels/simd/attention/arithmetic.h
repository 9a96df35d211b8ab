// The ways in which attention multiplies. Each says how many numbers share a 32-bit word, how to
// get such words from the cache, and how to add the products of two vectors of them to a sum.
//
// Against an 8-bit cache, queries and weights are rounded to 15 bits. Integer sums are exact, so
// ShortCodes and ByteCodes give the same results, in any order.
#pragma once

#include "simd/attention/rounded_latent.h"

namespace hw::HW_ISA::attention {

// Times the largest sum of a key's codes, outliers included, it fits in 31 bits.
constexpr float kLargestQuery = 15000;
static_assert(kLargestQuery * (kOutliers * kLargestOutlier + kMaxHeadSize * 128) < 0x1p31);

// `load_values` gives kSpread vectors, with a word for each channel of kPerWord tokens. Shuffles
// are cheap only within 16 bytes, so the vectors take turns, four channels at a time.
template <class T>
struct Floats {
  using Element = T;
  using Sum = V;
  static constexpr int kPerWord = 1, kPlanes = 1, kSpread = std::is_same_v<T, BF16> ? 2 : 1;

  static HW_INLINE V add(V sum, U a, U b) { return multiply_add(sum, V(a), V(b)); }

  static HW_INLINE void load_values(U* words, const T* const* tokens, i64 at) {
    if constexpr (kSpread == 2) {
      interleave_shorts(words, Shorts{}, load_bits<Shorts>(tokens[0] + at));
    } else {
      words[0] = U(load(tokens[0] + at));
    }
  }
};

// With the bfloat16 dot product. The weights are rounded to bfloat16, as they are on GPUs.
struct Pairs {
  using Element = BF16;
  using Sum = V;
  static constexpr int kPerWord = 2, kPlanes = 1, kSpread = 2;

  static HW_INLINE V add(V sum, U a, U b) { return dot_pairs(sum, a, b); }

  static HW_INLINE void load_values(U* words, const BF16* const* tokens, i64 at) {
    interleave_shorts(words, load_bits<Shorts>(tokens[0] + at), load_bits<Shorts>(tokens[1] + at));
  }
};

// Codes widened to 16 bits.
struct ShortCodes {
  using Element = Code;
  using Sum = U;
  static constexpr int kPerWord = 2, kPlanes = 1, kSpread = 2;

  static HW_INLINE U add(U sum, U a, U b) { return dot_shorts(sum, a, b); }

  static HW_INLINE U load_key(const Code* from) { return U(load_signed_bytes(from)); }

  static HW_INLINE void load_values(U* words, const Code* const* tokens, i64 at) {
    interleave_shorts(words, load_signed_bytes(tokens[0] + at), load_signed_bytes(tokens[1] + at));
  }
};

// Codes as they are, for Arm's dot product and AMX, which multiply only bytes. Queries and weights
// are then two planes of signed bytes, the high ones first.
struct ByteCodes {
  using Element = Code;
  using Sum = I;
  static constexpr int kPerWord = 4, kPlanes = 2, kSpread = 4;

  static HW_INLINE I add(I sum, U a, U b) { return ByteDot<8>::add(sum, a, b); }

  static HW_INLINE U load_key(const Code* from) { return load_bits<U>(from); }

  static HW_INLINE void load_values(U* words, const Code* const* tokens, i64 at) {
    constexpr auto bytes = std::make_index_sequence<sizeof(U)>{};
    const auto token = [&](int t) { return load_bits<Chars>(tokens[t] + at); };
    interleave_shorts(words, Shorts(interleave_bytes<0>(token(0), token(1), bytes)),
                      Shorts(interleave_bytes<0>(token(2), token(3), bytes)));
    interleave_shorts(words + 2, Shorts(interleave_bytes<1>(token(0), token(1), bytes)),
                      Shorts(interleave_bytes<1>(token(2), token(3), bytes)));
  }
};

// The tokens of rounded_latent.h, whose elements hold shorts.
struct LatentShorts {
  using Element = BF16;
  using Sum = U;
  static constexpr int kPerWord = 2, kPlanes = 1, kSpread = 2;

  static HW_INLINE U add(U sum, U a, U b) { return dot_shorts(sum, a, b); }

  static HW_INLINE U load_key(const BF16* from) { return load_bits<U>(from); }

  static HW_INLINE void load_values(U* words, const BF16* const* tokens, i64 at) {
    Pairs::load_values(words, tokens, at);
  }
};

#if defined(HW_NEON_DOT)
using DecodeCodes = ByteCodes;
#else
using DecodeCodes = ShortCodes;
#endif
using PrefillCodes = std::conditional_t<kHasAmx, ByteCodes, DecodeCodes>;

template <class A>
constexpr bool kQuantized = !std::is_same_v<typename A::Sum, V>;
template <class A>
constexpr bool kRounded = std::is_same_v<A, LatentShorts>;
template <class A>
constexpr bool kHasOutliers = kQuantized<A> && !kRounded<A>;
template <class A>
constexpr bool kPaired = std::is_same_v<A, Pairs>;
template <class A>
constexpr bool kOnAmx = kHasAmx && (kPaired<A> || A::kPlanes == 2);

// The most that two signed bytes make, or that keeps a block's sum of latents within 31 bits.
template <class A>
constexpr float kLargestWeight =
    kRounded<A> ? INT32_MAX / (kBlock * kLargestLatent) : 127 * 256 + 127;

// sums[i] += a * b[i]. Zen 3 is faster when the products come together, and then the additions.
template <class A, int Count>
HW_INLINE void add_each(typename A::Sum* sums, U a, const U* b) {
  if constexpr (kShortsAddApart && std::is_same_v<typename A::Sum, U> && Count == 2) {
    const U first = dot_shorts(a, b[0]), second = dot_shorts(a, b[1]);
    sums[0] = add_in_place(sums[0], first), sums[1] = add_in_place(sums[1], second);
  } else {
    HW_UNROLL
    for (int i = 0; i < Count; ++i) sums[i] = A::add(sums[i], a, b[i]);
  }
}

// Stores vector `number` of what `load_values` gave, or of sums of those, with channels in order.
template <class A>
HW_INLINE void store_in_order(float* to, U words, int number) {
  if constexpr (A::kSpread == 1) return store(to + number * kLanes, V(words));
  to += number / A::kSpread * A::kSpread * kLanes + number % A::kSpread * 4;
  HW_UNROLL
  for (int lane = 0; lane < kLanes; lane += 4) {
    const V v = V(words);
    const V4 quad{v[lane], v[lane + 1], v[lane + 2], v[lane + 3]};
    std::memcpy(to + lane * A::kSpread, &quad, sizeof quad);
  }
}

// These give a number in the low 16 bits of each lane, and ignore those above.
HW_INLINE U round_to_bfloat16(V x) { return (U(x) + 0x8000) >> 16; }
HW_INLINE U round_to_integer(V x, V factor) { return U(fused(splat(kRounder), x, factor)); }
HW_INLINE U byte_plane(U x, int plane) { return plane ? x : (x + 128) >> 8; }

// Of floats that are not negative. Unlike `max`, it keeps a NaN.
HW_INLINE V max_or_nan(V a, V b) { return V(U(a) > U(b) ? U(a) : U(b)); }

// What an integer of 1 stands for, if `limit` is to stand for `largest`. It is never 0.
HW_INLINE V step_for(V largest, float limit) {
  return max_or_nan(largest, splat(1e-30f)) * (1 / limit);
}

// Stores the numbers in the lanes as elements [at, at + kLanes) of each plane of a row.
template <class A>
HW_INLINE void store_along(float* row, i64 plane_words, i64 at, U numbers) {
  HW_UNROLL
  for (int plane = 0; plane < A::kPlanes; ++plane) {
    float* to = row + plane * plane_words + at / A::kPerWord;
    if constexpr (A::kPerWord == 4) {
      const Quarters bytes = __builtin_convertvector(byte_plane(numbers, plane), Quarters);
      std::memcpy(to, &bytes, sizeof bytes);
    } else {
      const Halves halves = truncate(numbers & 0xffff);
      std::memcpy(to, &halves, sizeof halves);
    }
  }
}

// Makes a word in each lane, from that lane of kPerWord vectors.
template <class A>
HW_INLINE U pack_across(const U* numbers, int plane) {
  if constexpr (A::kPerWord == 1) return numbers[0];
  if constexpr (A::kPerWord == 2) return (numbers[0] & 0xffff) | numbers[1] << 16;
  U word{};
  HW_UNROLL
  for (int i = 0; i < A::kPerWord; ++i) word |= (byte_plane(numbers[i], plane) & 0xff) << 8 * i;
  return word;
}

}  // namespace hw::HW_ISA::attention
