// Mixture of experts: choosing each token's, and running only those chosen.
#include <cmath>
#include <cstring>
#include <numeric>
#include <vector>

#include "isa.h"
#include "ops/packed.h"
#include "ops/registry.h"
#include "pool.h"

namespace hw {
namespace {

// A matrix in memory that is kept from call to call. Calls never run at the same time.
class Scratch {
 public:
  Tensor matrix(DType type, i64 rows, i64 cols) {
    const size_t bytes = rows * cols * size_of(type);
    if (bytes > memory_.size()) memory_.resize(bytes);
    return {memory_.data(), type, 2, {rows, cols}, {cols, 1}};
  }

 private:
  std::vector<char> memory_;
};

// Softmax, then each token's likeliest experts. Of equals, the lower id wins.
void route(const Tensor& weights, const Tensor& ids, const Tensor& logits, i64 renormalize) {
  check_floats(logits, "logits", {kAny, kAny});
  const i64 tokens = logits.shape[0], all = logits.cols(), chosen = weights.cols();
  check_float32(weights, "weights", {tokens, kAny});
  check_ints(ids, "ids", {tokens, chosen});
  require(chosen >= 1 && chosen <= all, "the experts chosen must number from 1 to all of them");
  static Scratch scratch;
  const Tensor scores = scratch.matrix(DType::f32, tokens, all);
  kernels().convert(scores, logits);
  const Ints out(ids, "ids", 2);
  parallel_rows(tokens, 16 * all, [&](i64 first, i64 last) {
    std::vector<i64> order(all);
    for (i64 t = first; t < last; ++t) {
      float* score = scores.at<float>(t);
      // NaN has no order, and sorting needs one.
      for (i64 e = 0; e < all; ++e) score[e] = std::isnan(score[e]) ? -INFINITY : score[e];
      std::iota(order.begin(), order.end(), 0);
      std::partial_sort(order.begin(), order.begin() + chosen, order.end(), [&](i64 a, i64 b) {
        return score[a] > score[b] || (score[a] == score[b] && a < b);
      });
      const auto weight = [&](i64 place) {
        return std::exp(score[order[place]] - score[order[0]]);
      };
      float total = 0;
      for (i64 i = 0; i < (renormalize ? chosen : all); ++i) total += weight(i);
      for (i64 i = 0; i < chosen; ++i) {
        *weights.at<float>(t, i) = weight(i) / total;
        out.set(t, i, order[i]);
      }
    }
  });
}
HW_OPERATOR(route);

Tensor expert_slice(const Tensor& s, i64 expert) {
  return {s.data + expert * s.stride[0] * size_of(s.type),
          s.type,
          3,
          {s.shape[1], s.shape[2], s.shape[3]},
          {s.stride[1], s.stride[2], s.stride[3]}};
}

struct RoutedTokens {
  std::vector<i64> tokens;
  std::vector<float> weights;
};

// Each local expert's tokens. `expert_map` maps an id to a local expert, or to -1 on another rank.
std::vector<RoutedTokens> tokens_by_expert(const Tensor& weights, const Ints& ids,
                                           const MaybeTensor& expert_map, i64 count) {
  std::vector<RoutedTokens> routed(count);
  for (i64 t = 0; t < ids.size(); ++t) {
    for (i64 i = 0; i < ids.cols(); ++i) {
      const i64 expert = expert_map ? Ints(*expert_map, "expert_map")(ids(t, i)) : ids(t, i);
      if (expert_map && expert < 0) continue;
      RoutedTokens& own = routed[in_range(expert, count, "expert")];
      require(own.tokens.empty() || own.tokens.back() != t, "a token chose an expert twice");
      own.tokens.push_back(t);
      own.weights.push_back(*weights.at<float>(t, i));
    }
  }
  return routed;
}

// out[t] = the weighted sum, over t's experts, of down @ (function(gate @ x) * (up @ x)).
// `ups` holds each expert's gate and then its up projection, each of `inner` outputs.
void experts(const Tensor& out, const Tensor& x, const Tensor& ups, i64 up_tag, const Tensor& downs,
             i64 down_tag, i64 inner, const Tensor& weights, const Tensor& ids,
             const MaybeTensor& expert_map, i64 function) {
  check_floats(x, "x", {kAny, kAny});
  check_floats_like(out, "out", x);
  const i64 tokens = x.shape[0], width = x.cols(), element = size_of(x.type);
  check_shape(ups, "ups", {kAny, kAny, kAny, kAny});
  check_shape(downs, "downs", {ups.shape[0], kAny, kAny, kAny});
  const Format& down_format = check_packed(expert_slice(downs, 0), down_tag, width, inner, x.type);
  const Format& up_format = check_packed(expert_slice(ups, 0), up_tag, 2 * inner, width, x.type);
  check_float32(weights, "weights", {tokens, kAny});
  check_ints(ids, "ids", {tokens, weights.cols()});
  in_range(function, i64(Activation::end), "activation");
  const std::vector<RoutedTokens> routed =
      tokens_by_expert(weights, Ints(ids, "ids", 2), expert_map, ups.shape[0]);
  if (tokens == 0) return;
  static Scratch inputs, doubled, hidden, outputs, totals;
  const Tensor total = totals.matrix(DType::f32, tokens, width);
  std::fill_n(total.at<float>(0), tokens * width, 0.0f);
  for (i64 expert = 0; expert < ups.shape[0]; ++expert) {
    const RoutedTokens& own = routed[expert];
    const i64 rows = own.tokens.size();
    if (rows == 0) continue;
    const Tensor in = inputs.matrix(x.type, rows, width);
    parallel_rows(rows, width, [&](i64 first, i64 last) {
      for (i64 r = first; r < last; ++r)
        std::memcpy(in.row(r), x.row(own.tokens[r]), width * element);
    });
    Tensor gate = doubled.matrix(DType::f32, rows, 2 * inner);
    up_format.linear({gate, in, expert_slice(ups, expert), {}});
    gate.shape[1] = inner;
    Tensor up = gate;
    up.data += inner * sizeof(float);
    const Tensor activated = hidden.matrix(x.type, rows, inner);
    kernels().activation(activated, gate, up, Activation(function));
    const Tensor result = outputs.matrix(DType::f32, rows, width);
    down_format.linear({result, activated, expert_slice(downs, expert), {}});
    kernels().add_scaled(total, result, own.tokens.data(), own.weights.data());
  }
  kernels().convert(out, total);
}
HW_OPERATOR(experts);

}  // namespace
}  // namespace hw
