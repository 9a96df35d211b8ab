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

// Quantized weights are bytes: [panels, groups, record]. A record holds a group of inputs for each
// of a panel's columns, and a weight is (code - zero) * scale. In order:
//  - codes, in lines of four inputs for each column. At 4 bits, a byte holds input i in its low
//    half and input i + 16 in its high half.
//  - a float16 scale for each column.
//  - at 4 bits, a byte for each column: its zero, in sixteenths. At 8 bits, the zero is 128.
constexpr i64 kQuantGroup = 32;
constexpr float kZeroSteps = 16;
constexpr i64 code_bytes(int bits) { return kPanel * kQuantGroup * bits / 8; }
constexpr i64 record_bytes(int bits) { return code_bytes(bits) + kPanel * (bits == 4 ? 3 : 2); }
inline int bits_of(const Tensor& packed) { return packed.cols() == record_bytes(4) ? 4 : 8; }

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

// Apart, because they alone gain from the dot-product extensions.
struct Products {
  void (*linear)(const Linear&);
  void (*quantize_panel)(const Tensor& packed, const Tensor& weight, i64 panel);
  void (*restore_row)(char* to, DType type, i64 inputs, const Tensor& packed, i64 row);
  double (*multiply_add)(DType type, i64 rounds);  // Returns the FLOPs that it did.
};

const Kernels& kernels();
const Products& products();
const char* supported_isas();
void select_isa(const char* name);

}  // namespace hw
