// The matrix products, compiled for every instruction set, into the namespace that HW_ISA names.
#include "simd/linear_floats.h"
#include "simd/linear_integers.h"
#include "simd/peak.h"
#include "simd/quantize.h"

namespace hw::HW_ISA {
namespace {

void multiply(const Linear& whole) {
  using namespace linear;
  const Tensor& packed = whole.packed;
  const int bits = packed.type == DType::u8 ? bits_of(packed) : 0;
  if (bits) return bits == 4 ? run<Product<Integers<4>>>(whole) : run<Product<Integers<8>>>(whole);
  with_type(packed.type,
            [&](auto* tag) { run<Product<Floats<std::remove_pointer_t<decltype(tag)>>>>(whole); });
}

}  // namespace

extern const Products product_table;
const Products product_table = {multiply, quantize::panel, quantize::restore_row,
                                peak::multiply_add};

}  // namespace hw::HW_ISA
