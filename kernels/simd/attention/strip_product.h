// The matrix product of the prefill kernel, whose right operand is a strip of queries in the lanes.
#pragma once

#include "simd/amx.h"
#include "simd/attention/batch.h"

namespace hw::HW_ISA::attention::prefill {

// A strip is two vectors of queries. Its tile keeps sums in three quarters of the registers.
constexpr int kStrip = 2 * kLanes;
constexpr int kTileRows = kRegisters * 3 / 8;

// out[rows, kStrip] = left[rows, words] @ right[planes, words, kStrip]
// It rounds the rows up, to at most a multiple of 32, and on AMX the words, to a multiple of 16.
struct Product {
  const float* left;
  i64 left_stride;
  const float* right;
  i64 plane_words, words;
};

template <class A, int Rows>
HW_NOINLINE void tile(float* out, const Product& p, i64 row) {
  using Sum = typename A::Sum;
  Sum sum[Rows][2] = {};
  const i64 stride = p.left_stride;
  HW_UNROLL
  for (int plane = 0; plane < A::kPlanes; ++plane) {
    const float *a = p.left + row * stride, *b = p.right + plane * p.plane_words * kStrip;
    for (const float* const end = a + p.words; a < end; ++a, b += kStrip) {
      const U halves[] = {load_bits<U>(b), load_bits<U>(b + kLanes)};
      HW_UNROLL
      for (int r = 0; r < Rows; ++r) add_each<A, 2>(sum[r], splat_word(a + r * stride), halves);
    }
    if (plane + 1 == A::kPlanes) break;
    HW_UNROLL
    for (int i = 0; i < 2 * Rows; ++i) sum[i / 2][i % 2] = Sum(U(sum[i / 2][i % 2]) << 8);
  }
  HW_UNROLL
  for (int r = 0; r < Rows; ++r) {
    store(out + (row + r) * kStrip, V(sum[r][0]));
    store(out + (row + r) * kStrip + kLanes, V(sum[r][1]));
  }
}

// 32 rows of one plane.
template <class A>
void amx_tiles(float* out, const Product& p, i64 row, int plane) {
  amx::for_each<4>([](auto t) { amx::zero<t()>(); });
  for (i64 word = 0; word < p.words; word += amx::kWords) {
    amx::for_each<2>([&](auto half) {
      const float* right = p.right + (plane * p.plane_words + word) * kStrip + half * kLanes;
      amx::load<amx::kRight + half()>(right, kStrip * 4);
      amx::load<amx::kLeft + half()>(p.left + (row + half * amx::kRows) * p.left_stride + word,
                                     p.left_stride * 4);
    });
    amx::for_each<4>([](auto t) {
      constexpr int kLeft = amx::kLeft + t() / 2, kRight = amx::kRight + t() % 2;
      kPaired<A> ? amx::multiply_pairs<t(), kLeft, kRight>()
                 : amx::multiply_bytes<t(), kLeft, kRight, true>();
    });
  }
  amx::for_each<4>([&](auto t) {
    amx::store<t()>(out + t / 2 * amx::kRows * kStrip + t % 2 * kLanes, kStrip * 4);
  });
}

// Each row is a unit of work to `ahead`.
template <class A, class T>
void multiply(float* out, i64 rows, const Product& p, Prefetcher<T>& ahead) {
  if constexpr (kOnAmx<A>) {
    constexpr i64 kRows = 2 * amx::kRows;
    for (i64 row = 0; row < rows; row += kRows, out += kRows * kStrip) {
      ahead.advance(kRows);
      amx_tiles<A>(out, p, row, 0);
      if constexpr (A::kPlanes == 2) {
        alignas(64) float low[kRows * kStrip];
        amx_tiles<A>(low, p, row, 1);
        for (i64 i = 0; i < kRows * kStrip; i += kLanes)
          store(out + i, V((U(load(out + i)) << 8) + U(load(low + i))));
      }
    }
  } else {
    // A third of a tile has too few sums to hide their latency, so two of two thirds end instead.
    constexpr int kThird = kTileRows / 3;
    for (i64 row = 0, left = ceil_div(rows, kThird); left > 0;) {
      const i64 thirds = left == 4 ? 2 : std::min<i64>(left, 3);
      ahead.advance(thirds * kThird);
      with_count<3>(thirds, [&](auto n) { tile<A, n() * kThird>(out, p, row); });
      row += thirds * kThird, left -= thirds;
    }
  }
}

}  // namespace hw::HW_ISA::attention::prefill
