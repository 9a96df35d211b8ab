// From logits to tokens. Row i of the logits belongs to request `requests[i]`, and each
// sampling option is a tensor with one entry per request.
#include <cmath>
#include <vector>

#include "isa.h"
#include "ops/check.h"
#include "ops/registry.h"
#include "pool.h"
#include "random.h"

namespace hw {
namespace {

// Depends on nothing else, so a seeded request draws the same in any batch, and after preemption.
uint64_t key_of(uint64_t seed, uint64_t position) {
  return mix(mix(seed) + (position + 1) * kGoldenRatio);
}

// Temperature 0 is greedy. Unless `divide` is set, the logits are already divided by it.
// With `mask`, logits outside top-k and top-p become -inf. A row with no token to draw gives a
// negative number, which Draw explains.
void sample(const Tensor& out_, const Tensor& logits, const Tensor& requests_,
            const Tensor& temperature, const Tensor& seeds_, const Tensor& positions_,
            const MaybeTensor& top_k, const MaybeTensor& top_p, i64 divide, i64 mask) {
  const Ints out(out_, "out"), requests(requests_, "requests");
  const Ints seeds(seeds_, "seeds"), positions(positions_, "positions");
  check_floats(logits, "logits", {requests.size(), kAny});
  check_shape(out_, "out", {requests.size()});
  check_float32(temperature, "temperature", {seeds.size()});
  if (top_k) check_ints(*top_k, "top_k", {seeds.size()});
  if (top_p) check_float32(*top_p, "top_p", {seeds.size()});
  require(logits.cols() > 0, "the vocabulary is empty");
  require(!mask || logits.type == DType::f32, "only float32 logits can be masked");
  parallel_for(requests.size(), [&](i64 row) {
    const i64 request = in_range(requests(row), seeds.size(), "request");
    const float heat = *temperature.at<float>(request);
    out.set(row, kernels().draw({logits.row(row), logits.type, logits.cols(), !(heat > 0),
                                 divide ? heat : 1.0f, top_k ? top_k->index(request) : 0,
                                 top_p ? *top_p->at<float>(request) : 1.0f, mask != 0,
                                 key_of(seeds(request), positions(row))}));
  });
}
HW_OPERATOR(sample);

// The tokens that one request lists in a padded table, and their logits.
class Listed {
 public:
  Listed(float* logits, i64 vocabulary, const Ints& counts, const Ints& ids, i64 request) {
    for (i64 i = 0; i < counts(request); ++i) {
      // An id outside the vocabulary can never be sampled, so it is no cause to fail the batch.
      const i64 id = ids(request, i);
      if (id >= 0 && id < vocabulary) entries.push_back({i, logits + id, logits[id]});
    }
  }

  void restore() const {
    for (const Entry& entry : entries) *entry.logit = entry.before;
  }

  struct Entry {
    i64 column;
    float* logit;
    float before;
  };
  std::vector<Entry> entries;
};

// allowed_token_ids, logit_bias, then min_tokens. Where barring the stop tokens leaves nothing
// (a grammar has ended), a request marked in `may_stop` gets them back.
void bias_logits(const Tensor& logits, const Tensor& requests_, const Tensor& positions_,
                 const Tensor& allowed_counts_, const Tensor& allowed_, const Tensor& bias_counts_,
                 const Tensor& biased_, const Tensor& biases, const Tensor& min_lengths_,
                 const Tensor& stop_counts_, const Tensor& may_stop_, const Tensor& stops_,
                 i64 check_may_stop) {
  const Ints requests(requests_, "requests"), positions(positions_, "positions");
  const Ints allowed_counts(allowed_counts_, "allowed_counts"), allowed(allowed_, "allowed", 2);
  const Ints bias_counts(bias_counts_, "bias_counts"), biased(biased_, "biased", 2);
  const Ints min_lengths(min_lengths_, "min_lengths"), may_stop(may_stop_, "may_stop");
  const Ints stop_counts(stop_counts_, "stop_counts"), stops(stops_, "stops", 2);
  check_float32(logits, "logits", {requests.size(), kAny});
  check_float32(biases, "biases", {biased.size(), biased.cols()});
  const i64 size = logits.cols();
  for (i64 row = 0; row < requests.size(); ++row) {
    const i64 request = requests(row);
    float* x = logits.at<float>(row);
    if (allowed_counts(request) > 0) {
      const Listed kept(x, size, allowed_counts, allowed, request);
      std::fill_n(x, size, -INFINITY);
      kept.restore();
    }
    for (const auto& entry : Listed(x, size, bias_counts, biased, request).entries) {
      *entry.logit += *biases.at<float>(request, entry.column);
    }
    if (positions(row) + 1 >= min_lengths(request)) continue;
    const Listed barred(x, size, stop_counts, stops, request);
    for (const auto& entry : barred.entries) *entry.logit = -INFINITY;
    if (check_may_stop && may_stop(request) &&
        std::all_of(x, x + size, [](float logit) { return logit == -INFINITY; })) {
      barred.restore();
    }
  }
}
HW_OPERATOR(bias_logits);

// Sets logits[rows[i], t] to -inf wherever bit t of bitmask[i] is clear.
void mask_logits(const Tensor& logits, const Tensor& rows, const Tensor& bitmask) {
  check_float32(logits, "logits", {kAny, kAny});
  check_ints(rows, "rows", {kAny});
  check_ints(bitmask, "bitmask", {rows.shape[0], kAny});
  require(bitmask.type == DType::i32, "bitmask must be int32");
  for (i64 i = 0; i < rows.shape[0]; ++i) in_range(rows.index(i), logits.shape[0], "row");
  parallel_for(rows.shape[0], [&](i64 i) {
    float* x = logits.at<float>(rows.index(i));
    for (i64 first = 0; first < logits.cols(); first += 32) {
      const uint32_t bits = first / 32 < bitmask.cols() ? bitmask.index(i, first / 32) : 0;
      const i64 count = std::min<i64>(32, logits.cols() - first);
      if (bits == 0) {
        std::fill_n(x + first, count, -INFINITY);
      } else if (~bits) {
        for (i64 t = 0; t < count; ++t) x[first + t] = bits >> t & 1 ? x[first + t] : -INFINITY;
      }
    }
  });
}
HW_OPERATOR(mask_logits);

}  // namespace
}  // namespace hw
