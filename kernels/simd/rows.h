// Row-wise kernels. Each widens a row to floats in L1, works there and narrows the result, so
// that one body serves every mix of types and every length.
#pragma once

#include "simd/math.h"

namespace hw::HW_ISA::rows {

// Calls `body(row, a, b)` for each row of `t`, with two buffers that each hold a row.
template <class Body>
void each_row(const Tensor& t, Body body) {
  parallel_rows(t.rows(), t.cols(), [&](i64 first, i64 last) {
    const i64 padded = round_up(t.cols(), 16);
    float* buffers = thread_scratch(2 * padded);
    for (i64 r = first; r < last; ++r) body(r, buffers, buffers + padded);
  });
}

// The same, for a body that treats each column alone and costs `passes` passes over its row. It is
// called as `body(row, columns, a, b)`, where `columns(tensor)` gives the part to work on. Rows are
// cut only if they are so few and so long that it makes work for several more threads.
template <class Body>
void each_part(const Tensor& t, i64 passes, Body body) {
  const i64 most =
      std::min(thread_count() / std::max<i64>(t.rows(), 1), passes * t.cols() / kGrain);
  if (most < 4) {
    const auto all = [](const Tensor& whole) -> const Tensor& { return whole; };
    return each_row(t, [&](i64 row, float* a, float* b) { body(row, all, a, b); });
  }
  const i64 step = round_up(ceil_div(t.cols(), most), 32), parts = ceil_div(t.cols(), step);
  parallel_for(t.rows() * parts, [&](i64 task) {
    const i64 first = task % parts * step, count = std::min(step, t.cols() - first);
    const auto some = [&](const Tensor& whole) {
      return whole.slice(whole.dims - 1, first, count);
    };
    float* buffers = thread_scratch(2 * step);
    body(task / parts, some, buffers, buffers + step);
  });
}

inline void read(float* to, const Tensor& t, i64 row) { widen(to, t.row(row), t.type, t.cols()); }
inline void write(const Tensor& t, i64 row, float* from) {
  narrow(t.row(row), t.type, from, t.cols());
}

// Whether its rows can be worked on where they lie.
inline bool is_whole_vectors(const Tensor& t) {
  return t.type == DType::f32 && t.cols() % kLanes == 0;
}

// A row as floats: itself, or else a copy in `spare`.
inline const float* floats_of(float* spare, const Tensor& t, i64 row) {
  if (is_whole_vectors(t)) return reinterpret_cast<const float*>(t.row(row));
  read(spare, t, row);
  return spare;
}

template <class Function>
HW_INLINE void update(float* a, i64 count, Function f) {
  for (i64 i = 0; i < count; i += kLanes) store(a + i, f(load(a + i)));
}

template <class Function>
HW_INLINE void update(float* a, const float* b, i64 count, Function f) {
  for (i64 i = 0; i < count; i += kLanes) store(a + i, f(load(a + i), load(b + i)));
}

inline void combine(float* a, const float* b, i64 count, Arithmetic operation) {
  switch (operation) {
    case Arithmetic::add:
      return update(a, b, count, [](V x, V y) { return x + y; });
    case Arithmetic::subtract:
      return update(a, b, count, [](V x, V y) { return x - y; });
    case Arithmetic::multiply:
      return update(a, b, count, [](V x, V y) { return x * y; });
    default:
      return update(a, b, count, [](V x, V y) { return x / y; });
  }
}

inline void combine(float* a, float* spare, const Tensor& t, i64 row, Arithmetic operation) {
  combine(a, floats_of(spare, t, row), t.cols(), operation);
}

inline void sum(const Tensor& out, const Tensor* parts, i64 count) {
  each_row(out, [&](i64 row, float* total, float* spare) {
    read(total, parts[0], row);
    for (i64 i = 1; i < count; ++i) combine(total, spare, parts[i], row, Arithmetic::add);
    write(out, row, total);
  });
}

// What a kernel of its own would have stored for `v`, in a tensor of type T.
template <class T>
HW_INLINE V as_stored(V v) {
  if constexpr (std::is_same_v<T, BF16> && !kHasDot) {
    const U nearest_even = (U(v) + 0x7fff + (U(v) >> 16 & 1)) & 0xffff0000;
    return v == v ? V(nearest_even) : V(splat_bits(0x7fc00000));
  }
  T stored[kLanes];
  store(stored, v);
  asm("" : "+m"(stored));  // Or a float32 product would be fused into the sum that follows.
  return load(stored);
}

// The usual norm, in two passes and with the bits of the general one. When one token is decoded,
// every other thread waits for it.
template <class T>
void rms_norm_of_one_type(const Norm& n, i64 row) {
  const auto start = [&](const Tensor& t) { return reinterpret_cast<T*>(t.row(row)); };
  const T *x = start(n.x), *weight = n.weight->at<T>(0);
  T *out = start(n.out), *total = n.residual ? start(*n.residual_out) : nullptr;
  const T* residual = total ? start(*n.residual) : nullptr;
  const i64 count = n.x.cols();
  V squares{};
  for (i64 i = 0; i < count; i += kLanes) {
    prefetch(uintptr_t(weight + i)), prefetch(uintptr_t(out + i));
    if (total) store(total + i, load(x + i) + load(residual + i));
    const V v = load((total ? total : x) + i);
    squares = fused(squares, v, v);
  }
  const float scale = 1 / std::sqrt(sum_of(squares) / count + n.epsilon);
  if (total) x = total;
  for (i64 i = 0; i < count; i += kLanes) store(out + i, load(x + i) * scale * load(weight + i));
}

inline void norm(const Norm& n) {
  const i64 count = n.x.cols();
  const auto alike = [&](const MaybeTensor& t) { return !t || t->type == n.x.type; };
  if (n.weight && !n.bias && !n.center && count % kLanes == 0 && alike(n.out) && alike(n.weight) &&
      alike(n.residual) && alike(n.residual_out)) {
    return parallel_rows(n.x.rows(), count, [&](i64 first, i64 last) {
      with_type(n.x.type, [&](auto* tag) {
        for (i64 r = first; r < last; ++r)
          rms_norm_of_one_type<std::remove_pointer_t<decltype(tag)>>(n, r);
      });
    });
  }
  each_row(n.x, [&](i64 row, float* x, float* spare) {
    read(x, n.x, row);
    if (n.residual) {
      combine(x, spare, *n.residual, row, Arithmetic::add);
      write(*n.residual_out, row, x);
      // As it was stored, so that this gives the bits of a sum and then a norm.
      if (n.residual_out->type != DType::f32) read(x, *n.residual_out, row);
    }
    if (n.center) {
      V sum{};
      for (i64 i = 0; i < count; i += kLanes) sum += load(x + i);
      update(x, count, [mean = sum_of(sum) / count](V v) { return v - mean; });
      std::fill(x + count, x + round_up(count, kLanes), 0.0f);
    }
    V squares{};
    for (i64 i = 0; i < count; i += kLanes) squares = fused(squares, load(x + i), load(x + i));
    const float scale = 1 / std::sqrt(sum_of(squares) / count + n.epsilon);
    update(x, count, [scale](V v) { return v * scale; });
    if (n.weight) combine(x, spare, *n.weight, 0, Arithmetic::multiply);
    if (n.bias) combine(x, spare, *n.bias, 0, Arithmetic::add);
    write(n.out, row, x);
  });
}

// Turns each pair (x[i], x[half + i]) in place.
HW_INLINE void turn_halves(float* x, const float* cos, const float* sin, i64 half) {
  for (i64 i = 0; i < half; i += kLanes) {
    const i64 n = half - i;
    const V a = load(x + i, n), b = load(x + half + i, n);
    store(x + i, a * load(cos + i, n) - b * load(sin + i, n), n);
    store(x + half + i, b * load(cos + i, n) + a * load(sin + i, n), n);
  }
}

inline void rotary(const Tensor& out, const Tensor& x, const Tensor& positions, const Tensor& table,
                   const MaybeTensor& axes, bool neox) {
  const i64 heads = x.shape[1], half = table.cols() / 2, padded = round_up(x.cols(), 16);
  parallel_rows(x.shape[0], heads * x.cols(), [&](i64 first, i64 last) {
    float *head = thread_scratch(2 * padded), *cos = head + padded, *sin = cos + half;
    for (i64 token = first; token < last; ++token) {
      read(cos, table, positions.index(0, token));
      for (i64 axis = 1; axis < positions.shape[0]; ++axis) {
        read(head, table, positions.index(axis, token));
        for (i64 i = 0; i < half; ++i) {
          if (axes->index(i) == axis) cos[i] = head[i], sin[i] = head[half + i];
        }
      }
      for (i64 h = 0; h < heads; ++h) {
        read(head, x, token * heads + h);
        if (neox) turn_halves(head, cos, sin, half);
        for (i64 i = 0; !neox && i < half; ++i) {
          const float a = head[2 * i], b = head[2 * i + 1];
          head[2 * i] = a * cos[i] - b * sin[i];
          head[2 * i + 1] = b * cos[i] + a * sin[i];
        }
        write(out, token * heads + h, head);
      }
    }
  });
}

// It has the bits of the six operators that it replaces, so that replay equals an eager pass.
inline void rotate_halves(const Tensor& out, const Tensor& x, const Tensor& cos,
                          const Tensor& sin) {
  const i64 heads = x.shape[1], half = x.cols() / 2, padded = round_up(x.cols(), 16);
  with_type(x.type, [&](auto* tag) {
    using T = std::remove_pointer_t<decltype(tag)>;
    parallel_rows(x.shape[0], heads * x.cols(), [&](i64 first, i64 last) {
      float* angles = thread_scratch(2 * padded);
      for (i64 token = first; token < last; ++token) {
        read(angles, cos, token);
        read(angles + padded, sin, token);
        for (i64 h = 0; h < heads; ++h) {
          const T* from = x.at<T>(token, h);
          T* to = out.at<T>(token, h);
          for (i64 i = 0, n = half; n > 0; i += kLanes, n -= kLanes) {
            const V a = load(from + i, n), b = load(from + half + i, n);
            const auto times = [&](V v, i64 at) {
              return as_stored<T>(v * load(angles + at + i, n));
            };
            store(to + i, times(a, 0) - times(b, padded), n);
            store(to + half + i, times(b, half) + times(a, padded + half), n);
          }
        }
      }
    });
  });
}

// Only floats may be given a cosine or a sine.
template <class T>
void activate(T* to, const T* from, i64 count, Activation function) {
  const auto apply = [&](auto f) {
    for (i64 i = 0; i < count; i += kLanes) store(to + i, f(load(from + i)));
  };
  switch (function) {
    case Activation::silu:
      return apply([](V x) { return x * sigmoid(x); });
    case Activation::gelu:
      return apply([](V x) { return x * normal_cdf(x); });
    case Activation::gelu_tanh:  // (1 + tanh(u)) / 2 is sigmoid(2u), and this is 2 * sqrt(2 / pi).
      return apply([](V x) { return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x)); });
    case Activation::quick_gelu:
      return apply([](V x) { return x * sigmoid(1.702f * x); });
    case Activation::relu:
      return apply([](V x) { return max(V{}, x); });
    case Activation::relu2:
      return apply([](V x) { return max(V{}, x) * max(V{}, x); });
    case Activation::tanh:
      return apply([](V x) { return tanh(x); });
    case Activation::sigmoid:
      return apply([](V x) { return sigmoid(x); });
    default:
      // Rotary angles reach millions of radians and come once a step, so libm's exactness wins.
      if constexpr (std::is_same_v<T, float>) {
        for (i64 i = 0; i < count; ++i)
          to[i] = function == Activation::cos ? std::cos(from[i]) : std::sin(from[i]);
      }
  }
}

