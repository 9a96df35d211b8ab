// Attention for one token, or for it and a few drafts. It is bound by reading the cache, so it
// reads each key once for all the rows that share it. Scores have keys in the lanes, and outputs
// have the head dimension.
#pragma once

#include "simd/attention/decode_products.h"

namespace hw::HW_ISA::attention::decode {

// One head's result is its weighted values, then a cache line that holds the highest score and
// the sum of the weights.
inline i64 softmax_place(const Batch& b) { return round_up(b.value_size, kOverread); }
inline i64 result_stride(const Batch& b) { return softmax_place(b) + 16; }

// The keys of a block that were scored, and among them those that the queries see.
struct Keys {
  Keys(i64 first, i64 last)
      : begin(first / kScored * kScored), end(round_up(last, kScored)), first(first), last(last) {}

  i64 begin, end, first, last;
};

// Turns scores into weights, and notes each head's highest score and their sum in its result. The
// heads take each step together, which hides the latency of their chains.
template <int Heads>
void block_softmax(const Batch& b, float* scores, float* results, Keys keys) {
  V highest[Heads];
  std::fill_n(highest, Heads, splat(kLowest));
  for (i64 t = keys.begin; t < keys.end; t += kLanes) {
    HW_UNROLL
    for (int h = 0; h < Heads; ++h) highest[h] = max(highest[h], load(scores + h * kBlock + t));
  }
  HW_UNROLL
  for (int h = 0; h < Heads; ++h) highest[h] = splat(max_of(highest[h]));
  V4 sum[Heads] = {};
  for (i64 t = keys.begin; t < keys.end; t += kLanes) {
    HW_UNROLL
    for (int h = 0; h < Heads; ++h) {
      const V w = exp_negative(load(scores + h * kBlock + t) - highest[h]);
      store(scores + h * kBlock + t, w);
      HW_UNROLL
      for (int i = 0; i < kLanes; i += 4) sum[h] += V4{w[i], w[i + 1], w[i + 2], w[i + 3]};
    }
  }
  HW_UNROLL
  for (int h = 0; h < Heads; ++h) {
    float* noted = results + h * result_stride(b) + softmax_place(b);
    noted[0] = highest[h][0], noted[1] = (sum[h][0] + sum[h][2]) + (sum[h][1] + sum[h][3]);
  }
}

// Soft cap, ALiBi and the mask, for one head. `distance` is the block's position less the query's.
inline void adjust(const Batch& b, float* scores, Keys keys, float slope, i64 distance) {
  for (i64 t = keys.begin; t < keys.end; t += kLanes) {
    const V index = lane_numbers() + float(t);
    V score = b.adjust(load(scores + t), splat(slope), index + float(distance));
    score = index < float(keys.first) ? splat(-INFINITY) : score;
    store(scores + t, index < float(keys.last) ? score : splat(-INFINITY));
  }
}

// Rounds one head's weights to what A multiplies. Returns what an integer of 1 stands for.
template <class A>
V round_weights(float* to, float* weights, Keys keys, const Scales& scales) {
  V largest{};
  for (i64 t = keys.begin; kQuantized<A> && t < keys.end; t += kLanes) {
    store(weights + t, load(weights + t) * load(scales.value + t));
    largest = max_or_nan(largest, load(weights + t));
  }
  uint32_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits = std::max<uint32_t>(bits, U(largest)[lane]);
  const V step = step_for(V(splat_bits(bits)), kLargestWeight<A>), factor = 1 / step;
  for (i64 t = keys.begin; t < keys.end; t += kLanes) {
    const V weight = load(weights + t);
    store_along<A>(to, kPlaneWords, t,
                   kPaired<A> ? round_to_bfloat16(weight) : round_to_integer(weight, factor));
  }
  return step;
}

// The scores of one block for `Heads` heads. The first heads read the scales, as they come to each
// key.
template <class A, int Heads, class T>
void score_block(const Batch& b, float* scores, const Queries& queries, const Block<T>& block,
                 Scales& scales, bool has_scales, Prefetcher<T>& ahead) {
  const Keys keys(block.first, block.last);
  if constexpr (kOnAmx<A>) amx::configure(Heads, amx::kWords);
  for (i64 t = keys.begin; t < keys.end; t += kScored) {
    if constexpr (kQuantized<A>) {
      if (!has_scales) b.read_scales(scales, block.tokens, t, t + kScored);
      score_codes<A, Heads>(b, scores + t, queries, block.tokens + t, scales, t, ahead);
    } else if constexpr (kOnAmx<A>) {
      score_on_amx(b, Heads, scores + t, queries, block.tokens + t, ahead);
    } else {
      score_floats<A, Heads>(b, scores + t, queries, block.tokens + t, ahead);
    }
  }
}

// Turns those scores into the block's results, for the heads from the task's row `row`.
template <class A, int Heads, class T>
void weigh_block(const Batch& b, const Task& task, i64 row, float* scores, float* results,
                 const Block<T>& block, const Scales& scales, Prefetcher<T>& ahead) {
  const i64 stride = result_stride(b);
  const Keys keys(block.first, block.last);
  alignas(64) float rounded[Heads * kBlock];
  for (int h = 0; b.bias && h < Heads; ++h) {
    b.add_bias(scores + h * kBlock + keys.first, 1, task, task.first_row + row + h,
               block.start + keys.first, keys.last - keys.first);
  }
  const bool plain =
      keys.end - keys.begin == keys.last - keys.first && !b.slopes && b.soft_cap <= 0;
  for (int h = 0; !plain && h < Heads; ++h) {
    adjust(b, scores + h * kBlock, keys, b.slope(b.head(task, row + h)),
           block.start - b.position(task.request, row + h));
  }
  block_softmax<Heads>(b, scores, results, keys);
  V step[Heads];
  for (int h = 0; A::kPerWord > 1 && h < Heads; ++h)
    step[h] = round_weights<A>(rounded + h * kBlock, scores + h * kBlock, keys, scales);
  const float* weights = A::kPerWord > 1 ? rounded : scores;
  if constexpr (kOnAmx<A>) {
    weigh_on_amx(b, results, stride, weights, block.tokens, block.first, block.last, ahead);
  } else {
    weigh_values<A, Heads>(b, results, stride, weights, block.tokens, block.first, block.last,
                           ahead);
  }
  for (int h = 0; h < Heads; ++h) {
    float* sums = results + h * stride;
    for (i64 d = 0; kQuantized<A> && d < b.value_size; d += kLanes)
      store(sums + d, to_floats(I(load(sums + d))) * step[h]);
    for (i64 d = 0; kOnAmx<A> && d < b.value_size; d += 2 * kLanes) {
      const U low = U(load(sums + d)), high = U(load(sums + d + kLanes));
      store_in_order<A>(sums + d, low, 0), store_in_order<A>(sums + d, high, 1);
    }
  }
}

// A task's queries, in the form that A multiplies.
template <class A>
class TaskQueries {
 public:
  // With room for whatever channel a damaged outlier names.
  static i64 floats(const Batch& b, i64 rows) {
    return rows * ((1 + kAcrossHeads<A>)*b.query_words<A>() + 2) +
           kHasOutliers<A> * (rows * b.parts[0].size + kChannelNumbers) * 4;
  }

