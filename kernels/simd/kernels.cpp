// All but the matrix products, compiled once for each vector width, into the namespace that HW_ISA
// names.
#include "simd/adapters.h"
#include "simd/attention.h"
#include "simd/convolution.h"
#include "simd/elementwise.h"
#include "simd/indexer.h"
#include "simd/machine.h"
#include "simd/quantize.h"
#include "simd/rows.h"
#include "simd/sampling.h"
#include "simd/scan.h"
#include "simd/weighted_sum.h"

namespace hw::HW_ISA {

extern const Kernels table;
const Kernels table = {
    .attention = attention::run,
    .score_keys = indexer::score,
    .quantize_kv = attention::quantize,
    .norm = rows::norm,
    .rotary = rows::rotary,
    .rotate_halves = rows::rotate_halves,
    .activation = rows::activation,
    .arithmetic = rows::arithmetic,
    .convert = rows::convert,
    .sum = rows::sum,
    .multiply_by_index = adapters::multiply,
    .weighted_sum = rows::weighted_sum,
    .gate = rows::gate,
    .convolve = convolution::run,
    .scan = scan::run,
    .elementwise = elementwise::apply,
    .reduce = elementwise::reduce,
    .draw = sampling::draw,
    .read_memory = machine::read_memory,
    .quantize = quantize::round_rows,
    .add_column_squares = quantize::add_column_squares,
};

}  // namespace hw::HW_ISA
