// Layers that carry a state from token to token. isa.h describes their arguments.
#include "isa.h"
#include "ops/check.h"
#include "ops/registry.h"

namespace hw {
namespace {

Sequences check_sequences(const Tensor& starts, const Tensor& lengths, const Tensor& blocks,
                          i64 tokens, const Tensor& state) {
  check_ints(lengths, "lengths", {kAny});
  check_starts(starts, "starts", lengths.shape[0], tokens);
  check_ints(blocks, "blocks", {lengths.shape[0], kAny});
  require(blocks.cols() > 0, "blocks has no columns");
  for (i64 r = 0; r < lengths.shape[0]; ++r) {
    for (i64 c = 0; c < blocks.cols(); ++c) in_range(blocks.index(r, c), state.shape[0], "block");
  }
  return {starts, lengths, blocks};
}

void convolve(const Tensor& out, const Tensor& x, const Tensor& weight, const MaybeTensor& bias,
              const Tensor& state, const Tensor& starts, const Tensor& lengths,
              const Tensor& blocks, i64 silu) {
  check_floats(x, "x", {kAny, kAny});
  check_floats_like(out, "out", x);
  check_float32(weight, "weight", {kAny, x.cols()});
  require(weight.shape[0] > 0, "the weight has no taps");
  if (bias) check_floats(*bias, "bias", {x.cols()});
  check_shape(state, "state", {kAny, weight.shape[0] - 1, x.cols()});
  require(state.type == x.type || state.type == DType::f32, "the state must hold x exactly");
  const Sequences sequences = check_sequences(starts, lengths, blocks, x.shape[0], state);
  kernels().convolve({out, x, weight, bias, state, sequences, silu != 0});
}
HW_OPERATOR(convolve);

void scan(const Tensor& out, i64 rule_number, const Tensor& query, const Tensor& key,
          const Tensor& value, const Tensor& time, const Tensor& time_bias, const Tensor& rate,
          const Tensor& extra, const Tensor& state, const Tensor& starts, const Tensor& lengths,
          const Tensor& blocks, double beta_scale) {
  const auto rule = Rule(in_range(rule_number, i64(Rule::end), "rule"));
  const bool by_column = rule == Rule::mamba1;
  check_floats(value, "value", {kAny, by_column ? 1 : kAny, kAny});
  check_floats_like(out, "out", value);
  const i64 tokens = value.shape[0], heads = value.shape[1],
            steps = by_column ? value.cols() : heads;
  check_floats(key, "key", {tokens, kAny, kAny});
  check_floats_like(query, "query", key);
  require(heads > 0 && key.cols() > 0 && value.cols() > 0, "the state is empty");
  require(key.shape[1] > 0 && heads % key.shape[1] == 0, "the groups must divide the heads");
  check_floats(time, "time", {tokens, steps});
  check_float32(time_bias, "time_bias", {steps});
  by_column ? check_float32(rate, "rate", {key.cols(), steps})
            : check_float32(rate, "rate", {steps});
  rule == Rule::delta ? check_floats(extra, "beta", {tokens, heads})
                      : check_float32(extra, "skip", {steps});
  check_float32(state, "state", {kAny, heads, key.cols() * value.cols()});
  const Sequences sequences = check_sequences(starts, lengths, blocks, tokens, state);
  kernels().scan({rule, out, value, query, key, time, time_bias, rate, extra, state, sequences,
                  float(beta_scale)});
}
HW_OPERATOR(scan);

}  // namespace
}  // namespace hw
