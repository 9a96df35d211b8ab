// The two products of the decode kernel, for a few heads at once, straight from the cache.
#pragma once

#include "simd/amx.h"
#include "simd/attention/batch.h"

namespace hw::HW_ISA::attention::decode {

// The heads that share each load of a key or a value.
template <class A>
constexpr int kHeads = kZenAvx512 && kPaired<A> ? 8 : 4 / A::kPlanes;

// Whether a vector of heads is scored with score_across_heads.
template <class A>
constexpr bool kAcrossHeads = kZenAvx512 && kPaired<A>;

// Keys scored at once. Two vectors of them share each broadcast of the query.
constexpr int kScored = 2 * kLanes;
static_assert(kBlock % kScored == 0);

// The queries of some heads, `stride` words apart.
struct Queries {
  const float* words;
  i64 stride;
  const QuerySteps* steps;
  const U4* by_channel;  // With an 8-bit cache, each channel's integer for each of the heads.
};

// The keys are transposed into the lanes, so that each sum is one chain, as it is in prefill.
template <class A, int Heads, class T>
void score_floats(const Batch& b, float* scores, const Queries& queries, const T* const* keys,
                  Prefetcher<T>& ahead) {
  constexpr int kStep = 16 / sizeof(T), kLinks = kStep / A::kPerWord;
  V sum[Heads][2] = {};
  const i64 size = b.size, stride = queries.stride;
  const auto add = [&](i64 word, U low, U high) __attribute__((always_inline)) {
    HW_UNROLL
    for (int h = 0; h < Heads; ++h) {
      const U query = splat_word(queries.words + h * stride + word);
      sum[h][0] = A::add(sum[h][0], low, query);
      sum[h][1] = A::add(sum[h][1], high, query);
    }
  };
  i64 d = 0;
  for (; d + kStep <= size; d += kStep) {
    U low[4], high[4];
    load_transposed(low, keys, d);
    load_transposed(high, keys + kLanes, d);
    ahead.advance(kScored * kStep);
    HW_UNROLL
    for (int i = 0; i < kLinks; ++i) {
      if constexpr (kLinks == 4) {
        add(size_t(d) / A::kPerWord + i, low[i], high[i]);
      } else {
        add(d + i, element_of<T>(low[i / 2], i % 2), element_of<T>(high[i / 2], i % 2));
      }
    }
  }
  for (; !kPaired<A> && d < size; ++d) {
    T column[kScored];
    for (int t = 0; t < kScored; ++t) column[t] = keys[t][d];
    add(d, U(load(column)), U(load(column + kLanes)));
  }
  HW_UNROLL
  for (int h = 0; h < Heads; ++h) {
    HW_UNROLL
    for (int v = 0; v < 2; ++v)
      store(scores + h * kBlock + v * kLanes, kPaired<A> ? sum[h][v] * b.scale : sum[h][v]);
  }
}

// The same for a whole block and kLanes heads, whose queries are in the lanes of `columns`. The
// keys are then broadcast from where they lie, which spares transposing them for every few heads.
template <class A, class T>
HW_NOINLINE void score_across_heads(const Batch& b, float* scores, const float* columns,
                                    const T* const* keys, Prefetcher<T>& ahead) {
  // Enough chains to hide their latency, and few enough for their addresses to stay in registers.
  constexpr int kKeys = 12, kPacedWords = 16;
  static_assert(kBlock % kKeys == 0);
  alignas(64) float by_key[kBlock][kLanes];
  const i64 words = b.size / A::kPerWord;
  for (int first = 0; first < kBlock; first += kKeys) {
    V sum[kKeys] = {};
    for (i64 word = 0; word < words;) {
      ahead.advance(kLanes / kHeads<A> * kKeys * kPacedWords * A::kPerWord);
      for (const i64 end = std::min(words, word + kPacedWords); word < end; ++word) {
        const U query = load_bits<U>(columns + word * kLanes);
        HW_UNROLL
        for (int t = 0; t < kKeys; ++t) {
          const U key = splat_bits(load_bits<uint32_t>(keys[first + t] + word * A::kPerWord));
          sum[t] = A::add(sum[t], key, query);
        }
      }
    }
    HW_UNROLL
    for (int t = 0; t < kKeys; ++t) store(by_key[first + t], sum[t] * b.scale);
  }
  for (int first = 0; first < kBlock; first += kLanes) {
    const float* rows[kLanes];
    for (int t = 0; t < kLanes; ++t) rows[t] = by_key[first + t];
    transpose(scores + first, kBlock, rows, kLanes);
  }
}

// The same as score_floats, with the queries as AMX's left operand and the keys, transposed, as its
// right.
template <class T>
void score_on_amx(const Batch& b, i64 heads, float* scores, const Queries& queries,
                  const T* const* keys, Prefetcher<T>& ahead) {
  amx::for_each<2>([](auto half) { amx::zero<half()>(); });
  for (i64 word = 0; word < b.size / 2; word += amx::kWords) {
    U columns[2][amx::kWords];
    for (int i = 0; i < amx::kWords; i += 4) {
      for (int half = 0; half < 2; ++half) {
        load_transposed(columns[half] + i, keys + half * kLanes, 2 * (word + i));
        if (word + i >= b.size / 2) std::fill_n(columns[half] + i, 4, U{});
      }
      ahead.advance(kScored * 8);
    }
    amx::load<amx::kLeft>(queries.words + word, queries.stride * 4);
    amx::for_each<2>([&](auto half) {
      amx::load<amx::kRight + half()>(columns[half], sizeof(U));
      amx::multiply_pairs<half(), amx::kLeft, amx::kRight + half()>();
    });
  }
  amx::for_each<2>([&](auto half) { amx::store<half()>(scores + half * kLanes, kBlock * 4); });
  for (i64 i = 0; i < 2 * heads; ++i) {
    float* at = scores + i / 2 * kBlock + i % 2 * kLanes;
    store(at, load(at) * b.scale);
  }
}

// Left to itself, GCC loads an operand of assembly again for each use.
HW_INLINE U in_register(U x) {
#if defined(HW_AVX2) || defined(HW_AVX512)
  asm("" : "+v"(x));
#endif
  return x;
}

// The sums of the lanes of four vectors of integers.
HW_INLINE U4 totals_of(U a, U b, U c, U d) {
  constexpr auto lanes = std::make_index_sequence<kLanes>{};
  const U ab = interleave<0, false>(a, b, lanes) + interleave<2, false>(a, b, lanes);
  const U cd = interleave<0, false>(c, d, lanes) + interleave<2, false>(c, d, lanes);
  const U all = interleave<0, true>(ab, cd, lanes) + interleave<2, true>(ab, cd, lanes);
  U4 totals{};
  HW_UNROLL
  for (int i = 0; i < kLanes; i += 4) totals += U4{all[i], all[i + 1], all[i + 2], all[i + 3]};
  return totals;
}

// One part of two keys, against each head. Integers need no fixed order, and so no transposing.
template <class A, int Heads, class T>
HW_INLINE void dot_codes(U4* totals, const float* q, i64 stride, i64 plane_words,
                         const T* const* keys, Part part) {
  typename A::Sum sum[2][4] = {};
  const T *first = keys[0] + part.in_token, *second = keys[1] + part.in_token;
  for (i64 d = 0; d < part.size; d += A::kPerWord * kLanes, q += kLanes) {
    const U codes[2] = {A::load_key(first + d), A::load_key(second + d)};
    HW_UNROLL
    for (int h = 0; h < Heads; ++h) {
      HW_UNROLL
      for (int plane = 0; plane < A::kPlanes; ++plane) {
        const U query = in_register(load_bits<U>(q + h * stride + plane * plane_words));
        sum[0][h + 2 * plane] = A::add(sum[0][h + 2 * plane], codes[0], query);
        sum[1][h + 2 * plane] = A::add(sum[1][h + 2 * plane], codes[1], query);
      }
    }
  }
  HW_UNROLL
  for (int key = 0; key < 2; ++key) {
    const U4 all = totals_of(U(sum[key][0]), U(sum[key][1]), U(sum[key][2]), U(sum[key][3]));
    totals[key] = A::kPlanes == 1 ? all : (all << 8) + U4{all[2], all[3], 0, 0};
  }
}

template <class A, int Heads, class T>
void score_codes(const Batch& b, float* scores, const Queries& queries, const T* const* keys,
                 const Scales& scales, i64 first, Prefetcher<T>& ahead) {
  const float* q = queries.words;
  for (i64 p = 0; p < b.part_count; q += A::kPlanes * b.plane_words<A>(p++)) {
    const Part part = b.parts[p];
    const i64 plane_words = b.plane_words<A>(p);
    U4 totals[kScored];
    for (int t = 0; t < kScored; t += 2) {
      ahead.advance(2 * part.size);
      dot_codes<A, Heads>(totals + t, q, queries.stride, plane_words, keys + t, part);
    }
    for (int t = 0; kHasOutliers<A> && p == 0 && t < kScored; ++t) {
      const Code* trailer = reinterpret_cast<const Code*>(keys[t] + b.trailer_offset);
      if (!outlier_at(trailer, 0).bits) continue;
      U4 total = totals[t];
      HW_UNROLL
      for (int i = 0; i < kOutliers; ++i) {
        const Outlier outlier = outlier_at(trailer, i);
        total += queries.by_channel[outlier.channel(kChannelNumbers)] * uint32_t(outlier.excess());
      }
      totals[t] = total;
    }
    for (int t = 0; t < kScored; t += kLanes) {
      const U4* rows[kLanes];
      HW_UNROLL
      for (int i = 0; i < kLanes; ++i) rows[i] = totals + t + i;
      U by_head[4];
      load_transposed(by_head, rows, 0);
      const V scale = load((p ? scales.value : scales.key) + first + t);
      HW_UNROLL
      for (int h = 0; h < Heads; ++h) {
        float* to = scores + h * kBlock + t;
        const V sum = to_floats(I(by_head[h])) * scale, step = splat(queries.steps[h][p]);
        store(to, p ? fused(load(to), sum, step) : sum * step);
      }
    }
  }
}

// Each head's weights are kBlock words from the last's, and a second plane is halfway between.
constexpr i64 kPlaneWords = kBlock / 2;

// out[h] = weights[h] @ the values of tokens [first, last), and some channels beyond the last.
template <class A, int Heads, class T>
void weigh_values(const Batch& b, float* out, i64 out_stride, const float* weights,
                  const T* const* tokens, i64 first, i64 last, Prefetcher<T>& ahead) {
  // The sums take up to half of the registers.
  constexpr int kRows = Heads * A::kPlanes, kVectors = kRows * 4 <= kRegisters / 2 ? 4 : 2;
  static_assert(kVectors % A::kSpread == 0);
  for (i64 d = 0; d < b.value_size; d += kVectors * kLanes) {
    typename A::Sum sum[kRows][kVectors] = {};
    const i64 at = b.value_offset + d;
    for (i64 t = first / 4 * 4; t < last; t += 4) {
      ahead.advance(4 * kVectors * kLanes);
      HW_UNROLL
      for (int i = 0; i < 4; i += A::kPerWord) {
        U values[kVectors];
        HW_UNROLL
        for (int v = 0; v < kVectors; v += A::kSpread)
          A::load_values(values + v, tokens + t + i, at + v * kLanes);
        HW_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const float* row = weights + r * (A::kPlanes == 1 ? kBlock : kPlaneWords);
          const U weight = splat_word(row + size_t(t + i) / A::kPerWord);
          add_each<A, kVectors>(sum[r], weight, values);
        }
      }
    }
    HW_UNROLL
    for (int h = 0; h < Heads; ++h) {
      HW_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        U total = U(sum[h * A::kPlanes][v]);
        if constexpr (A::kPlanes == 2) total = (total << 8) + U(sum[2 * h + 1][v]);
        store_in_order<A>(out + h * out_stride + d, total, v);
      }
    }
  }
}

