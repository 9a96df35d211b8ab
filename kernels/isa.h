// What each instruction set's build provides. These functions trust their arguments: the
// operators in ops/ check them first.
#pragma once

#include "codebook.h"
#include "tensor.h"

namespace hw {

// A packed weight is [panels, steps, elements]. A panel holds this many of the weight's outputs,
// and a step holds a few inputs for each of them. Its Format says how many, and in what form.
constexpr i64 kPanel = 16;

constexpr i64 kMaxHeadSize = 576;  // That of latent attention's keys.

// Declares an enum, and its members' names as text for hw_describe.
#define HW_ENUM(Name, ...)                    \
  enum class Name : i64 { __VA_ARGS__, end }; \
  constexpr const char* k##Name##Members = #__VA_ARGS__

HW_ENUM(Activation, silu, gelu, gelu_tanh, quick_gelu, relu, relu2, tanh, sigmoid, cos, sin);
HW_ENUM(Arithmetic, add, subtract, multiply, divide);
HW_ENUM(Rule, delta, mamba2, mamba1);  // Of a Scan.

struct Linear {
  Tensor out, x, packed;
  MaybeTensor bias;
  // For quantized weights alone. The weight's input i is x[order[i]] * input_scales[i], where an
  // index that x lacks gives 0.
  MaybeTensor order = {}, input_scales = {};

  i64 inputs() const { return order ? order->cols() : x.cols(); }
};

// The inputs of a quantized weight come in groups of this many.
constexpr i64 kQuantGroup = 32;

// In two-level scales, this many groups share a float16 scale, and each has a multiplier of it.
constexpr i64 kTwoLevelGroups = 8;

// weight = (codes - the middle code) * scales * (multipliers - 128) * input_scales, as nearly as
// `bits` allow.
struct Rounding {
  Tensor codes;   // [outputs, inputs], one in each byte.
  Tensor scales;  // In float16: [outputs, groups], or [outputs, groups / kTwoLevelGroups].
  MaybeTensor multipliers;  // [outputs, groups], in bytes. Only two-level scales have them.
  Tensor weight;
  MaybeTensor input_scales;  // [inputs], in float32. They are given, not chosen here.
  i64 bits;
  bool paired;  // Each two groups take the larger of their scales. Only for 8 bits.
};

struct Norm {
  Tensor out, x;
  MaybeTensor residual_out, residual, weight, bias;
  float epsilon;
  bool center;  // Layer norm, as against RMS norm.
};

// What follows a token's codes in an 8-bit cache. See simd/attention/quantized_kv.h.
constexpr i64 kKvTrailerBytes = 20;

// Adds to a score what the query and the key each have for the distance between them, as MPNet and
// DeBERTa do. Query i and key j take column buckets[j - i + reach] of their rows. A distance beyond
// the reach counts as the reach.
struct RelativeBias {
  Tensor buckets;      // [2 * reach + 1], in int32.
  Tensor by_query;     // [tokens, heads, columns], in float32.
  MaybeTensor by_key;  // The same.
};

struct Attention {
  Tensor out, query;  // [tokens, heads, value size] and [tokens, heads, key size]
  // [blocks, KV heads, block size, width]. A token holds its key and then its value. If the width
  // is just the key size, as in latent attention, the value is the start of the key. A cache of
  // bytes is quantized. If that is latent, it holds the rest of the key first, and then the value.
  Tensor cache;
  Tensor query_starts;
  // Each request's number of keys. Or, with no block table, where its keys start in block 0.
  Tensor keys;
  MaybeTensor block_table;
  MaybeTensor slopes, sinks;  // [heads]
  float scale, soft_cap;
  i64 window;  // Keys that a query sees on each side, itself included. 0 means all.
  bool causal;
  // If causal, how many keys each token sees, where that may pass its own position: [tokens].
  MaybeTensor visible;
  // Only where the keys are the queries' own tokens, and each query head has a KV head.
  const RelativeBias* bias = nullptr;
  // In sparse attention, the positions that each token sees, in rising order: [tokens, count]. A
  // token with no more keys than that sees them all, and its row is not read.
  MaybeTensor chosen = std::nullopt;

