// Checks at the boundary. Each throws, and the caller gets the message.
#pragma once

#include <initializer_list>
#include <stdexcept>
#include <string>

#include "tensor.h"

namespace hw {

[[noreturn]] inline void reject(const char* subject, const std::string& complaint) {
  throw std::invalid_argument(std::string(subject) + " " + complaint);
}

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

inline i64 in_range(i64 index, i64 size, const char* name) {
  if (index < 0 || index >= size) {
    reject(name, std::to_string(index) + " is outside [0, " + std::to_string(size) + ")");
  }
  return index;
}

inline bool empty(const Tensor& t) { return t.rows() * t.cols() == 0; }

constexpr i64 kAny = -1;

inline void check_shape(const Tensor& t, const char* name, const i64* shape, int dims) {
  bool matches = t.dims == dims;
  for (int d = 0; matches && d < dims; ++d) matches = shape[d] == kAny || shape[d] == t.shape[d];
  if (matches) return;
  const auto text = [](const i64* sizes, int count) {
    std::string joined;
    for (int d = 0; d < count; ++d) {
      joined += (d ? ", " : "") + (sizes[d] == kAny ? "any" : std::to_string(sizes[d]));
    }
    return "[" + joined + "]";
  };
  reject(name, "has shape " + text(t.shape, t.dims) + ", not " + text(shape, dims));
}

inline void check_shape(const Tensor& t, const char* name, std::initializer_list<i64> shape) {
  check_shape(t, name, shape.begin(), static_cast<int>(shape.size()));
}

inline void check_dense_rows(const Tensor& t, const char* name) {
  if (t.cols() > 1 && t.rows() > 0 && t.stride[t.dims - 1] != 1) {
    reject(name, "must be contiguous in its last dimension");
  }
}

inline void check_floats(const Tensor& t, const char* name) {
  if (!is_float(t.type)) reject(name, "must be float32, bfloat16 or float16");
  check_dense_rows(t, name);
}

inline void check_floats(const Tensor& t, const char* name, std::initializer_list<i64> shape) {
  check_floats(t, name);
  check_shape(t, name, shape);
}

inline void check_floats_like(const Tensor& t, const char* name, const Tensor& model) {
  check_floats(t, name);
  check_shape(t, name, model.shape, model.dims);
}

inline void check_float32(const Tensor& t, const char* name, std::initializer_list<i64> shape) {
  if (t.type != DType::f32) reject(name, "must be float32");
  check_floats(t, name, shape);
}

inline void check_ints(const Tensor& t, const char* name, std::initializer_list<i64> shape) {
  if (t.type != DType::i32 && t.type != DType::i64) reject(name, "must be int32 or int64");
  check_shape(t, name, shape);
}

// Where each of `requests` sequences starts among `tokens` that lie end to end, and then the end.
inline void check_starts(const Tensor& starts, const char* name, i64 requests, i64 tokens) {
  check_ints(starts, name, {requests + 1});
  if (requests < 0 || starts.index(0) != 0 || starts.index(requests) != tokens) {
    reject(name, "must run from 0 to the number of tokens");
  }
  for (i64 r = 0; r < requests; ++r) {
    if (starts.index(r + 1) < starts.index(r)) reject(name, "must not decrease");
  }
}

// The blocks that hold a request's first `length` tokens must all lie in the cache.
inline void check_blocks(const Tensor& table, i64 request, i64 length, const Tensor& cache) {
  require(length <= table.cols() * cache.shape[2], "a request outruns its block table");
  for (i64 b = 0, used = ceil_div(length, cache.shape[2]); b < used; ++b)
    in_range(table.index(request, b), cache.shape[0], "block");
}

inline void check_chosen(const Tensor& chosen, i64 tokens) {
  check_shape(chosen, "chosen", {tokens, kAny});
  check_dense_rows(chosen, "chosen");
  require(chosen.type == DType::i32 && chosen.cols() > 0, "chosen must be int32, and not empty");
}

// An int32 or int64 vector or matrix whose every access is checked.
class Ints {
 public:
  Ints(const Tensor& t, const char* name, int dims = 1) : t_(t), name_(name) {
    const i64 any[] = {kAny, kAny};
    check_shape(t, name, any, dims);
    if (dims == 1) t_.shape[1] = 1, t_.dims = 2;
    check_ints(t_, name, {kAny, kAny});
  }

  i64 size() const { return t_.shape[0]; }
  i64 cols() const { return t_.shape[1]; }

  i64 operator()(i64 i, i64 j = 0) const {
    check(i, j);
    return t_.index(i, j);
  }

  void set(i64 i, i64 value) const { set(i, 0, value); }

  void set(i64 i, i64 j, i64 value) const {
    check(i, j);
    if (t_.type == DType::i32) {
      *t_.at<int32_t>(i, j) = static_cast<int32_t>(value);
    } else {
      *t_.at<i64>(i, j) = value;
    }
  }

 private:
  void check(i64 i, i64 j) const {
    if (i < 0 || i >= size() || j < 0 || j >= cols()) {
      reject(name_, "has no element [" + std::to_string(i) + ", " + std::to_string(j) + "]");
    }
  }

  Tensor t_;
  const char* name_;
};

}  // namespace hw
