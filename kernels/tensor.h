// The view of a caller's array that every kernel takes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

namespace hw {

using i64 = int64_t;

// The codes are part of the call format: see api.h.
enum class DType : i64 { f32 = 8, bf16, f16, i32, i64, u8, boolean };

constexpr int kMaxDims = 4;

constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
constexpr i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }

// a / b. Intel's cores before Ice Lake divide 32 bits three times as fast as 64, which shows in the
// cutting of tasks that last a few microseconds.
constexpr i64 quotient(i64 a, i64 b) { return (a | b) >> 32 ? a / b : uint32_t(a) / uint32_t(b); }
constexpr i64 ceil_quotient(i64 a, i64 b) { return quotient(a + b - 1, b); }

constexpr i64 size_of(DType type) {
  switch (type) {
    case DType::u8:
    case DType::boolean:
      return 1;
    case DType::bf16:
    case DType::f16:
      return 2;
    case DType::i64:
      return 8;
    default:
      return 4;
  }
}

constexpr bool is_float(DType type) { return type <= DType::f16; }

struct Tensor {
  char* data;
  DType type;
  int dims;
  i64 shape[kMaxDims];
  i64 stride[kMaxDims];  // In elements.

  i64 cols() const { return shape[dims - 1]; }

  // Every dimension but the last counts as rows.
  i64 rows() const {
    i64 count = 1;
    for (int d = 0; d + 1 < dims; ++d) count *= shape[d];
    return count;
  }

  char* row(i64 index) const {
    i64 offset = 0;
    for (int d = dims - 2; d > 0; --d) {
      offset += index % shape[d] * stride[d];
      index /= shape[d];
    }
    return data + (offset + index * stride[0]) * size_of(type);
  }

  // Elements [first, first + count) of dimension `dim`.
  Tensor slice(int dim, i64 first, i64 count) const {
    Tensor part = *this;
    part.data += first * stride[dim] * size_of(type);
    part.shape[dim] = count;
    return part;
  }

  // Element `index` of dimension `dim`, which the result no longer has.
  Tensor select(int dim, i64 index) const {
    Tensor part = slice(dim, index, 1);
    --part.dims;
    for (int d = dim; d + 1 < kMaxDims; ++d)
      part.shape[d] = shape[d + 1], part.stride[d] = stride[d + 1];
    return part;
  }

  template <class T>
  T* at(i64 i, i64 j = 0, i64 k = 0) const {
    return reinterpret_cast<T*>(data) + i * stride[0] + j * stride[1] + k * stride[2];
  }

  // An element of an int32 or int64 tensor.
  i64 index(i64 i, i64 j = 0) const {
    return type == DType::i32 ? *at<int32_t>(i, j) : *at<i64>(i, j);
  }
};

using MaybeTensor = std::optional<Tensor>;

}  // namespace hw
