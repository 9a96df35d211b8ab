// Chooses each token's experts, and their weights.
#include <cmath>
#include <numeric>
#include <vector>

#include "isa.h"
#include "ops/check.h"
#include "ops/registry.h"
#include "ops/scratch.h"
#include "ops/top.h"
#include "pool.h"

namespace hw {
namespace {

void softmax(float* row, i64 count) {
  const float top = *std::max_element(row, row + count);
  float total = 0;
  for (i64 i = 0; i < count; ++i) total += row[i] = std::exp(row[i] - top);
  for (i64 i = 0; i < count; ++i) row[i] /= total;
}

void to_scores(float* logits, i64 count, bool sigmoid) {
  if (!sigmoid) return softmax(logits, count);
  for (i64 i = 0; i < count; ++i) logits[i] = 1 / (1 + std::exp(-logits[i]));
}

// Takes every expert outside the `kept` best groups out of the running. A group counts as the sum
// of its `leaders` best experts.
void keep_best_groups(std::vector<float>& merit, i64 groups, i64 kept, i64 leaders) {
  const i64 size = merit.size() / groups;
  std::vector<float> totals(groups);
  std::vector<i64> order;
  for (i64 g = 0; g < groups; ++g) {
    const float* group = &merit[g * size];
    put_highest_first(order, group, size, std::min(leaders, size));
    for (i64 i = 0; i < std::min(leaders, size); ++i) totals[g] += group[order[i]];
  }
  put_highest_first(order, totals.data(), groups, kept);
  for (i64 i = kept; i < groups; ++i) std::fill_n(&merit[order[i] * size], size, -INFINITY);
}

// The scores are the softmax or the sigmoid of the logits. Experts are chosen by score plus `bias`,
// within the best `kept_groups` of `groups`, and weighted by score alone.
void route(const Tensor& weights, const Tensor& ids, const Tensor& logits, const MaybeTensor& bias,
           i64 sigmoid, i64 groups, i64 kept_groups, i64 renormalize, double scale) {
  check_floats(logits, "logits", {kAny, kAny});
  const i64 tokens = logits.shape[0], all = logits.cols(), chosen = weights.cols();
  check_float32(weights, "weights", {tokens, kAny});
  check_ints(ids, "ids", {tokens, chosen});
  if (bias) check_float32(*bias, "bias", {all});
  require(kept_groups >= 1 && kept_groups <= groups && all % groups == 0,
          "the groups must divide the experts, and at least one must be kept");
  require(chosen >= 1 && chosen <= all / groups * kept_groups,
          "the experts chosen must number from 1 to all of them");
  static ScratchMatrix scratch;
  const Tensor scores = scratch.get(DType::f32, tokens, all);
  kernels().convert(scores, logits);
  const Ints out(ids, "ids", 2);
  // Otherwise the scores of the chosen experts are enough, and most are never computed.
  const bool scores_all = bias || !(sigmoid || renormalize);
  parallel_rows(tokens, 16 * all, [&](i64 first, i64 last) {
    thread_local std::vector<i64> order;
    thread_local std::vector<float> merit;
    merit.resize(all);
    for (i64 t = first; t < last; ++t) {
      float* score = scores.at<float>(t);
      std::copy_n(score, all, merit.begin());
      if (scores_all) to_scores(score, all, sigmoid);
      // With no bias the logits give the order, as they stay apart where the scores saturate.
      for (i64 e = 0; bias && e < all; ++e) merit[e] = score[e] + *bias->at<float>(e);
      if (kept_groups < groups) keep_best_groups(merit, groups, kept_groups, bias ? 2 : 1);
      put_highest_first(order, merit.data(), all, chosen);
      float* const own = weights.at<float>(t);
      for (i64 i = 0; i < chosen; ++i) own[i] = score[order[i]], out.set(t, i, order[i]);
      if (!scores_all) to_scores(own, chosen, sigmoid);
      const float total = renormalize ? std::accumulate(own, own + chosen, 1e-20f) : 1;
      for (i64 i = 0; i < chosen; ++i) own[i] = own[i] / total * float(scale);
    }
  });
}
HW_ROW_OPERATOR(route, "tail", "weights:rows:written ids:rows:written logits:rows");

}  // namespace
}  // namespace hw
