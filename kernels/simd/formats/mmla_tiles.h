// The many-row tiles of the matrix products, on Arm's BFMMLA and SMMLA. Each multiplies two rows by
// two outputs, over the inputs of two words, and leaves the four sums in one vector: the first
// row's two, then the second's. Both give the very bits of two dot-product instructions in turn.
#pragma once

#include "simd/bytes.h"
#include "simd/linear.h"

namespace hw::HW_ISA::matrix {

using namespace linear;

// Against one panel, six rows have their sums in 24 of the 32 registers.
constexpr int kPairRows = kHasDot ? 6 : 0, kByteRows = 6;
constexpr int kColumnPairs = kPanel / 2;
static_assert(kTilePanels == 1);

// One instruction takes this many steps of bfloat16, so x is padded with zeros to a multiple.
constexpr i64 kPairSteps = 2;

// From two words of each of four outputs, those of the first two outputs or of the last two.
HW_INLINE U first_outputs(U a, U b) { return U(vzip1q_u32(uint32x4_t(a), uint32x4_t(b))); }
HW_INLINE U last_outputs(U a, U b) { return U(vzip2q_u32(uint32x4_t(a), uint32x4_t(b))); }

HW_INLINE V load_halves(const void* low, const void* high) {
  return V(vcombine_f32(load_bits<float32x2_t>(low), load_bits<float32x2_t>(high)));
}

// Pair `pair` of `rows` rows. An odd last row is paired with itself.
template <class T>
struct RowPair {
  HW_INLINE RowPair(T* first, i64 stride, i64 rows, int pair)
      : upper(first + 2 * pair * stride), lower(2 * pair + 1 < rows ? upper + stride : upper) {}

  HW_INLINE V load(i64 at) const { return load_halves(upper + at, lower + at); }
  HW_INLINE void store(i64 at, V v) const {
    vst1_f32(upper + at, vget_low_f32(float32x4_t(v)));
    vst1_f32(lower + at, vget_high_f32(float32x4_t(v)));
  }