inline void activation(const Tensor& out, const Tensor& x, const MaybeTensor& gated,
                       Activation function) {
  each_part(x, 4, [&](i64 row, auto columns, float* a, float* spare) {
    const Tensor &part = columns(out), &given = columns(x);
    if (part.type == DType::bf16 && given.type == DType::bf16 && part.cols() % kLanes == 0 &&
        !gated && function < Activation::cos) {
      return activate(reinterpret_cast<BF16*>(part.row(row)),
                      reinterpret_cast<const BF16*>(given.row(row)), part.cols(), function);
    }
    const bool direct = is_whole_vectors(part) && !gated;
    float* to = direct ? reinterpret_cast<float*>(part.row(row)) : a;
    activate<float>(to, floats_of(a, given, row), given.cols(), function);
    if (gated) combine(a, spare, columns(*gated), row, Arithmetic::multiply);
    if (!direct) write(part, row, a);
  });
}

inline void gate(const Tensor& out, const Tensor& x, const Gating& g) {
  const i64 count = out.cols();
  const auto below_limit = [limit = splat(g.limit)](V v) { return v > limit ? limit : v; };
  each_row(out, [&](i64 row, float* a, float* up) {
    widen(a, x.row(row), x.type, count);
    if (!g.limit_after) update(a, count, below_limit);
    if (g.function == Activation::silu) {
      update(a, count, [&](V v) { return v * sigmoid(g.sharpness * v); });
    } else {
      activate(a, a, count, g.function);
    }
    if (g.limit_after) update(a, count, below_limit);
    if (g.gated) {
      widen(up, x.row(row) + count * size_of(x.type), x.type, count);
      update(a, up, count, [&](V v, V u) { return v * (g.offset - below_limit(-below_limit(u))); });
    }
    write(out, row, a);
  });
}

inline void fill(float* to, float value, i64 count) {
  for (i64 i = 0; i < count; i += kLanes) store(to + i, splat(value));
}

inline void read_operand(float* to, const Tensor& t, i64 row) {
  if (t.stride[t.dims - 1] != 0) return read(to, t, row);
  widen(to, t.row(row), t.type, 1);
  fill(to, to[0], t.cols());
}

inline void arithmetic(const Tensor& out, const Tensor& a, const MaybeTensor& b, float scalar,
                       Arithmetic operation) {
  each_row(a, [&](i64 row, float* x, float* y) {
    read_operand(x, a, row);
    b ? read_operand(y, *b, row) : fill(y, scalar, a.cols());
    combine(x, y, a.cols(), operation);
    write(out, row, x);
  });
}

inline void convert(const Tensor& out, const Tensor& x) {
  each_row(x, [&](i64 row, float* a, float*) {
    read(a, x, row);
    write(out, row, a);
  });
}

}  // namespace hw::HW_ISA::rows