  i64 requests() const { return query_starts.shape[0] - 1; }
  i64 queries(i64 r) const { return query_starts.index(r + 1) - query_starts.index(r); }
  i64 length(i64 r) const {
    return block_table ? keys.index(r) : keys.index(r + 1) - keys.index(r);
  }
};

// A gated unit's output is function(min(gate, limit)) * (clamp(up, -limit, limit) + offset).
struct Gating {
  Activation function;
  bool gated;  // If not, there is no `up`.
  float limit, offset;
  float sharpness;   // For SiLU alone: x * sigmoid(sharpness * x).
  bool limit_after;  // The limit is on the function's result, and not on the gate.
};

// The requests of a step, for a layer that keeps one state for each.
struct Sequences {
  Tensor starts;   // [requests + 1], among the step's tokens.
  Tensor lengths;  // [requests], with the tokens of earlier steps.
  Tensor blocks;   // [requests, columns]. The first says which of the layer's states is each one's.

  i64 size() const { return lengths.shape[0]; }
  i64 count(i64 r) const { return starts.index(r + 1) - starts.index(r); }
  // If not, its state holds rubbish, and counts as zeros.
  bool resumes(i64 r) const { return lengths.index(r) > count(r); }
  // If so, column i gets the state after i tokens, for each i short of them all. Drafts may then be
  // taken back.
  bool keeps_every_state(i64 r) const { return count(r) <= blocks.cols(); }
};

// A convolution along the tokens, of each channel by itself.
struct Convolution {
  Tensor out, x;  // [tokens, channels]
  Tensor weight;  // [taps, channels] in float32. The last tap is the token's own.
  MaybeTensor bias;
  Tensor state;  // [blocks, taps - 1, channels]: the latest inputs, with any strides.
  Sequences sequences;
  bool silu;
};

// A linear recurrence. Each head has a state S of [key size, value size], and for each token:
//   delta rule:  S = decay S + beta k (v - decay k S),  where q and k are first normalised
//   Mamba-2:     S = decay S + step k v
//   Mamba-1:     the same, with one head, a step for each column and a decay for each element
// The output is q S, plus skip v in Mamba. Mamba calls q, k and v by the letters C, B and x.
struct Scan {
  Rule rule;
  Tensor out, value;  // [tokens, heads, value size]
  Tensor query, key;  // [tokens, groups, key size]. Neighbouring heads share a group.
  // step = softplus(time + time_bias), and decay = exp(step * rate). For each head, with these
  // shapes, or in Mamba-1 for each column, with `rate` as [key size, value size].
  Tensor time;             // [tokens, heads]
  Tensor time_bias, rate;  // [heads], in float32.
  // For the delta rule, the logit of beta: [tokens, heads]. For Mamba, skip, shaped as time_bias.
  Tensor extra;
  Tensor state;  // [blocks, heads, key size * value size] in float32. See simd/scan.h.
  Sequences sequences;
  float beta_scale;  // With 2, the delta rule's update can turn the state's sign.
};

// The functions of `elementwise`. Each reads as many operands as it needs.
HW_ENUM(Function, add, subtract, multiply, maximum, minimum, remainder, floor_divide, equal,
        not_equal, less, less_equal, both, either, where, identity, abs,
        // These two have only an integer form.
        bit_and, bit_or,
        // The rest have no integer form.
        divide, power, exp, expm1, log, log1p, sqrt, floor, erf, softplus);

// A tensor with any strides, or a number that stands for a tensor full of it.
struct Operand {
  MaybeTensor tensor;
  double real;
  i64 whole;
};

HW_ENUM(Reduction, sum, max, min);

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
  bool mask;     // Whether to set the excluded logits to -inf.
  uint64_t key;  // Of the random numbers.
};

// One token's scores for a request's keys: the sum over heads of weights * relu(query @ key).
struct Indexing {
  Tensor query, weights;  // [heads, size] and [heads]
  Tensor cache, blocks;   // [blocks, block size, size], and the request's row of the block table.
};

