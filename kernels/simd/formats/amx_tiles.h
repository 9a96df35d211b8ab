// The tiles of the matrix products, on AMX. A panel's steps are already in the form of a right
// operand: each is a row of 16 words, one for each output.
#pragma once

#include "simd/amx.h"
#include "simd/bytes.h"
#include "simd/linear.h"

namespace hw::HW_ISA::matrix {

using namespace linear;

// Two tiles of rows against two panels use all four tiles of sums.
constexpr int kPairRows = 2 * amx::kRows, kByteRows = kPairRows;

// One instruction takes this many steps of bfloat16, so x is padded with zeros to a multiple.
constexpr i64 kPairSteps = amx::kWords;

// sums[rows, Panels * kPanel] (+)= x[rows, steps] @ panels, for up to Halves * 16 rows.
template <int Halves, int Panels>
HW_NOINLINE void multiply_halves(i64 rows, float* sums, i64 sums_stride, bool resume,
                                 const float* x, i64 x_stride, const char* const* panels, i64 steps,
                                 Prefetch prefetching) {
  static_assert(Halves * Panels <= 4 && (Halves == 1 || Panels == 2));
  amx::configure(rows, kPairSteps);
  const auto sums_of_tile = [&](int t) {
    return sums + t / Panels * amx::kRows * sums_stride + t % Panels * kPanel;
  };
  amx::for_each<Halves * Panels>([&](auto t) {
    resume ? amx::load<t()>(sums_of_tile(t), sums_stride * 4) : amx::zero<t()>();
  });
  for (i64 step = 0, line = 0; step < steps; step += kPairSteps) {
    for (; line < std::min(steps, step + kPairSteps) * prefetching.advance; line += kCacheLine) {
      HW_UNROLL
      for (int p = 0; p < Panels; ++p)
        prefetch(uintptr_t(panels[p]) + prefetching.offset + p * prefetching.skew + line);
    }
    amx::for_each<Halves>([&](auto half) {
      amx::load<amx::kLeft + half()>(x + half * amx::kRows * x_stride + step, x_stride * 4);
    });
    amx::for_each<Panels>([&](auto panel) {
      constexpr int kP = panel(), kWeights = amx::kRight + kP % 2;
      const char* weights = panels[kP] + step * kCacheLine;
      alignas(64) char padded[kPairSteps * kCacheLine];
      if (steps - step < kPairSteps) {
        std::memset(padded, 0, sizeof padded);
        std::memcpy(padded, weights, (steps - step) * kCacheLine);
        weights = padded;
      }
      amx::load<kWeights>(weights, kCacheLine);
      amx::multiply_pairs<kP, amx::kLeft, kWeights>();
      if constexpr (Halves == 2) amx::multiply_pairs<2 + kP, amx::kLeft + 1, kWeights>();
    });
  }
  amx::for_each<Halves * Panels>(
      [&](auto t) { amx::store<t()>(sums_of_tile(t), sums_stride * 4); });
}

template <class F>
void multiply_pairs(i64 rows, float* sums, i64 sums_stride, bool resume, const float* x,
                    const char* const* panels, i64 steps, Prefetch prefetching) {
  (rows > amx::kRows ? multiply_halves<2, kTilePanels>
                     : multiply_halves<1, kTilePanels>)(rows, sums, sums_stride, resume, x,
                                                        F::kRowWords, panels, steps, prefetching);
}

// Restored codes already have the form of a right operand.
template <class Dot>
HW_INLINE void arrange_codes(U&, U&) {}

// The many-row tile on restored integers. `F` is a SharedTile. The integer sums of each span go
// through memory, to be scaled just as the register tile scales them.
template <class F, int Halves>
HW_NOINLINE void multiply_byte_halves(i64 rows, float* sums, i64 sums_stride, const float* x,
                                      const char* const* panels, i64 steps, Prefetch prefetching) {
  using Buffer = typename F::Buffer;
  static_assert(kTilePanels == 2 && kVectorsPerPanel == 1 && F::Dot::kShift == 0);
  constexpr int kQuads = F::kGroup / F::kSpans / 4;
  amx::configure(rows, kQuads);
  alignas(64) int32_t integers[2][kByteRows][2 * kPanel];
  const auto multiply = [&](i64 i) {
    const i64 step = i / F::kSpans, quad = i % F::kSpans * kQuads;
    amx::for_each<2>([&](auto p) {
      amx::load<amx::kRight + p()>(panels[p] + step * Buffer::kBytes + Buffer::codes_at(0, quad),
                                   kCacheLine);
    });
    amx::for_each<Halves>([&](auto half) {
      const float* first = x + half * amx::kRows * F::kRowWords + step * F::kWordsPerStep;
      amx::load<amx::kLeft + half()>(first + quad, F::kRowWords * 4);
    });
    amx::for_each<2 * Halves>([&](auto t) {
      amx::zero<t()>();
      amx::multiply_bytes<t(), amx::kLeft + t() / 2, amx::kRight + t() % 2>();
    });
    amx::for_each<2 * Halves>([&](auto t) {
      amx::store<t()>(&integers[i % 2][t / 2 * amx::kRows][t % 2 * kPanel], sizeof integers[0][0]);
    });
  };
  const auto scale = [&](i64 i) {
    const i64 step = i / F::kSpans, span = i % F::kSpans;
    V scales[2], offsets[2] = {};
    HW_UNROLL
    for (int p = 0; p < 2; ++p) {
      const Buffer weights{panels[p] + step * Buffer::kBytes};
      scales[p] = weights.scale(0, span);
      if constexpr (F::kHasOffsets) offsets[p] = weights.offset(0, span);
    }
    for (i64 r = 0; r < rows; ++r) {
      const float* row = x + r * F::kRowWords + step * F::kWordsPerStep;
      const I start = F::start(row, span) + I{};
      const V row_scale = splat(row[F::kScale]), total = splat(F::total(row, span));
      HW_UNROLL
      for (int p = 0; p < 2; ++p) {
        const I sum = start + load_bits<I>(&integers[i % 2][r][p * kPanel]);
        F::add_span(sums + r * sums_stride + p * kPanel, sum, scales[p], row_scale, offsets[p],
                    total);
      }
    }
  };
  // The tile unit works on the next span while the vector units scale this one.
  multiply(0);
  for (i64 i = 0, line = 0; i < steps * F::kSpans; ++i) {
    if (i + 1 < steps * F::kSpans) multiply(i + 1);
    scale(i);
    for (; line < (i / F::kSpans + 1) * prefetching.advance; line += kCacheLine) {
      for (int p = 0; p < 2; ++p)
        prefetch(uintptr_t(panels[p]) + prefetching.offset + p * prefetching.skew + line);
    }
  }
}

template <class F>
void multiply_bytes(i64 rows, float* sums, i64 sums_stride, const float* x,
                    const char* const* panels, i64 steps, Prefetch prefetching) {
  (rows > amx::kRows
       ? multiply_byte_halves<F, 2>
       : multiply_byte_halves<F, 1>)(rows, sums, sums_stride, x, panels, steps, prefetching);
}

// A round takes about as long as one of the vector units' in peak.h.
template <bool Bytes>
double peak(i64 rounds) {
  amx::configure(kPairRows, amx::kWords);
  amx::for_each<8>([](auto t) { amx::zero<t()>(); });
  for (i64 round = 0; round < rounds / 4; ++round) {
    amx::for_each<4>([](auto t) {
      constexpr int kLeft = amx::kLeft + t() / 2, kRight = amx::kRight + t() % 2;
      Bytes ? amx::multiply_bytes<t(), kLeft, kRight>() : amx::multiply_pairs<t(), kLeft, kRight>();
    });
  }
  return double(rounds / 4) * 4 * amx::kRows * amx::kWords * kPanel * (Bytes ? 8 : 4);
}

}  // namespace hw::HW_ISA::matrix
