// The matrix instructions of this instruction set, if it has any. They take over the many-row tiles
// of bfloat16 (pairs) and of the integer formats (bytes).
#pragma once

#include "simd/linear.h"

namespace hw::HW_ISA::matrix {

// sums[rows, kTilePanels * kPanel] (+)= x[rows, steps] @ panels, for up to kPairRows rows.
template <class F>
void multiply_pairs(i64 rows, float* sums, i64 sums_stride, bool resume, const float* x,
                    const char* const* panels, i64 steps, linear::Prefetch prefetching);

// The same on restored integers, for up to kByteRows rows. It always adds to the sums.
template <class F>
void multiply_bytes(i64 rows, float* sums, i64 sums_stride, const float* x,
                    const char* const* panels, i64 steps, linear::Prefetch prefetching);

// Puts two neighbouring quads of codes in the form that multiply_bytes reads.
template <class Dot>
HW_INLINE void arrange_codes(U& first, U& second);

// Does nothing but multiply and add, and returns the operations that it did.
template <bool Bytes>
double peak(i64 rounds);

}  // namespace hw::HW_ISA::matrix

#if defined(HW_AMX)
#include "simd/formats/amx_order.h"
#include "simd/formats/amx_tiles.h"
#elif defined(HW_MMLA)
#include "simd/formats/mmla_tiles.h"
#else
namespace hw::HW_ISA::matrix {
constexpr int kPairRows = 0, kByteRows = 0;
constexpr i64 kPairSteps = 1;
}  // namespace hw::HW_ISA::matrix
#endif
