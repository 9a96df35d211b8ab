// The library's C interface.
//
// A program is a run of 64-bit words holding any number of calls. One format serves a single
// eager call and a whole captured forward pass.
//
//   call:     operator id, argument count, arguments
//   argument: kNone | kInt, value | kFloat, bits of a double | kInput, index
//             | DType, dimensions, address, shape..., strides...
//   group:    kTiled, rows, scratch bytes for each row, parts of the heads, call count, calls
//
// A group runs as tiles.h describes. In its calls a tensor may follow kRows, kColumns, or kScratch
// and a start. kInput stands for one of the arguments in `inputs`, which are given anew on each
// run.
#pragma once

#include <cstdint>

enum ArgumentKind : int64_t { kNone, kInt, kFloat, kInput, kRows, kScratch, kColumns };
constexpr int64_t kTiled = -1;

#pragma GCC visibility push(default)
extern "C" {

// The id of an operator, or -1.
int64_t hw_operator(const char* name);

// A line for each operator and enum: its kind, its name, and its lists of words, parted by "|". An
// operator has the traits and the arguments that ops/registry.h explains. An enum has its members.
const char* hw_describe();

// Instruction sets that this processor runs, best first, separated by spaces.
const char* hw_isas();
// The same for all those of this architecture.
const char* hw_known_isas();
// Those of them that are to be used only once they have passed hw_compare.
const char* hw_isas_needing_trial();

// The name of the weight format with this tag, or null past the last. `description` receives the
// DType of its packed tensor, the inputs in a step, the elements in a step and a panel's outputs.
const char* hw_format(int64_t tag, int64_t description[4]);

// These return null on success, or a message that lasts until the thread's next call.
const char* hw_configure(const char* isa, int64_t threads);
// See trial.h. It fails if the results differ. If `speedups` is null, nothing is timed.
const char* hw_compare(const char* candidate, const char* baseline, double speedups[4]);
const char* hw_run(const int64_t* program, int64_t words, const int64_t* inputs,
                   int64_t input_words);
}
#pragma GCC visibility pop
