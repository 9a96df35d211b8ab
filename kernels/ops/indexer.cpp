// Chooses the keys that each token attends to in sparse attention.
#include <cmath>
#include <functional>
#include <vector>

#include "isa.h"
#include "ops/check.h"
#include "ops/registry.h"
#include "pool.h"

namespace hw {
namespace {

// The keys of a task, which take several times as long to score as its query does to prepare.
constexpr i64 kTaskKeys = 1536;

// Tokens are taken in rounds of about this many scores for each thread, which fit its L2 cache.
constexpr i64 kScoresPerThread = 1 << 17;

struct Token {
  i64 row, request, keys;
  i64 first_score, first_task;  // Within its round.
};

// Writes the places of the `count` highest scores, in rising order. Of equals the earlier wins. NaN
// counts as the highest, so that it reaches the answer, where it is noticed.
void keep_highest(int32_t* chosen, i64 count, float* scores, i64 size) {
  for (i64 i = 0; i < size; ++i) scores[i] = std::isnan(scores[i]) ? INFINITY : scores[i];
  thread_local std::vector<float> ranked;
  ranked.assign(scores, scores + size);
  const auto last = ranked.begin() + count - 1;
  std::nth_element(ranked.begin(), last, ranked.end(), std::greater<>());
  const float least = *last;
  i64 ties = std::count(ranked.begin(), last + 1, least);
  for (i64 i = 0, found = 0; found < count; ++i) {
    chosen[found] = int32_t(i);
    found += scores[i] == least ? ties-- > 0 : scores[i] > least;
  }
}

// chosen[t] = the positions, in order, of the keys with the highest scores for token t, among those
// up to its own. The row of a token that has no more keys than that is not written. The arguments
// from `cache` on are those of `attention`, for a cache with one head of keys and no values.
void choose_keys(const Tensor& chosen, const Tensor& query, const Tensor& weights,
                 const Tensor& cache, const Tensor& query_starts, const Tensor& lengths,
                 const Tensor& block_table) {
  check_floats(query, "query", {kAny, kAny, kAny});
  check_floats(weights, "weights", {query.shape[0], query.shape[1]});
  check_floats(cache, "cache", {kAny, 1, kAny, query.cols()});
  check_chosen(chosen, query.shape[0]);
  check_ints(lengths, "lengths", {kAny});
  check_starts(query_starts, "query_starts", lengths.shape[0], query.shape[0]);
  check_ints(block_table, "block_table", {lengths.shape[0], kAny});
  require(std::min({query.shape[1], query.cols(), cache.shape[2]}) > 0,
          "the heads, their size and the block size must be positive");
  for (i64 r = 0; r < lengths.shape[0]; ++r) {
    require(lengths.index(r) >= query_starts.index(r + 1) - query_starts.index(r),
            "a request is shorter than its query");
    check_blocks(block_table, r, lengths.index(r), cache);
  }

  std::vector<Token> round;
  i64 scores = 0, tasks = 0;
  const auto run_round = [&] {
    float* const all = shared_scratch(scores);
    parallel_for(tasks, [&](i64 task) {
      const auto has_begun = [&](const Token& token) { return token.first_task <= task; };
      const Token& t = *(std::partition_point(round.begin(), round.end(), has_begun) - 1);
      const i64 first = (task - t.first_task) * kTaskKeys;
      kernels().score_keys(all + t.first_score + first,
                           {query.select(0, t.row), weights.select(0, t.row), cache.select(1, 0),
                            block_table.select(0, t.request)},
                           first, std::min(kTaskKeys, t.keys - first));
    });
    parallel_for(round.size(), [&](i64 i) {
      const Token& t = round[i];
      keep_highest(chosen.at<int32_t>(t.row), chosen.cols(), all + t.first_score, t.keys);
    });
    round.clear(), scores = tasks = 0;
  };
  for (i64 r = 0; r < lengths.shape[0]; ++r) {
    for (i64 row = query_starts.index(r), end = query_starts.index(r + 1); row < end; ++row) {
      const i64 keys = lengths.index(r) - (end - 1 - row);
      if (keys <= chosen.cols()) continue;
      round.push_back({row, r, keys, scores, tasks});
      scores += keys, tasks += ceil_div(keys, kTaskKeys);
      if (scores >= kScoresPerThread * thread_count() && round.size() % thread_count() == 0)
        run_round();
    }
  }
  if (!round.empty()) run_round();
}
HW_OPERATOR(choose_keys);

}  // namespace
}  // namespace hw
