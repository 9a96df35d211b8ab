// What each instruction set's build provides. These functions trust their arguments: the
// operators in ops/ check them first.
#pragma once

#include "tensor.h"

namespace hw {

// A packed weight is [panels, steps, elements]. A panel holds this many of the weight's outputs,
// and a step holds a few inputs for each of them. Its Format says how many, and in what form.
constexpr i64 kPanel = 16;

constexpr i64 kMaxHeadSize = 512;

enum class Activation : i64 {
  silu,
  gelu,
  gelu_tanh,
  quick_gelu,
  relu,
  relu2,
  tanh,
  sigmoid,
  cos,
  sin,
  end
};
enum class Arithmetic : i64 { add, subtract, multiply, divide, end };

struct Linear {
  Tensor out, x, packed;
  MaybeTensor bias;
};

struct Norm {
  Tensor out, x;
  MaybeTensor residual_out, residual, weight, bias;
  float epsilon;
  bool center;  // Layer norm, as against RMS norm.
};

struct Attention {
  Tensor out, query;  // [tokens, heads, head size]
  Tensor cache;       // [blocks, KV heads, block size, 2 * head size]: a token's key, then value.
  Tensor query_starts;
  // Each request's number of keys. Or, with no block table, where its keys start in block 0.
  Tensor keys;
  MaybeTensor block_table;
  MaybeTensor slopes, sinks;  // [heads]
  float scale, soft_cap;
  i64 window;  // Keys that a query sees on each side, itself included. 0 means all.
  bool causal;

  i64 requests() const { return query_starts.shape[0] - 1; }
  i64 queries(i64 r) const { return query_starts.index(r + 1) - query_starts.index(r); }
  i64 length(i64 r) const {
    return block_table ? keys.index(r) : keys.index(r + 1) - keys.index(r);
  }
};

// One row of logits, and how to draw from it.
struct Draw {
  // Drawn in place of a token: every logit is -inf, or one is NaN or +inf.
  static constexpr i64 kAllBanned = -1, kNotFinite = -2;

  char* logits;
  DType type;
  i64 size;
  bool greedy;
  float temperature;
  i64 top_k;
  float top_p;
  bool mask;       // Whether to set the excluded logits to -inf.
  double uniform;  // In [0, 1).
};

struct Kernels {
  void (*attention)(const Attention&);
  void (*norm)(const Norm&);
  void (*rotary)(const Tensor& out, const Tensor& x, const Tensor& positions, const Tensor& table,
                 bool neox);
  void (*rotate_halves)(const Tensor& out, const Tensor& x, const Tensor& cos, const Tensor& sin);
  void (*activation)(const Tensor& out, const Tensor& x, const MaybeTensor& gated, Activation);
  void (*arithmetic)(const Tensor& out, const Tensor& a, const MaybeTensor& b, float scalar,
                     Arithmetic);
  void (*convert)(const Tensor& out, const Tensor& x);
  void (*sum)(const Tensor& out, const Tensor* parts, i64 count);
  void (*multiply_by_index)(const Tensor& out, const Tensor& x, const Tensor& weights,
                            const Tensor& indices, float scale, bool add);
  // out[rows[i]] += factors[i] * x[i], where `out` is float32.
  void (*add_scaled)(const Tensor& out, const Tensor& x, const i64* rows, const float* factors);
  i64 (*draw)(const Draw&);
  uint32_t (*read_memory)(const char* data, i64 bytes, i64 streams);
};

// Weights that a checkpoint has already quantized: each is (code - zero) * scale.
struct Quantized {
  Tensor codes;       // [outputs, inputs], one in each byte.
  Tensor scales;      // [outputs, groups], in float32. A group is a whole number of steps.
  MaybeTensor zeros;  // [outputs, groups], in bytes. Without them, the zero is the middle code.
};

// One way to store weights. Each has a file in simd/formats/ and a row in simd/products.cpp. The
// number of that row is the format's tag, which every operator on packed weights is given.
struct Format {
  const char* name;
  DType type;  // Of the packed tensor.
  i64 step_inputs, step_elements;
  bool (*takes)(DType x);  // Whether it multiplies inputs of that type.
  void (*linear)(const Linear&);
  void (*pack_panel)(const Tensor& packed, const Tensor& weight, i64 panel);
  void (*pack_quantized_panel)(const Tensor& packed, const Quantized&, i64 panel);  // May be null.
  void (*unpack_row)(char* to, DType type, i64 inputs, const Tensor& packed, i64 row);
};

// The matrix products are apart from the other kernels, because they alone gain from the
// dot-product extensions.
struct Products {
  const Format* formats;
  i64 format_count;
  double (*multiply_add)(DType type, i64 rounds);  // Returns the FLOPs that it did.
};

const Kernels& kernels();
const Products& products();
const char* supported_isas();
const char* known_isas();
void select_isa(const char* name);

}  // namespace hw
