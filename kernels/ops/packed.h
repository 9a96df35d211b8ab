// The check of packed weights, which isa.h describes.
#pragma once

#include "isa.h"
#include "ops/check.h"

namespace hw {

// `type` is that of the values that go with them, which unquantized weights must share, except
// that float16 weights also go with float32 values.
inline void check_packed(const Tensor& packed, i64 outputs, i64 inputs, DType type) {
  require(outputs > 0 && inputs > 0, "the weight is empty");
  const i64 panels = ceil_div(outputs, kPanel), group = group_of(packed.type);
  if (packed.type == DType::u8) {
    check_shape(packed, "packed", {panels, ceil_div(inputs, kQuantGroup), kAny});
    require(packed.cols() == record_bytes(bits_of(packed)),
            "packed has records of neither 4 nor 8 bits");
    check_dense_rows(packed, "packed");
  } else {
    check_floats(packed, "packed", {panels, ceil_div(inputs, group), kPanel * group});
    require(packed.type == type || (packed.type == DType::f16 && type == DType::f32),
            "packed and its operand must have one type");
  }
  require(packed.shape[1] == 1 || packed.stride[1] == packed.cols(),
          "packed panels must be contiguous");
}

}  // namespace hw
