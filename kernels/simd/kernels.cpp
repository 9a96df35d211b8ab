// Compiled once for each instruction set, into the namespace that HW_ISA names.
#include "simd/attention.h"
#include "simd/linear.h"
#include "simd/machine.h"
#include "simd/rows.h"
#include "simd/sampling.h"

namespace hw::HW_ISA {

extern const Kernels table;
const Kernels table = {linear::run,      attention::run,       rows::norm,
                       rows::rotary,     rows::rotate_halves,  rows::activation,
                       rows::arithmetic, rows::convert,        rows::sum,
                       sampling::draw,   machine::read_memory, machine::multiply_add};

}  // namespace hw::HW_ISA
