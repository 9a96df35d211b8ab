// The model runner's bookkeeping. `requests[b]` is the row, in the runner's per-request state,
// of the batch's b-th request, whose tokens are `starts[b]` up to `starts[b + 1]`.
#include "ops/check.h"
#include "ops/registry.h"

namespace hw {
namespace {

// Calls `visit(request, token, offset)` for each token of the batch.
template <class Visit>
void each_token(const Tensor& requests_, const Tensor& starts_, Visit visit) {
  const Ints requests(requests_, "requests"), starts(starts_, "starts");
  for (i64 b = 0; b < requests.size(); ++b) {
    const i64 request = requests(b), first = starts(b), last = starts(b + 1);
    for (i64 t = first; t < last; ++t) visit(request, t, t - first);
  }
}

// Fills the first `rows` rows of `out` with the batch's block tables, and zeros elsewhere.
// With `computed`, blocks more than `reach` tokens behind a request's next token are zero too.
void gather_block_table(const Tensor& out_, const Tensor& table_, const Tensor& requests_,
                        const Tensor& used_, i64 rows, const MaybeTensor& computed, i64 reach,
                        i64 block_size) {
  const Ints out(out_, "out", 2), table(table_, "table", 2);
  const Ints requests(requests_, "requests"), used(used_, "used");
  require(out_.type == DType::i32 && block_size > 0, "out must be int32, and block_size positive");
  check_dense_rows(out_, "out");
  require(requests.size() <= rows && rows <= out.size(), "out has too few rows");
  for (i64 b = 0; b < rows; ++b) std::fill_n(out_.at<int32_t>(b), out.cols(), 0);
  for (i64 b = 0; b < requests.size(); ++b) {
    const i64 request = requests(b);
    const i64 behind = computed ? Ints(*computed, "computed")(request) - reach : 0;
    for (i64 i = std::max<i64>(behind, 0) / block_size, last = used(request); i < last; ++i) {
      out.set(b, i, table(request, i));
    }
  }
}
HW_OPERATOR(gather_block_table);

// Each token's slot in the KV cache. Slots past the batch, or all if not `enabled`, get `padding`.
void slot_mapping(const Tensor& out_, const Tensor& table_, const Tensor& requests,
                  const Tensor& starts, const Tensor& positions_, i64 block_size, i64 enabled,
                  i64 padding) {
  const Ints out(out_, "out"), table(table_, "table", 2), positions(positions_, "positions");
  require(out_.type == DType::i64 && block_size > 0, "out must be int64, and block_size positive");
  check_dense_rows(out_, "out");
  std::fill_n(out_.at<i64>(0), out.size(), padding);
  if (!enabled) return;
  each_token(requests, starts, [&](i64 request, i64 t, i64) {
    const i64 position = in_range(positions(t), table.cols() * block_size, "position");
    out.set(t, table(request, position / block_size) * block_size + position % block_size);
  });
}
HW_OPERATOR(slot_mapping);

// Copies prompt tokens into the batch, and notes the ones that follow each chunk.
void prefill_inputs(const Tensor& input_ids_, const Tensor& next_tokens_, const Tensor& requests_,
                    const Tensor& starts_, const Tensor& tokens_, const Tensor& prefill_lengths_,
                    const Tensor& computed_) {
  const Ints input_ids(input_ids_, "input_ids"), next_tokens(next_tokens_, "next_tokens", 2);
  const Ints requests(requests_, "requests"), starts(starts_, "starts");
  const Ints tokens(tokens_, "tokens", 2), computed(computed_, "computed");
  const Ints prefill_lengths(prefill_lengths_, "prefill_lengths");
  for (i64 b = 0; b < requests.size(); ++b) {
    const i64 request = requests(b), length = prefill_lengths(request);
    i64 position = computed(request);
    if (position >= length) continue;
    for (i64 t = starts(b); t < starts(b + 1); ++t) input_ids.set(t, tokens(request, position++));
    for (i64 ahead = 0; ahead < next_tokens.size(); ++ahead, ++position) {
      next_tokens.set(ahead, request, position < length ? tokens(request, position) : 0);
    }
  }
}
HW_OPERATOR(prefill_inputs);

void positions_and_lengths(const Tensor& requests_, const Tensor& starts_, const Tensor& computed_,
                           const Tensor& positions_, const Tensor& lengths_) {
  const Ints requests(requests_, "requests"), starts(starts_, "starts");
  const Ints computed(computed_, "computed"), positions(positions_, "positions");
  const Ints lengths(lengths_, "lengths");
  for (i64 b = 0; b < requests.size(); ++b) {
    lengths.set(b, computed(requests(b)) + starts(b + 1) - starts(b));
  }
  for (i64 b = requests.size(); b < lengths.size(); ++b) lengths.set(b, 0);
  each_token(requests_, starts_,
             [&](i64 request, i64 t, i64 offset) { positions.set(t, computed(request) + offset); });
}
HW_OPERATOR(positions_and_lengths);

// Multimodal positions: looked up within the prompt, and a fixed distance from the index after it.
void mrope_positions(const Tensor& positions_, const Tensor& prefill_positions_,
                     const Tensor& deltas_, const Tensor& requests, const Tensor& starts,
                     const Tensor& prefill_lengths_, const Tensor& computed_) {
  const Ints positions(positions_, "positions", 2), deltas(deltas_, "deltas");
  const Ints prefill_positions(prefill_positions_, "prefill_positions", 2);
  const Ints prefill_lengths(prefill_lengths_, "prefill_lengths"), computed(computed_, "computed");
  each_token(requests, starts, [&](i64 request, i64 t, i64 offset) {
    const i64 index = computed(request) + offset, axes = positions.size();
    for (i64 axis = 0; axis < axes; ++axis) {
      positions.set(axis, t,
                    index < prefill_lengths(request)
                        ? prefill_positions(request * axes + axis, index)
                        : index + deltas(request));
    }
  });
}
HW_OPERATOR(mrope_positions);

// Feeds each decoding request its last sampled token, and any drafts after it. `logit_tokens`
// gets the tokens whose logits are wanted.
void decode_inputs(const Tensor& logit_tokens_, const Tensor& input_ids_, const Tensor& requests_,
                   const Tensor& last_sampled_, const Tensor& starts_, const Tensor& lengths_,
                   const Tensor& prefill_lengths_, const Tensor& drafts_,
                   const Tensor& logit_starts_, i64 newly_sampled) {
  const Ints logit_tokens(logit_tokens_, "logit_tokens"), input_ids(input_ids_, "input_ids");
  const Ints requests(requests_, "requests"), last_sampled(last_sampled_, "last_sampled", 2);
  const Ints starts(starts_, "starts"), lengths(lengths_, "lengths");
  const Ints prefill_lengths(prefill_lengths_, "prefill_lengths"), drafts(drafts_, "drafts", 2);
  const Ints logit_starts(logit_starts_, "logit_starts");
  for (i64 b = 0; b < requests.size(); ++b) {
    const i64 request = requests(b), count = logit_starts(b + 1) - logit_starts(b);
    const i64 first = starts(b + 1) - count, prompt = prefill_lengths(request);
    for (i64 i = 0; i < count; ++i) logit_tokens.set(logit_starts(b) + i, first + i);
    if (lengths(b) <= prompt) continue;
    if (newly_sampled && lengths(b) - count >= prompt) input_ids.set(first, last_sampled(request));
    for (i64 i = newly_sampled; i < count; ++i) {
      input_ids.set(first + i, drafts(request, i - newly_sampled));
    }
  }
}
HW_OPERATOR(decode_inputs);

// The token after each of the batch's, whose log-probability a prompt reports.
void following_tokens(const Tensor& out_, const Tensor& starts, const Tensor& requests,
                      const Tensor& computed_, const Tensor& tokens_) {
  const Ints out(out_, "out"), computed(computed_, "computed"), tokens(tokens_, "tokens", 2);
  each_token(requests, starts, [&](i64 request, i64 t, i64 offset) {
    const i64 next = computed(request) + offset + 1;
    // Nothing follows the last token of a request at the model's full length.
    out.set(t, next == tokens.cols() ? 0 : tokens(request, next));
  });
}
HW_OPERATOR(following_tokens);

// Appends a step's sampled tokens to each request's state. A negative request has left.
void record_sampled(const Tensor& requests_, const Tensor& computed_, const Tensor& last_sampled_,
                    const MaybeTensor& token_counts, const Tensor& sampled_, const Tensor& kept_,
                    const Tensor& rejected_, const MaybeTensor& starts, const Tensor& tokens_,
                    const Tensor& totals_) {
  const Ints requests(requests_, "requests"), computed(computed_, "computed");
  const Ints last_sampled(last_sampled_, "last_sampled", 2), sampled(sampled_, "sampled", 2);
  const Ints kept(kept_, "kept"), rejected(rejected_, "rejected");
  const Ints tokens(tokens_, "tokens", 2), totals(totals_, "totals");
  for (i64 b = 0; b < requests.size(); ++b) {
    const i64 request = requests(b);
    if (request < 0) continue;
    for (i64 i = 0; i < kept(b); ++i) {
      const i64 token = sampled(b, i), total = totals(request);
      // A prompt of the model's full length still samples a token, which has no place here.
      if (total < tokens.cols()) tokens.set(request, total, token);
      totals.set(request, total + 1);
      last_sampled.set(request, token);
      if (token_counts) {
        const Ints counts(*token_counts, "token_counts", 2);
        counts.set(request, token, counts(request, token) + 1);
      }
    }
    const i64 fed = starts ? Ints(*starts, "starts")(b + 1) - Ints(*starts, "starts")(b) : 0;
    computed.set(request, computed(request) + fed - rejected(b));
  }
}
HW_OPERATOR(record_sampled);

}  // namespace
}  // namespace hw
