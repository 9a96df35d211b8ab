// Operators that treat each row alone: norms, rotary embedding, activations, arithmetic, copies.
#include <cstring>

#include "isa.h"
#include "ops/check.h"
#include "ops/registry.h"
#include "pool.h"

namespace hw {
namespace {

bool empty(const Tensor& t) { return t.rows() * t.cols() == 0; }

// residual_out = x + residual, then out = normalised(that sum, or x alone) * weight + bias.
void norm(const Tensor& out, const MaybeTensor& residual_out, const Tensor& x,
          const MaybeTensor& residual, const MaybeTensor& weight, const MaybeTensor& bias,
          double epsilon, i64 center) {
  check_floats(x, "x");
  check_floats_like(out, "out", x);
  require(bool(residual) == bool(residual_out), "residual and residual_out go together");
  if (residual) {
    check_floats_like(*residual, "residual", x);
    check_floats_like(*residual_out, "residual_out", x);
  }
  if (weight) check_floats(*weight, "weight", {x.cols()});
  if (bias) check_floats(*bias, "bias", {x.cols()});
  if (empty(x)) return;
  kernels().norm({out, x, residual_out, residual, weight, bias, float(epsilon), center != 0});
}
HW_OPERATOR(norm);

// A row of `table` is cosines, then sines. Elements of a head beyond them pass through.
void rotary(const Tensor& out, const Tensor& x, const Tensor& positions, const Tensor& table,
            i64 neox) {
  check_ints(positions, "positions", {kAny});
  check_floats(x, "x", {positions.shape[0], kAny, kAny});
  check_floats_like(out, "out", x);
  check_floats(table, "table", {kAny, kAny});
  require(table.cols() > 0 && table.cols() % 2 == 0 && table.cols() <= x.cols(),
          "the rotary size must be even, and at most the head size");
  for (i64 t = 0; t < x.shape[0]; ++t) in_range(positions.index(t), table.shape[0], "position");
  if (!empty(x)) kernels().rotary(out, x, positions, table, neox != 0);
}
HW_OPERATOR(rotary);

// out = function(x) * gated
void activation(const Tensor& out, const Tensor& x, const MaybeTensor& gated, i64 function) {
  check_floats(x, "x");
  check_floats_like(out, "out", x);
  if (gated) check_floats_like(*gated, "gated", x);
  in_range(function, i64(Activation::end), "activation");
  if (!empty(x)) kernels().activation(out, x, gated, Activation(function));
}
HW_OPERATOR(activation);

// out = a (operation) b, or `scalar` in place of a missing b.
void arithmetic(const Tensor& out, const Tensor& a, const MaybeTensor& b, double scalar,
                i64 operation) {
  check_floats(a, "a");
  check_floats_like(out, "out", a);
  if (b) {
    // A stride of 0 repeats one value along the row.
    Tensor dense = *b;
    if (dense.stride[dense.dims - 1] == 0) dense.stride[dense.dims - 1] = 1;
    check_floats_like(dense, "b", a);
  }
  in_range(operation, i64(Arithmetic::end), "operation");
  if (!empty(a)) kernels().arithmetic(out, a, b, float(scalar), Arithmetic(operation));
}
HW_OPERATOR(arithmetic);

// Within one type, between float types, or from int32 to int64.
void copy(const Tensor& out, const Tensor& x) {
  check_shape(out, "out", x.shape, x.dims);
  check_dense_rows(out, "out");
  check_dense_rows(x, "x");
  const bool same = x.type == out.type, floats = is_float(x.type) && is_float(out.type);
  require(same || floats || (x.type == DType::i32 && out.type == DType::i64),
          "there is no conversion between these types");
  if (empty(x)) return;
  if (floats && !same) return kernels().convert(out, x);
  parallel_rows(x.rows(), x.cols(), [&](i64 first, i64 last) {
    for (i64 r = first; r < last; ++r) {
      if (same) {
        std::memmove(out.row(r), x.row(r), x.cols() * size_of(x.type));
      } else {
        std::copy_n(reinterpret_cast<int32_t*>(x.row(r)), x.cols(),
                    reinterpret_cast<i64*>(out.row(r)));
      }
    }
  });
}
HW_OPERATOR(copy);

// out[i] = table[ids[i]]
void gather_rows(const Tensor& out, const Tensor& table, const Tensor& ids) {
  check_ints(ids, "ids", {kAny});
  check_floats(table, "table", {kAny, kAny});
  check_floats(out, "out", {ids.shape[0], table.cols()});
  require(out.type == table.type, "out and table must have one type");
  for (i64 i = 0; i < ids.shape[0]; ++i) in_range(ids.index(i), table.shape[0], "id");
  if (empty(out)) return;
  parallel_rows(ids.shape[0], out.cols(), [&](i64 first, i64 last) {
    for (i64 i = first; i < last; ++i) {
      std::memmove(out.row(i), table.row(ids.index(i)), out.cols() * size_of(out.type));
    }
  });
}
HW_OPERATOR(gather_rows);

}  // namespace
}  // namespace hw