  TaskQueries(const Batch& b, const Task& task, float* memory)
      : stride_(b.query_words<A>()),
        channels_(kHasOutliers<A> ? b.parts[0].size : 0),
        words_(memory),
        columns_(memory + task.rows * stride_),
        by_channel_(reinterpret_cast<U4*>(columns_ + kAcrossHeads<A> * task.rows * stride_)),
        steps_(reinterpret_cast<QuerySteps*>(by_channel_ + task.rows * channels_)) {
    for (i64 row = task.rows - 1; row >= 0; --row) {
      alignas(64) int32_t integers[kMaxHeadSize];
      steps_[row] = b.read_query<A>(words_ + row * stride_, task, task.first_row + row, integers);
      // Any row may be the first of the heads that go together.
      U4* own = by_channel_ + row * channels_;
      for (i64 c = 0; c < channels_; ++c) {
        const U4 later = row + 1 < task.rows ? own[channels_ + c] : U4{};
        own[c] = U4{uint32_t(integers[c]), later[0], later[1], later[2]};
      }
    }
    for (i64 row = 0; kAcrossHeads<A> && row + kLanes <= task.rows; row += kLanes) {
      const float* rows[kLanes];
      for (int i = 0; i < kLanes; ++i) rows[i] = words_ + (row + i) * stride_;
      transpose(columns_ + row * stride_, kLanes, rows, stride_);
    }
  }

  // The vector of rows from `row`, which is a multiple of kLanes, with a row in each lane.
  const float* columns(i64 row) const { return columns_ + row * stride_; }

  Queries from(i64 row) const {
    return {words_ + row * stride_, stride_, steps_ + row, by_channel_ + row * channels_};
  }