  T *upper, *lower;
};

#if defined(HW_BF16_DOT)
// In assembly, or GCC moves and spills the sums.
HW_INLINE V bfmmla(V sum, V rows, U outputs) {
  asm volatile("bfmmla %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(rows), "w"(outputs));
  return sum;
}

template <class F, int Pairs>
HW_NOINLINE void multiply_row_pairs(i64 rows, float* sums, i64 sums_stride, bool resume,
                                    const float* x, const char* w, i64 steps,
                                    Prefetch prefetching) {
  V sum[Pairs][kColumnPairs];
  HW_UNROLL
  for (int i = 0; i < Pairs * kColumnPairs; ++i) {
    const int r = i / kColumnPairs, c = i % kColumnPairs;
    sum[r][c] = resume ? RowPair(sums, sums_stride, rows, r).load(2 * c) : V{};
  }
  static constexpr char kZeros[F::kStepBytes] = {};
  uintptr_t ahead = uintptr_t(w) + prefetching.offset;
  for (i64 step = 0; step < steps; step += 2, w += 2 * F::kStepBytes) {
    for (int i = 0; i < 2; ++i, ahead += prefetching.advance) prefetch(ahead);
    const char* second = step + 1 < steps ? w + F::kStepBytes : kZeros;
    V inputs[Pairs];
    HW_UNROLL
    for (int r = 0; r < Pairs; ++r) inputs[r] = RowPair(x, F::kRowWords, rows, r).load(step);
    HW_UNROLL
    for (int c = 0; c < kColumnPairs; c += 2) {
      const U a = load_bits<U>(w + c * 8), b = load_bits<U>(second + c * 8);
      const U outputs[] = {first_outputs(a, b), last_outputs(a, b)};
      HW_UNROLL
      for (int i = 0; i < 2 * Pairs; ++i)
        sum[i / 2][c + i % 2] = bfmmla(sum[i / 2][c + i % 2], inputs[i / 2], outputs[i % 2]);
      // Makes the compiler load the next weights only now, when it has registers for them.
      asm volatile("" : "+r"(w), "+r"(second));
    }
  }
  HW_UNROLL
  for (int i = 0; i < Pairs * kColumnPairs; ++i) {
    const int r = i / kColumnPairs, c = i % kColumnPairs;
    RowPair(sums, sums_stride, rows, r).store(2 * c, sum[r][c]);
  }
}

template <class F>
void multiply_pairs(i64 rows, float* sums, i64 sums_stride, bool resume, const float* x,
                    const char* const* panels, i64 steps, Prefetch prefetching) {
  with_count<kPairRows / 2>(ceil_div(rows, 2), [&](auto pairs) {
    multiply_row_pairs<F, pairs()>(rows, sums, sums_stride, resume, x, panels[0], steps,
                                   prefetching);
  });
}
#endif

HW_INLINE I smmla(I sum, V rows, U outputs) {
  asm volatile("smmla %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(rows), "w"(outputs));
  return sum;
}

template <class Dot>
HW_INLINE void arrange_codes(U& first, U& second) {
  const U a = Dot::prepare(first), b = Dot::prepare(second);
  first = first_outputs(a, b);
  second = last_outputs(a, b);
}

// `F` is a SharedTile. The float sums are kept in the instruction's order until the end.
template <class F, int Pairs>
HW_NOINLINE void multiply_byte_pairs(i64 rows, float* sums, i64 sums_stride, const float* x,
                                     const char* w, i64 steps, Prefetch prefetching) {
  using Buffer = typename F::Buffer;
  constexpr int kQuads = F::kGroup / F::kSpans / 4;
  alignas(64) float totals[Pairs][kColumnPairs][kLanes];
  for (int r = 0; r < Pairs; ++r) {
    for (int c = 0; c < kColumnPairs; ++c)
      store(totals[r][c], RowPair(sums, sums_stride, rows, r).load(2 * c));
  }
  uintptr_t ahead = uintptr_t(w) + prefetching.offset, line = ahead;
  for (; steps > 0; --steps, x += F::kWordsPerStep, w += Buffer::kBytes) {
    HW_UNROLL
    for (int span = 0; span < F::kSpans; ++span) {
      const auto of_rows = [&](int r, auto value) __attribute__((always_inline)) {
        const RowPair pair(x, F::kRowWords, rows, r);
        const auto upper = value(pair.upper), lower = value(pair.lower);
        return std::conditional_t<std::is_same_v<decltype(upper), const float>, V, I>{upper, upper,
                                                                                      lower, lower};
      };
      I sum[Pairs][kColumnPairs];
      HW_UNROLL
      for (int i = 0; i < Pairs * kColumnPairs; ++i) {
        sum[i / kColumnPairs][i % kColumnPairs] =
            of_rows(i / kColumnPairs, [&](const float* row) { return F::start(row, span); });
      }
      HW_UNROLL
      for (int quad = span * kQuads; quad < (span + 1) * kQuads; quad += 2) {
        V inputs[Pairs];
        HW_UNROLL
        for (int r = 0; r < Pairs; ++r) inputs[r] = RowPair(x, F::kRowWords, rows, r).load(quad);
        HW_UNROLL
        for (int c = 0; c < kColumnPairs; ++c) {
          const U outputs = Buffer{w}.codes(c / 2 * kLanes, quad + c % 2);
          HW_UNROLL
          for (int r = 0; r < Pairs; ++r) sum[r][c] = smmla(sum[r][c], inputs[r], outputs);
          // Makes the compiler load the next codes only now, when it has registers for them.
          if (c % 2) asm volatile("" : "+r"(w), "+r"(x));
        }
      }
      HW_UNROLL
      for (int r = 0; r < Pairs; ++r) {
        const V row_scale = of_rows(r, [](const float* row) { return row[F::kScale]; });
        const V total = of_rows(r, [&](const float* row) { return F::total(row, span); });
        HW_UNROLL
        for (int c = 0; c < kColumnPairs; ++c) {
          const auto twice = [&](i64 at) { return V(vdupq_n_u64(load_bits<uint64_t>(w + at))); };
          const V offset = F::kHasOffsets ? twice(Buffer::offset_at(2 * c, span)) : V{};
          F::add_span(totals[r][c], sum[r][c], twice(Buffer::scale_at(2 * c, span)), row_scale,
                      offset, total);
          if (c % 2) asm volatile("" : "+r"(w) : : "memory");
        }
      }
    }
    for (ahead += prefetching.advance; line < ahead; line += kCacheLine) prefetch(line);
  }
  for (int r = 0; r < Pairs; ++r) {
    for (int c = 0; c < kColumnPairs; ++c)
      RowPair(sums, sums_stride, rows, r).store(2 * c, load(totals[r][c]));
  }
}

template <class F>
void multiply_bytes(i64 rows, float* sums, i64 sums_stride, const float* x,
                    const char* const* panels, i64 steps, Prefetch prefetching) {
  with_count<kByteRows / 2>(ceil_div(rows, 2), [&](auto pairs) {
    multiply_byte_pairs<F, pairs()>(rows, sums, sums_stride, x, panels[0], steps, prefetching);
  });
}

template <bool Bytes>
double peak(i64 rounds) {
  constexpr int kSums = kRegisters * 3 / 4;
  V sum[kSums] = {};
  for (i64 round = 0; round < rounds; ++round) {
    HW_UNROLL
    for (int i = 0; i < kSums; ++i) {
      if constexpr (Bytes) sum[i] = V(smmla(I(sum[i]), V{}, U{}));
#if defined(HW_BF16_DOT)
      if constexpr (!Bytes) sum[i] = bfmmla(sum[i], V{}, U{});
#endif
    }
  }
  return double(rounds) * kSums * kLanes * (Bytes ? 16 : 8);
}

}  // namespace hw::HW_ISA::matrix
