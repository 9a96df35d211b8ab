// The matrix products, compiled for every instruction set, into the namespace that HW_ISA names.
#include <iterator>

#include "simd/attention.h"
#include "simd/formats/compressed.h"
#include "simd/formats/floats.h"
#include "simd/formats/integers.h"
#include "simd/peak.h"

namespace hw::HW_ISA {
namespace {

// The formats of packed weights. A format's tag is its place in this table.
constexpr Format kFormats[] = {
    floats::format<float>("float32"),           //
    floats::format<BF16>("bfloat16"),           //
    floats::format<F16>("float16"),             //
    integers::format<8>("int8"),                //
    integers::format<4>("int4"),                //
    compressed::format("compressed_bfloat16"),  //
};

}  // namespace

extern const Products product_table;
const Products product_table = {kFormats, std::size(kFormats), peak::multiply_add,
                                attention::run_paired};

}  // namespace hw::HW_ISA
