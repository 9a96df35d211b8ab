// Operators that treat each row alone: norms, rotary embedding, activations, arithmetic, copies.
#include <cstring>
#include <vector>

#include "isa.h"
#include "ops/check.h"
#include "ops/registry.h"
#include "pool.h"

namespace hw {
namespace {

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
HW_ROW_OPERATOR(norm, "encoder decoder tail",
                "out:rows:written residual_out:rows:written x:rows residual:rows");

// A row of `table` is cosines, then sines. Elements of a head beyond them pass through.
// `positions` is [axes, tokens]. With several, as in MRoPE, frequency i follows axis axes[i].
void rotary(const Tensor& out, const Tensor& x, const Tensor& positions, const Tensor& table,
            const MaybeTensor& axes, i64 neox) {
  check_ints(positions, "positions", {axes ? kAny : 1, kAny});
  check_floats(x, "x", {positions.shape[1], kAny, kAny});
  check_floats_like(out, "out", x);
  check_floats(table, "table", {kAny, kAny});
  require(table.cols() > 0 && table.cols() % 2 == 0 && table.cols() <= x.cols(),
          "the rotary size must be even, and at most the head size");
  if (axes) check_ints(*axes, "axes", {table.cols() / 2});
  for (i64 i = 0; axes && i < axes->cols(); ++i)
    in_range(axes->index(i), positions.shape[0], "axis");
  for (i64 axis = 0; axis < positions.shape[0]; ++axis) {
    for (i64 t = 0; t < x.shape[0]; ++t)
      in_range(positions.index(axis, t), table.shape[0], "position");
  }
  if (!empty(x)) kernels().rotary(out, x, positions, table, axes, neox != 0);
}
HW_ROW_OPERATOR(rotary, "decoder", "out:rows:written x:rows positions:columns");

// Rotary embedding as transformers spells it: out = x * cos + cat(-second half, first half) * sin,
// with one row of `cos` and `sin` for each token.
void rotate_halves(const Tensor& out, const Tensor& x, const Tensor& cos, const Tensor& sin) {
  check_floats(x, "x", {kAny, kAny, kAny});
  check_floats_like(out, "out", x);
  require(out.type == x.type && x.cols() % 2 == 0, "out and x must have one type, and even heads");
  check_floats(cos, "cos", {x.shape[0], x.cols()});
  check_floats_like(sin, "sin", cos);
  if (!empty(x)) kernels().rotate_halves(out, x, cos, sin);
}
HW_ROW_OPERATOR(rotate_halves, "decoder",
                "out:rows:written x:rows cos:rows:shared sin:rows:shared");

// out = function(x) * gated
void activation(const Tensor& out, const Tensor& x, const MaybeTensor& gated, i64 function) {
  check_floats(x, "x");
  check_floats_like(out, "out", x);
  if (gated) check_floats_like(*gated, "gated", x);
  in_range(function, i64(Activation::end), "activation");
  if (!empty(x)) kernels().activation(out, x, gated, Activation(function));
}
HW_ROW_OPERATOR(activation, "encoder decoder tail", "out:rows:written x:rows gated:rows");

// out = a (operation) b, or `scalar` in place of a missing b.
void arithmetic(const Tensor& out, const Tensor& a, const MaybeTensor& b, double scalar,
                i64 operation) {
  check_floats(out, "out");
  // An operand with a stride of 0 repeats one value along each row.
  const auto check_operand = [&](Tensor t, const char* name) {
    if (t.stride[t.dims - 1] == 0) t.stride[t.dims - 1] = 1;
    check_floats_like(t, name, out);
  };
  check_operand(a, "a");
  if (b) check_operand(*b, "b");
  in_range(operation, i64(Arithmetic::end), "operation");
  if (!empty(a)) kernels().arithmetic(out, a, b, float(scalar), Arithmetic(operation));
}
HW_ROW_OPERATOR(arithmetic, "encoder decoder tail", "out:rows:written a:rows b:rows");

// out[i] = the mean of the next lengths[i] rows of x, which are summed in order.
void segment_means(const Tensor& out, const Tensor& x, const Tensor& lengths) {
  check_ints(lengths, "lengths", {kAny});
  check_floats(x, "x", {kAny, kAny});
  check_floats(out, "out", {lengths.shape[0], x.cols()});
  require(out.type == DType::f32, "out must be float32");
  std::vector<i64> starts{0};
  for (i64 i = 0; i < lengths.shape[0]; ++i) {
    const i64 length = lengths.index(i);
    require(length > 0 && length <= x.shape[0] - starts[i], "each length must be of rows of x");
    starts.push_back(starts[i] + length);
  }
  if (empty(out)) return;
  parallel_for(out.shape[0], [&](i64 i) {
    std::vector<Tensor> rows;
    for (i64 row = starts[i]; row < starts[i + 1]; ++row) rows.push_back(x.slice(0, row, 1));
    const Tensor mean = out.slice(0, i, 1);
    kernels().sum(mean, rows.data(), rows.size());
    kernels().arithmetic(mean, mean, {}, float(rows.size()), Arithmetic::divide);
  });
}
HW_OPERATOR(segment_means);

template <class From, class To>
void cast_row(char* to, const char* from, i64 count) {
  std::copy_n(reinterpret_cast<const From*>(from), count, reinterpret_cast<To*>(to));
}

// A head is a few cache lines, for which finding a row and calling memmove would be most of the
// work.
void copy_heads(const Tensor& out, const Tensor& x) {
  const i64 element = size_of(x.type), bytes = x.cols() * element;
  parallel_rows(x.shape[0], x.shape[1] * x.cols(), [&](i64 first, i64 last) {
    for (i64 token = first; token < last; ++token) {
      for (i64 head = 0; head < x.shape[1]; ++head) {
        char* to = out.data + (token * out.stride[0] + head * out.stride[1]) * element;
        const char* from = x.data + (token * x.stride[0] + head * x.stride[1]) * element;
        for (i64 at = 0; at < bytes && to != from; at += 64) std::memcpy(to + at, from + at, 64);
      }
    }
  });
}

// Within one type, between float types, from int32 to int64, or from int64 to float32.
void copy(const Tensor& out, const Tensor& x) {
  check_shape(out, "out", x.shape, x.dims);
  check_dense_rows(out, "out");
  check_dense_rows(x, "x");
  const bool same = x.type == out.type, floats = is_float(x.type) && is_float(out.type);
  const auto cast = x.type == DType::i32 && out.type == DType::i64   ? cast_row<int32_t, i64>
                    : x.type == DType::i64 && out.type == DType::f32 ? cast_row<i64, float>
                                                                     : nullptr;
  require(same || floats || cast, "there is no conversion between these types");
  if (empty(x)) return;
  if (floats && !same) return kernels().convert(out, x);
  if (same && x.dims == 3 && x.shape[0] > 1 && x.cols() * size_of(x.type) % 64 == 0)
    return copy_heads(out, x);
  parallel_rows(x.rows(), x.cols(), [&](i64 first, i64 last) {
    for (i64 r = first; r < last; ++r) {
      if (same) {
        std::memmove(out.row(r), x.row(r), x.cols() * size_of(x.type));
      } else {
        cast(out.row(r), x.row(r), x.cols());
      }
    }
  });
}
HW_ROW_OPERATOR(copy, "encoder decoder tail", "out:rows:written x:rows");

// out[i] = table[ids[i]]
void gather_rows(const Tensor& out, const Tensor& table, const Tensor& ids) {
  check_ints(ids, "ids", {kAny});
  check_shape(table, "table", {kAny, kAny});
  check_shape(out, "out", {ids.shape[0], table.cols()});
  check_dense_rows(table, "table");
  check_dense_rows(out, "out");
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