 private:
  const i64 stride_, channels_;
  float *const words_, *const columns_;
  U4* const by_channel_;
  QuerySteps* const steps_;
};

// The results of one block for each of a task's rows. They go together if all see the same keys,
// and otherwise token by token, so that none reads a key that it must not see.
template <class A, class T>
void attend_rows(const Batch& b, const Task& task, const TaskQueries<A>& queries, float* results,
                 const Block<T>& block, Prefetcher<T>& ahead) {
  const auto seen_by = [&](i64 row) {
    const i64 position = b.position(task.request, task.first_row + row);
    return std::pair{std::max(block.first, b.first_key(position) - block.start),
                     std::min(block.last, b.last_key(task.request, position) - block.start)};
  };
  const i64 stride = result_stride(b);
  const i64 span = seen_by(0) == seen_by(task.rows - 1) ? task.rows : b.group;
  Scales scales;
  Block<T> part;
  for (i64 start = 0; start < task.rows; start += span) {
    const auto [first, last] = seen_by(start);
    if (first >= last) {
      std::fill_n(results + start * stride, span * stride, 0.0f);
      for (i64 h = start; h < start + span; ++h) results[h * stride + softmax_place(b)] = kLowest;
      continue;
    }
    const bool whole = first == block.first && last == block.last;
    if (!whole) (part = block).keep(first, last);
    const Block<T>& seen = whole ? block : part;
    alignas(64) float scores[(kAcrossHeads<A> ? kLanes : kHeads<A>)*kBlock];
    for (i64 h = start, scored = start; h < start + span; h += kHeads<A>) {
      if constexpr (kAcrossHeads<A>) {
        if (h % kLanes == 0 && h + kLanes <= start + span) {
          score_across_heads<A>(b, scores, queries.columns(h), seen.tokens, ahead);
          scored = h + kLanes;
        }
      }
      float* const own = h < scored ? scores + h % kLanes * kBlock : scores;
      with_count<kHeads<A>>(start + span - h, [&](auto heads) {
        if (h >= scored)
          score_block<A, heads()>(b, own, queries.from(h), seen, scales, h > start, ahead);
        weigh_block<A, heads()>(b, task, task.first_row + h, own, results + h * stride, seen,
                                scales, ahead);
      });
    }
  }
}

// The results of the blocks merged so far, for each of a task's rows.
class Totals {
 public:
  Totals(const Batch& b, const Task& task, float* memory) : b_(b), task_(task), totals_(memory) {
    std::fill_n(totals_, task.rows * stride_, 0.0f);
    for (i64 h = 0; h < task.rows; ++h) {
      float* total = totals_ + h * stride_ + place_;
      b.begin_softmax(b.head(task, task.first_row + h), total[0], total[1]);
    }
  }

  void add(const float* block) const {
    for (float* out = totals_; out < totals_ + task_.rows * stride_; out += stride_) {
      V top = splat(out[place_]), total = splat(out[place_ + 1]);
      const Rescale rescale =
          merge_softmax(top, total, splat(block[place_]), splat(block[place_ + 1]));
      out[place_] = top[0], out[place_ + 1] = total[0];
      for (i64 d = 0, size = b_.value_size; d < size; d += kLanes) {
        store(out + d, rescale.apply(load(out + d), load(block + d)));
      }
      block += stride_;
    }
  }

  void write() const {
    for (i64 h = 0; h < task_.rows; ++h) {
      float* out = totals_ + h * stride_;
      const float inverse = 1 / out[place_ + 1];
      for (i64 d = 0; d < b_.value_size; d += kLanes) store(out + d, load(out + d) * inverse);
      narrow(b_.row_of(b_.out, task_, task_.first_row + h), b_.out.type, out, b_.value_size);
    }
  }

 private:
  const Batch& b_;
  const Task& task_;
  float* const totals_;
  const i64 stride_ = result_stride(b_), place_ = softmax_place(b_);
};

// `next` is the task that this thread is likely to run after this one.
template <class A>
void attend(const Batch& b, const Task& task, const Task* next) {
  const i64 block_floats = task.rows * result_stride(b), count = task.blocks();
  const i64 rounded_floats = kRounded<A> * RoundedLatents::floats(b.size);
  float* own =
      thread_scratch(2 * block_floats + rounded_floats + TaskQueries<A>::floats(b, task.rows));
  float* const rounded = own + 2 * block_floats;
  const TaskQueries<A> queries(b, task, rounded + rounded_floats);
  const Totals totals(b, task, own);
  Block<typename A::Element> blocks[2];
  b.locate(blocks[0], task, 0);
  for (i64 i = 0; i < count; ++i) {
    auto &block = blocks[i % 2], &later = blocks[(i + 1) % 2];
    later.first = later.last = 0;
    if (i + 1 < count || next) b.locate(later, i + 1 < count ? task : *next, (i + 1) % count);
    const i64 passes = ceil_div(task.rows, kHeads<A>);
    Prefetcher ahead(later, b.token_bytes,
                     passes * (b.size + b.value_size) * (block.last - block.first));
    float* results =
        task.result < 0 ? own + block_floats : b.results + task.result + i * block_floats;
    if constexpr (kRounded<A>) RoundedLatents(rounded, b.size, b.value_size).round(block);
    attend_rows(b, task, queries, results, block, ahead);
    if (task.result < 0) totals.add(results);
  }
  if (task.result < 0) totals.write();
}

// Writes the output of one row of a task whose blocks several threads have computed.
inline void merge(const Batch& b, const Task& whole, i64 row) {
  const i64 stride = result_stride(b);
  const Task one{whole.request, whole.kv_head, whole.first_row + row, 1, 0, 0};
  const Totals totals(b, one, thread_scratch(stride));
  for (i64 i = 0; i < whole.blocks(); ++i)
    totals.add(b.results + whole.result + (i * whole.rows + row) * stride);
  totals.write();
}

}  // namespace hw::HW_ISA::attention::decode
