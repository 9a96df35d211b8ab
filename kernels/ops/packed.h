// The check of packed weights, which isa.h describes.
#pragma once

#include "isa.h"
#include "ops/check.h"

namespace hw {

// Returns the format that `tag` names. `type` is that of the values that go with the weights.
inline const Format& check_packed(const Tensor& packed, i64 tag, i64 outputs, i64 inputs,
                                  DType type) {
  const Format& format = products().formats[in_range(tag, products().format_count, "format")];
  require(outputs > 0 && inputs > 0, "the weight is empty");
  require(packed.type == format.type, "packed does not have its format's type");
  const i64 steps = ceil_div(inputs, format.step_inputs);
  check_shape(
      packed, "packed",
      {ceil_div(outputs, kPanel), format.header_steps ? kAny : steps, format.step_elements});
  if (format.header_steps) {
    require(inputs % format.step_inputs == 0, "this format takes only whole steps of inputs");
    require(packed.shape[1] > steps, "packed has no room for its headers");
  }
  check_dense_rows(packed, "packed");
  require(format.takes(type), "packed and its operand must have one type");
  require(packed.shape[1] == 1 || packed.stride[1] == packed.cols(),
          "packed panels must be contiguous");
  return format;
}

}  // namespace hw
