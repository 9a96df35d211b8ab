// What torch's general operators are lowered to. These take any type and any strides, and work
// along the last dimension.
#include <cstring>
#include <vector>

#include "isa.h"
#include "ops/check.h"
#include "ops/registry.h"
#include "ops/scratch.h"
#include "ops/top.h"
#include "pool.h"

namespace hw {
namespace {

char* element(const Tensor& t, i64 row, i64 col) {
  return t.row(row) + col * t.stride[t.dims - 1] * size_of(t.type);
}

// The same shape as `model`, but for `cols` in the last dimension.
void check_rows_like(const Tensor& t, const char* name, Tensor model, i64 cols) {
  model.shape[model.dims - 1] = cols;
  check_shape(t, name, model.shape, model.dims);
}

// out = function(a, b, c). An operand is a tensor of out's shape, a number, or missing.
void elementwise(const Tensor& out, i64 function, const Value& a, const Value& b, const Value& c) {
  in_range(function, i64(Function::end), "function");
  bool integers = !is_float(out.type) && function < i64(Function::divide);
  Operand operands[3] = {};
  i64 count = 0;
  for (const Value* value : {&a, &b, &c}) {
    if (const Tensor* tensor = std::get_if<Tensor>(value)) {
      check_shape(*tensor, "an operand", out.shape, out.dims);
      integers &= !is_float(tensor->type);
      operands[count++].tensor = *tensor;
    } else if (const double* real = std::get_if<double>(value)) {
      integers = false;
      operands[count++].real = *real;
    } else if (const i64* whole = std::get_if<i64>(value)) {
      operands[count++] = {{}, double(*whole), *whole};
    }
  }
  require(count > 0, "there is no operand");
  if (!empty(out)) kernels().elementwise(out, operands, count, Function(function), integers);
}
HW_OPERATOR(elementwise);

void reduce(const Tensor& out, const Tensor& x, i64 reduction) {
  check_rows_like(out, "out", x, 1);
  require(x.cols() > 0, "there is nothing to reduce");
  require(is_float(out.type) || !is_float(x.type), "floats reduce to floats");
  in_range(reduction, i64(Reduction::end), "reduction");
  if (!empty(x)) kernels().reduce(out, x, Reduction(reduction));
}
HW_OPERATOR(reduce);

// out[i] = first + i * step
void arange(const Tensor& out, i64 first, i64 step) {
  check_ints(out, "out", {kAny});
  const Ints numbers(out, "out");
  for (i64 i = 0; i < numbers.size(); ++i) numbers.set(i, first + i * step);
}
HW_OPERATOR(arange);

// The places of each row's highest values, highest first.
void top_indices(const Tensor& indices, const Tensor& x) {
  check_floats(x, "x");
  check_rows_like(indices, "indices", x, kAny);
  require(indices.type == DType::i64, "indices must be int64");
  require(indices.cols() <= x.cols(), "a row has too few values");
  if (empty(indices)) return;
  static ScratchMatrix scratch;
  const Tensor floats = scratch.get(DType::f32, x.rows(), x.cols());
  kernels().convert(floats, x);
  parallel_rows(x.rows(), 4 * x.cols(), [&](i64 first, i64 last) {
    std::vector<i64> order;
    for (i64 row = first; row < last; ++row) {
      put_highest_first(order, floats.at<float>(row), x.cols(), indices.cols());
      for (i64 i = 0; i < indices.cols(); ++i)
        std::memcpy(element(indices, row, i), &order[i], sizeof(i64));
    }
  });
}
HW_OPERATOR(top_indices);

// picked[..., i] = whole[..., indices[..., i]], or with `scatter` the other way.
void gather(const Tensor& picked, const Tensor& whole, const Tensor& indices, i64 scatter) {
  check_shape(indices, "indices", picked.shape, picked.dims);
  check_rows_like(whole, "whole", picked, kAny);
  require(indices.type == DType::i64, "indices must be int64");
  require(picked.type == whole.type, "picked and whole must have one type");
  if (empty(picked)) return;
  parallel_rows(picked.rows(), 8 * picked.cols(), [&](i64 first, i64 last) {
    for (i64 row = first; row < last; ++row) {
      for (i64 i = 0; i < picked.cols(); ++i) {
        const i64 index = *reinterpret_cast<const i64*>(element(indices, row, i));
        char *one = element(picked, row, i),
             *other = element(whole, row, in_range(index, whole.cols(), "index"));
        std::memcpy(scatter ? other : one, scatter ? one : other, size_of(whole.type));
      }
    }
  });
}
HW_OPERATOR(gather);

}  // namespace
}  // namespace hw