struct Kernels {
  void (*attention)(const Attention&);
  void (*score_keys)(float* scores, const Indexing&, i64 first_key, i64 count);
  void (*quantize_kv)(char* to, const Tensor& key, const Tensor& value, i64 row);
  void (*norm)(const Norm&);
  void (*rotary)(const Tensor& out, const Tensor& x, const Tensor& positions, const Tensor& table,
                 const MaybeTensor& axes, bool neox);
  void (*rotate_halves)(const Tensor& out, const Tensor& x, const Tensor& cos, const Tensor& sin);
  void (*activation)(const Tensor& out, const Tensor& x, const MaybeTensor& gated, Activation);
  void (*arithmetic)(const Tensor& out, const Tensor& a, const MaybeTensor& b, float scalar,
                     Arithmetic);
  void (*convert)(const Tensor& out, const Tensor& x);
  void (*sum)(const Tensor& out, const Tensor* parts, i64 count);
  void (*multiply_by_index)(const Tensor& out, const Tensor& x, const Tensor& weights,
                            const Tensor& indices, float scale, bool add);
  // out[t] = the sum over i of weights[t, i] * x[rows[t, i]], leaving out negative rows.
  void (*weighted_sum)(const Tensor& out, const Tensor& x, const i64* rows, const Tensor& weights);
  // x is [gate, up] in each row, or only the gate.
  void (*gate)(const Tensor& out, const Tensor& x, const Gating&);
  void (*convolve)(const Convolution&);
  void (*scan)(const Scan&);
  void (*elementwise)(const Tensor& out, const Operand* operands, i64 count, Function,
                      bool integers);
  void (*reduce)(const Tensor& out, const Tensor& x, Reduction);
  i64 (*draw)(const Draw&);
  uint32_t (*read_memory)(const char* data, i64 bytes, i64 streams);
  void (*quantize)(const Rounding&);
  void (*add_column_squares)(const Tensor& sums, const Tensor& weight);
};

// How a quantized format lays out a step, which is called a record. First come some 16-bit words
// for each output, and then some groups of 32 inputs. A group is its codes, and then some bytes for
// each output. What the words and the bytes say about the scales is the format's own affair.
//
// Codes of b bits take b lines, each with four bytes for each output. Read line after line, byte i
// of an output holds its inputs i, i + 4, i + 8 and so on, from the lowest bit up. Where
// `lane_bytes` is 2, a line has two inputs of 8 bits instead.
struct Coding {
  int bits, groups, words, bytes, lane_bytes;

  constexpr i64 word_bytes() const { return words * 2 * kPanel; }
  constexpr i64 code_bytes() const { return bits * 4 * kPanel; }
  constexpr i64 group_bytes() const { return code_bytes() + bytes * kPanel; }
  constexpr i64 record_bytes() const { return word_bytes() + groups * group_bytes(); }
};

// One way to store weights. Each has a file in simd/formats/ and a row in simd/products.cpp. The
// number of that row is the format's tag, which every operator on packed weights is given.
struct Format {
  const char* name;
  DType type;  // Of the packed tensor.
  i64 step_inputs, step_elements;
  bool (*takes)(DType x);  // Whether it multiplies inputs of that type.
  void (*linear)(const Linear&);
  // Null if it is quantized. Returns false if the panel needs a longer header than `packed` has
  // room for.
  bool (*pack_panel)(const Tensor& packed, const Tensor& weight, i64 panel);
  void (*unpack_row)(char* to, DType type, i64 inputs, const Tensor& packed, i64 row);
  // Null unless each panel starts with a header, whose size depends on the weight's values. Gives
  // the steps that this panel's header needs. Such a format takes only whole steps of inputs.
  i64 (*header_steps)(const Tensor& weight, i64 panel) = nullptr;
  Coding coding = {};  // All zeros unless it is quantized.
  Codebook* codebook = nullptr;
};

// The matrix products are apart from the other kernels, because they alone gain from the
// dot-product extensions.
struct Products {
  const Format* formats;
  i64 format_count;
  double (*multiply_add)(DType type, i64 rounds);  // Returns the FLOPs that it did.
  bool (*dotted_attention)(const Attention&);      // If it returns false, use Kernels::attention.
  bool (*vectors_match_tiles)();                   // Null but on AMX. See simd/formats/amx_order.h.
};

struct Isa {
  const char* name;
  const Kernels* table;
  const Products* products;
  bool runs, needs_trial;
};

// Throws unless this processor runs it.
const Isa& find_isa(const char* name);
void select_isa(const char* name);

// Those of the selected instruction set. At first that is the best which needs no trial.
const Kernels& kernels();
const Products& products();

// Names, best first, separated by spaces.
const char* supported_isas();
const char* known_isas();
const char* isas_needing_trial();

}  // namespace hw
