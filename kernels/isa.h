// What each instruction set's build provides. These functions trust their arguments: the
// operators in ops/ check them first.
#pragma once

#include "tensor.h"

namespace hw {

// Packed weights are panels of this many output columns: [panels, steps, kPanel * group].
// A step holds `group` inputs for each column. bfloat16 comes in pairs, which is what the
// dot-product instructions take, and what a shift and a mask widen without any shuffle.
constexpr i64 kPanel = 16;
constexpr i64 group_of(DType type) { return type == DType::bf16 ? 2 : 1; }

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
  void (*linear)(const Tensor& out, const Tensor& x, const Tensor& packed, const MaybeTensor& bias);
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
  i64 (*draw)(const Draw&);
  uint32_t (*read_memory)(const char* data, i64 bytes, i64 streams);
  double (*multiply_add)(DType type, i64 rounds);  // Returns the FLOPs that it did.
};

const Kernels& kernels();
const char* supported_isas();
void select_isa(const char* name);

}  // namespace hw
