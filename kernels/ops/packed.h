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
  require(!format.codebook || format.codebook->loaded, "this format's codebook is not loaded");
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

// The same, for a weight that may take the `width` columns of x in its own order, or scaled.
inline const Format& check_weight(const Tensor& packed, i64 tag, const MaybeTensor& order,
                                  const MaybeTensor& input_scales, i64 outputs, i64 width,
                                  DType type) {
  if (order) {
    check_shape(*order, "order", {kAny});
    check_dense_rows(*order, "order");
    require(order->type == DType::i32, "order must be int32");
  }
  const i64 inputs = order ? order->cols() : width;
  if (input_scales) check_float32(*input_scales, "input_scales", {inputs});
  const Format& format = check_packed(packed, tag, outputs, inputs, type);
  require(format.coding.groups > 0 || !(order || input_scales),
          "only quantized weights reorder or scale their inputs");
  return format;
}

inline void check_bytes(const Tensor& t, const char* name, i64 rows, i64 cols) {
  if (t.type != DType::u8) reject(name, "must be bytes");
  check_shape(t, name, {rows, cols});
  check_dense_rows(t, name);
}

}  // namespace hw
