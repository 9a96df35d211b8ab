// Holds one instruction set's matrix products against another's. hw_plugin/native/trial.py runs it
// in a process of its own, and decides what to make of the result.
#pragma once

#include "isa.h"

namespace hw {

// Throws, naming the kernel, unless `candidate` gives the results of `baseline`, and gives a row
// the same bits alone as in a batch.
void check_results(const Isa& candidate, const Isa& baseline);

constexpr int kTimedKernels = 4;

// How many times faster `candidate` is: in a bfloat16 product of one row, in one of many rows, in a
// 4-bit product of many rows, and in prefill attention.
void compare_speeds(const Isa& candidate, const Isa& baseline, double speedups[kTimedKernels]);

}  // namespace hw
