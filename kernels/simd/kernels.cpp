// All but the matrix products, compiled once for each vector width, into the namespace that HW_ISA
// names.
#include "simd/attention.h"
#include "simd/convolution.h"
#include "simd/elementwise.h"
#include "simd/indexed.h"
#include "simd/machine.h"
#include "simd/quantize.h"
#include "simd/rows.h"
#include "simd/sampling.h"
#include "simd/scan.h"

namespace hw::HW_ISA {

extern const Kernels table;
const Kernels table = {attention::run,
                       attention::quantize,
                       rows::norm,
                       rows::rotary,
                       rows::rotate_halves,
                       rows::activation,
                       rows::arithmetic,
                       rows::convert,
                       rows::sum,
                       indexed::multiply,
                       indexed::weighted_sum,
                       rows::gate,
                       convolution::run,
                       scan::run,
                       elementwise::apply,
                       elementwise::reduce,
                       sampling::draw,
                       machine::read_memory,
                       quantize::round_rows,
                       quantize::add_column_squares};

}  // namespace hw::HW_ISA
