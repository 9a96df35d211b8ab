// Element-wise functions and reductions, on tensors of any type and any strides. They serve the
// torch code that models spell out between their layers. A row is read into floats, or into 64-bit
// integers if no operand is a float, and worked on in L1.
#pragma once

#include "simd/rows.h"

namespace hw::HW_ISA::elementwise {

// Calls `body` with a null pointer to the C++ type of a DType that is not a float.
template <class Body>
HW_INLINE void with_integer_type(DType type, Body body) {
  if (type == DType::i64) return body(static_cast<i64*>(nullptr));
  if (type == DType::i32) return body(static_cast<int32_t*>(nullptr));
  body(static_cast<uint8_t*>(nullptr));
}

// `to` and `spare` each have room for a row of floats in whole vectors.
template <class T>
void read(T* to, float* spare, const Tensor& t, i64 row) {
  const i64 count = t.cols(), stride = t.stride[t.dims - 1];
  const char* from = t.row(row);
  if (!is_float(t.type)) {
    return with_integer_type(t.type, [&](auto* tag) {
      for (i64 i = 0; i < count; ++i)
        to[i] = T(reinterpret_cast<const std::remove_pointer_t<decltype(tag)>*>(from)[i * stride]);
    });
  }
  if constexpr (std::is_same_v<T, float>) {
    if (stride <= 1) return rows::read_operand(to, t, row);
    with_type(t.type, [&](auto* tag) {
      using E = std::remove_pointer_t<decltype(tag)>;
      for (i64 i = 0; i < count; ++i)
        std::memcpy(reinterpret_cast<E*>(spare) + i, from + i * stride * sizeof(E), sizeof(E));
    });
    widen(to, spare, t.type, count);
  }
}

inline i64 to_integer(i64 x) { return x; }
// C++ leaves the conversion undefined out of range. This is what x86 gives there.
inline i64 to_integer(float x) { return std::abs(x) < 0x1p63f ? i64(x) : INT64_MIN; }

template <class T>
void write(const Tensor& t, i64 row, const T* from, float* spare) {
  const i64 count = t.cols(), stride = t.stride[t.dims - 1];
  char* to = t.row(row);
  if (!is_float(t.type)) {
    return with_integer_type(t.type, [&](auto* tag) {
      for (i64 i = 0; i < count; ++i) {
        reinterpret_cast<decltype(tag)>(to)[i * stride] =
            t.type == DType::boolean ? from[i] != 0 : to_integer(from[i]);
      }
    });
  }
  if constexpr (std::is_same_v<T, float>) {
    narrow(stride == 1 ? static_cast<void*>(to) : spare, t.type, from, count);
    const i64 size = size_of(t.type);
    for (i64 i = 0; stride != 1 && i < count; ++i)
      std::memcpy(to + i * stride * size, reinterpret_cast<char*>(spare) + i * size, size);
  }
}

// The functions that vectors of floats and single integers spell alike. Returns false for the rest.
template <class X, class Each>
HW_INLINE bool apply_common(Function function, X one, Each each) {
  const X zero{};
  switch (function) {
    case Function::maximum:  // A NaN on either side spreads.
      return each([](X a, X b, X) { return a != a ? a : a > b ? a : b; });
    case Function::minimum:
      return each([](X a, X b, X) { return a != a ? a : a < b ? a : b; });
    case Function::equal:
      return each([=](X a, X b, X) { return a == b ? one : zero; });
    case Function::not_equal:
      return each([=](X a, X b, X) { return a != b ? one : zero; });
    case Function::less:
      return each([=](X a, X b, X) { return a < b ? one : zero; });
    case Function::less_equal:
      return each([=](X a, X b, X) { return a <= b ? one : zero; });
    case Function::both:
      return each([=](X a, X b, X) { return a != zero ? (b != zero ? one : zero) : zero; });
    case Function::either:
      return each([=](X a, X b, X) { return a != zero ? one : b != zero ? one : zero; });
    case Function::where:
      return each([=](X a, X b, X c) { return a != zero ? b : c; });
    default:
      return function == Function::identity;
  }
}

inline void compute(i64* a, const i64* b, const i64* c, i64 count, Function function) {
  const auto each = [&](auto f) {
    for (i64 i = 0; i < count; ++i) a[i] = f(a[i], b[i], c[i]);
    return true;
  };
  if (apply_common(function, i64(1), each)) return;
  // In unsigned arithmetic, which wraps around as torch's does.
  each([function](i64 x, i64 y, i64) -> uint64_t {
    const uint64_t u = x, v = y;
    if (function == Function::add) return u + v;
    if (function == Function::subtract) return u - v;
    if (function == Function::multiply) return u * v;
    if (function == Function::abs) return x < 0 ? -u : u;
    if (function == Function::bit_and) return u & v;
    if (function == Function::bit_or) return u | v;
    // These two would trap.
    const uint64_t floor = y == 0 ? 0 : y == -1 ? -u : x / y - (x % y != 0 && (x < 0) != (y < 0));
    return function == Function::floor_divide ? floor : u - floor * v;
  });
}

// exp(x) - 1, which near zero the subtraction would cancel.
HW_INLINE V expm1(V x) {
  const V e = exp_negative(minus_abs(x));
  V series = (x * (1.0f / 720) + 1.0f / 120) * x + 1.0f / 24;
  series = ((series * x + 1.0f / 6) * x + 0.5f) * x * x + x;
  return minus_abs(x) > -0.25f ? series : (x < 0.0f ? e : 1 / e) - 1;
}

inline void compute(float* a, const float* b, const float* c, i64 count, Function function) {
  const auto each = [&](auto f) {
    for (i64 i = 0; i < count; i += kLanes) store(a + i, f(load(a + i), load(b + i), load(c + i)));
    return true;
  };
  // These are met on a few numbers for each token, so libm's exactness wins.
  const auto one_by_one = [&](auto f) { std::transform(a, a + count, b, a, f); };
  if (apply_common(function, splat(1), each)) return;
  switch (function) {
    case Function::add:
      return rows::combine(a, b, count, Arithmetic::add);
    case Function::subtract:
      return rows::combine(a, b, count, Arithmetic::subtract);
    case Function::multiply:
      return rows::combine(a, b, count, Arithmetic::multiply);
    case Function::divide:
      return rows::combine(a, b, count, Arithmetic::divide);
    case Function::abs:
      return rows::update(a, count, [](V x) { return -minus_abs(x); });
    case Function::expm1:
      return rows::update(a, count, [](V x) { return expm1(x); });
    case Function::remainder:
      return one_by_one([](float x, float y) {
        const float rest = std::fmod(x, y);
        return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
      });
    case Function::floor_divide:
      return one_by_one([](float x, float y) { return float(std::floor(double(x) / y)); });
    case Function::power:
      return one_by_one([](float x, float y) { return std::pow(x, y); });
    case Function::exp:
      return one_by_one([](float x, float) { return std::exp(x); });
    case Function::log:
      return one_by_one([](float x, float) { return std::log(x); });
    case Function::log1p:
      return one_by_one([](float x, float) { return std::log1p(x); });
    case Function::sqrt:
      return one_by_one([](float x, float) { return std::sqrt(x); });
    case Function::floor:
      return one_by_one([](float x, float) { return std::floor(x); });
    case Function::erf:
      return one_by_one([](float x, float) { return std::erf(x); });
    default:
      return one_by_one([](float x, float) { return softplus(x); });
  }
}

// Calls `body(row, buffers, padded, spare)`. There are three buffers, `padded` elements apart.
template <class T, class Body>
void each_row(const Tensor& t, Body body) {
  parallel_rows(t.rows(), t.cols(), [&](i64 first, i64 last) {
    const i64 padded = round_up(t.cols(), 16);
    float* spare = thread_scratch(padded * (1 + 3 * sizeof(T) / sizeof(float)));
    T* buffers = reinterpret_cast<T*>(spare + padded);
    std::fill_n(buffers, 3 * padded, T{});
    for (i64 row = first; row < last; ++row) body(row, buffers, padded, spare);
  });
}

template <class T>
void apply_as(const Tensor& out, const Operand* operands, i64 count, Function function) {
  each_row<T>(out, [&](i64 row, T* a, i64 padded, float* spare) {
    for (i64 i = 0; i < count; ++i) {
      const Operand& operand = operands[i];
      if (operand.tensor) {
        read(a + i * padded, spare, *operand.tensor, row);
      } else if constexpr (std::is_same_v<T, float>) {
        rows::fill(a + i * padded, float(operand.real), padded);
      } else {
        std::fill_n(a + i * padded, padded, operand.whole);
      }
    }
    compute(a, a + padded, a + 2 * padded, out.cols(), function);
    write(out, row, a, spare);
  });
}

inline void apply(const Tensor& out, const Operand* operands, i64 count, Function function,
                  bool integers) {
  (integers ? apply_as<i64> : apply_as<float>)(out, operands, count, function);
}

// Folds a row in half until one element is left, which keeps the error of a long sum small.
template <class T>
void reduce_as(const Tensor& out, const Tensor& x, Function function) {
  each_row<T>(x, [&](i64 row, T* a, i64 padded, float* spare) {
    read(a, spare, x, row);
    T* upper = a + padded;
    for (i64 count = x.cols(); count > 1;) {
      const i64 pairs = count / 2;
      const T middle = a[pairs];  // Where the count is odd, it has no partner.
      count -= pairs;
      std::copy_n(a + count, pairs, upper);
      compute(a, upper, upper, pairs, function);
      a[pairs] = middle;
    }
    write(out, row, a, spare);
  });
}

inline void reduce(const Tensor& out, const Tensor& x, Reduction reduction) {
  const Function function = reduction == Reduction::sum   ? Function::add
                            : reduction == Reduction::max ? Function::maximum
                                                          : Function::minimum;
  (is_float(out.type) ? reduce_as<float> : reduce_as<i64>)(out, x, function);
}

}  // namespace hw::HW_ISA::elementwise