// The same, with the weights as AMX's left operand.
template <class T>
void weigh_on_amx(const Batch& b, float* out, i64 out_stride, const float* weights,
                  const T* const* tokens, i64 first, i64 last, Prefetcher<T>& ahead) {
  constexpr i64 kTokens = 2 * amx::kWords, kChannels = 4 * kLanes;
  alignas(64) float pairs[amx::kWords][kChannels];
  for (i64 d = 0; d < b.value_size; d += kChannels) {
    amx::for_each<4>([](auto v) { amx::zero<v()>(); });
    for (i64 t = first / kTokens * kTokens; t < last; t += kTokens) {
      for (int w = 0; w < amx::kWords; ++w) {
        ahead.advance(2 * kChannels);
        U values[4];
        HW_UNROLL
        for (int v = 0; v < 4; v += 2)
          Pairs::load_values(values + v, tokens + t + 2 * w, b.value_offset + d + v * kLanes);
        HW_UNROLL
        for (int v = 0; v < 4; ++v) store(pairs[w] + v * kLanes, V(values[v]));
      }
      amx::load<amx::kLeft>(weights + t / 2, kBlock * 4);
      amx::for_each<4>([&](auto v) {
        amx::load<amx::kRight + v() % 2>(pairs[0] + v * kLanes, sizeof pairs[0]);
        amx::multiply_pairs<v(), amx::kLeft, amx::kRight + v() % 2>();
      });
    }
    amx::for_each<4>([&](auto v) { amx::store<v()>(out + d + v * kLanes, out_stride * 4); });
  }
}

}  // namespace hw::HW_ISA::attention::decode
