// Attention for one token, or for it and a few drafts. It is bound by reading the cache, so it
// reads each key once for all the rows that share it. Scores have keys in the lanes, and outputs
// have the head dimension.
#pragma once

#include "simd/attention_common.h"

namespace hw::HW_ISA::attention::decode {

// The product with the values holds four sums for each head, in three quarters of the registers.
constexpr int kHeads = std::min(4, kRegisters * 3 / 16);

// Keys scored at once. Two vectors of them share each broadcast of the query.
constexpr int kScored = 2 * kLanes;
static_assert(kBlock % kScored == 0);

// One head's result is its weighted values, then a cache line that holds the highest score and
// the sum of the weights.
inline i64 result_stride(const Batch& b) { return round_up(b.value_size, 16) + 16; }
inline i64 query_stride(const Batch& b) { return round_up(b.size, 16); }

// Prefetches the next block at the rate at which this one is used. The pages of the cache are too
// short for the hardware to do it.
template <class T>
class Prefetcher {
 public:
  // Each of this block's tokens costs `work` in all.
  Prefetcher(const T* const* tokens, i64 count, i64 token_bytes, i64 work)
      : next_(tokens), end_(tokens + count), token_bytes_(token_bytes), work_(work) {}

  HW_INLINE void advance(i64 work) {
    for (done_ += work; done_ >= 0 && next_ < end_; done_ -= work_, ++next_) {
      for (i64 at = 0; at < token_bytes_; at += kCacheLine) prefetch(uintptr_t(*next_) + at);
    }
  }

 private:
  const T *const *next_, *const *end_;
  i64 token_bytes_, work_;
  i64 done_ = 0;
};

// Element `index` of each lane's 32-bit word.
template <class T>
HW_INLINE V element_of(U words, int index) {
  if constexpr (std::is_same_v<T, float>) return V(words);
  if constexpr (kQuantized<T>) return to_floats(I(words << (24 - 8 * index)) >> 24);
  if constexpr (std::is_same_v<T, F16>)
    return from_f16(truncate(index ? words >> 16 : words & 0xffff));
  return index ? second_of_pairs(words) : first_of_pairs(words);
}

template <class T, int Heads>
void score(float* scores, const float* q, i64 q_stride, const T* const* keys, i64 size, float scale,
           Prefetcher<T>& prefetcher) {
  constexpr int kPerWord = 4 / sizeof(T), kStep = 4 * kPerWord;
  V sum[Heads][2] = {};
  const auto add = [&](i64 d, V low, V high) __attribute__((always_inline)) {
    HW_UNROLL
    for (int h = 0; h < Heads; ++h) {
      const V query = splat(q[h * q_stride + d]);
      sum[h][0] = fused(sum[h][0], low, query);
      sum[h][1] = fused(sum[h][1], high, query);
    }
  };
  Prefetcher<T> ahead = prefetcher;
  i64 d = 0;
  for (; d + kStep <= size; d += kStep) {
    U low[4], high[4];
    load_transposed(low, keys, d);
    load_transposed(high, keys + kLanes, d);
    ahead.advance(kScored * kStep);
    if constexpr (kPaired<T>) {
      HW_UNROLL
      for (int i = 0; i < 4 * Heads; ++i) {
        const int word = i / Heads, h = i % Heads;
        const U query = splat_bits(load_bits<uint32_t>(q + h * q_stride + d / 2 + word));
        sum[h][0] = dot_pairs(sum[h][0], low[word], query);
        sum[h][1] = dot_pairs(sum[h][1], high[word], query);
      }
    } else {
      HW_UNROLL
      for (int i = 0; i < kStep; ++i) {
        add(d + i, element_of<T>(low[i / kPerWord], i % kPerWord),
            element_of<T>(high[i / kPerWord], i % kPerWord));
      }
    }
  }
  prefetcher = ahead;
  for (; d < size; ++d) {
    T column[kScored];
    for (int t = 0; t < kScored; ++t) column[t] = keys[t][d];
    add(d, load(column), load(column + kLanes));
  }
  HW_UNROLL
  for (int h = 0; h < Heads; ++h) {
    store(scores + h * kBlock, kPaired<T> ? sum[h][0] * scale : sum[h][0]);
    store(scores + h * kBlock + kLanes, kPaired<T> ? sum[h][1] * scale : sum[h][1]);
  }
}

// The same, with the queries as AMX's left operand and the keys, transposed, as its right.
template <class T>
void score_on_amx(i64 heads, float* scores, const float* q, i64 q_stride, const T* const* keys,
                  i64 size, float scale, Prefetcher<T>& prefetcher) {
  amx::configure(heads, amx::kWords);
  amx::for_each<2>([](auto half) { amx::zero<half()>(); });
  for (i64 word = 0; word < size / 2; word += amx::kWords) {
    U columns[2][amx::kWords];
    for (int i = 0; i < amx::kWords; i += 4) {
      for (int half = 0; half < 2; ++half)
        load_transposed(columns[half] + i, keys + half * kLanes, 2 * (word + i));
      prefetcher.advance(kScored * 8);
    }
    amx::load<amx::kLeft>(q + word, q_stride * 4);
    amx::for_each<2>([&](auto half) {
      amx::load<amx::kRight + half()>(columns[half], sizeof(U));
      amx::multiply_pairs<half(), amx::kLeft, amx::kRight + half()>();
    });
  }
  amx::for_each<2>([&](auto half) { amx::store<half()>(scores + half * kLanes, kBlock * 4); });
  for (i64 i = 0; i < 2 * heads; ++i) {
    float* at = scores + i / 2 * kBlock + i % 2 * kLanes;
    store(at, load(at) * scale);
  }
}

// Sums the weighted elements [offset, offset + Vectors * kLanes) of `count` tokens into `out`.
// With Vectors 0, sums `rest` elements, fewer than a vector.
template <class T, int Heads, int Vectors>
void weigh_values(float* out, i64 out_stride, const float* weights, const T* const* tokens,
                  i64 count, i64 offset, Prefetcher<T>& prefetcher, i64 rest = 0) {
  constexpr int kSums = std::max(Vectors, 1);
  V sum[Heads][kSums] = {};
  Prefetcher<T> ahead = prefetcher;
  for (i64 t = 0; t < count; ++t) {
    ahead.advance(kSums * kLanes);
    V weight[Heads];
    HW_UNROLL
    for (int h = 0; h < Heads; ++h) weight[h] = splat(weights[h * kBlock + t]);
    HW_UNROLL
    for (int v = 0; v < kSums; ++v) {
      const V value = load(tokens[t] + offset + v * kLanes, Vectors ? kLanes : rest);
      HW_UNROLL
      for (int h = 0; h < Heads; ++h) sum[h][v] = multiply_add(sum[h][v], value, weight[h]);
    }
  }
  prefetcher = ahead;
  HW_UNROLL
  for (int h = 0; h < Heads; ++h) {
    HW_UNROLL
    for (int v = 0; v < kSums; ++v) store(out + h * out_stride + v * kLanes, sum[h][v]);
  }
}

// Turns one head's scores into weights, and notes their highest score and their sum in `result`.
// `distance` is the first key's position less the query's.
inline void block_softmax(const Batch& b, float* scores, float* result, i64 count, float slope,
                          i64 distance) {
  V highest = splat(kLowest);
  for (i64 t = 0; t < count; t += kLanes) {
    const V index = lane_numbers() + float(t);
    const V score = b.adjust(load(scores + t), splat(slope), index + float(distance));
    store(scores + t, index < float(count) ? score : splat(-INFINITY));
    highest = max(highest, load(scores + t));
  }
  const float top = max_of(highest);
  for (i64 t = 0; t < count; t += kLanes) store(scores + t, exp_negative(load(scores + t) - top));
  V4 sum{};
  for (i64 t = 0; t < count; t += 4) sum += load_bits<V4>(scores + t);
  result[b.padded] = top;
  result[b.padded + 1] = (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

inline void apply_scales(float* scores, const float* scales, i64 count) {
  for (i64 t = 0; t < count; t += kLanes) store(scores + t, load(scores + t) * load(scales + t));
}

// The results of one block of `count` tokens, for `Heads` heads from the task's row `row`.
template <class T, int Heads>
void attend_block(const Batch& b, const Task& task, i64 row, const float* q, float* results,
                  const T* const* tokens, i64 first, i64 count, Prefetcher<T>& ahead) {
  const i64 stride = result_stride(b), size = b.value_size, at = b.value_offset;
  alignas(64) float scores[Heads * kBlock];
  for (i64 t = 0; t < count; t += kScored) {
    if constexpr (kHasAmx && kPaired<T>) {
      if (fills_amx_rows(b.size)) {
        score_on_amx(Heads, scores + t, q, query_stride(b), tokens + t, b.size, b.scale, ahead);
        continue;
      }
    }
    score<T, Heads>(scores + t, q, query_stride(b), tokens + t, b.size, b.scale, ahead);
  }
  Scales scales;
  b.read_scales(scales, tokens, count);
  for (int h = 0; h < Heads; ++h) {
    if (kQuantized<T>) apply_scales(scores + h * kBlock, scales.key, count);
    block_softmax(b, scores + h * kBlock, results + h * stride, count,
                  b.slope(b.head(task, row + h)), first - b.position(task.request, row + h));
    if (kQuantized<T>) apply_scales(scores + h * kBlock, scales.value, count);
  }
  i64 d = 0;
  for (; d + 4 * kLanes <= size; d += 4 * kLanes) {
    weigh_values<T, Heads, 4>(results + d, stride, scores, tokens, count, at + d, ahead);
  }
  for (; d + kLanes <= size; d += kLanes) {
    weigh_values<T, Heads, 1>(results + d, stride, scores, tokens, count, at + d, ahead);
  }
  if (d < size) {
    weigh_values<T, Heads, 0>(results + d, stride, scores, tokens, count, at + d, ahead, size - d);
  }
}

// The results of one block for each of a task's rows. They go together if all see the same keys,
// and otherwise token by token, so that none reads a key that it must not see.
template <class T>
void attend_rows(const Batch& b, const Task& task, const float* q, float* results,
                 const T* const* tokens, i64 first, i64 count, Prefetcher<T>& ahead) {
  const auto seen_by = [&](i64 row) {
    const i64 position = b.position(task.request, task.first_row + row);
    return std::pair{std::max(first, b.first_key(position)),
                     std::min(first + count, b.last_key(task.request, position))};
  };
  const i64 stride = result_stride(b);
  const i64 span = seen_by(0) == seen_by(task.rows - 1) ? task.rows : b.group;
  for (i64 start = 0; start < task.rows; start += span) {
    const i64 from = seen_by(start).first, keys = seen_by(start).second - from;
    if (keys <= 0) {
      std::fill_n(results + start * stride, span * stride, 0.0f);
      for (i64 h = start; h < start + span; ++h) results[h * stride + b.padded] = kLowest;
      continue;
    }
    for (i64 h = start; h < start + span; h += kHeads) {
      with_count<kHeads>(start + span - h, [&](auto heads) {
        attend_block<T, heads()>(b, task, task.first_row + h, q + h * query_stride(b),
                                 results + h * stride, tokens + from - first, from, keys, ahead);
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
      float* total = totals_ + h * stride_ + b.padded;
      b.begin_softmax(b.head(task, task.first_row + h), total[0], total[1]);
    }
  }

  void add(const float* block) const {
    for (float* out = totals_; out < totals_ + task_.rows * stride_; out += stride_) {
      V top = splat(out[b_.padded]), total = splat(out[b_.padded + 1]);
      const Rescale rescale =
          merge_softmax(top, total, splat(block[b_.padded]), splat(block[b_.padded + 1]));
      out[b_.padded] = top[0], out[b_.padded + 1] = total[0];
      for (i64 d = 0; d < b_.padded; d += kLanes) {
        store(out + d, rescale.apply(load(out + d), load(block + d)));
      }
      block += stride_;
    }
  }

  void write() const {
    for (i64 h = 0; h < task_.rows; ++h) {
      float* out = totals_ + h * stride_;
      const float inverse = 1 / out[b_.padded + 1];
      for (i64 d = 0; d < b_.padded; d += kLanes) store(out + d, load(out + d) * inverse);
      narrow(b_.row_of(b_.out, task_, task_.first_row + h), b_.out.type, out, b_.value_size);
    }
  }

 private:
  const Batch& b_;
  const Task& task_;
  float* const totals_;
  const i64 stride_ = result_stride(b_);
};

// `next` is the task that this thread is likely to run after this one.
template <class T>
void attend(const Batch& b, const Task& task, const Task* next) {
  const i64 stride = result_stride(b), block_floats = task.rows * stride, blocks = task.blocks();
  float* own = thread_scratch(2 * block_floats + task.rows * query_stride(b));
  float* q = own + 2 * block_floats;
  for (i64 h = 0; h < task.rows; ++h) {
    float* row = q + h * query_stride(b);
    b.read_query<T>(row, task, task.first_row + h);
  }
  const Totals totals(b, task, own);
  const T* tokens[2][kBlock + kScored];
  const auto locate = [&](const T** found, const Task& owner, i64 block) {
    const i64 first = owner.block_start(block), count = owner.block_start(block + 1) - first;
    b.locate(found, owner, first, count);
    // The scores of these stand-ins are thrown away.
    std::fill_n(found + count, kScored, found[0]);
    return count;
  };
  for (i64 i = 0, count = locate(tokens[0], task, 0); i < blocks; ++i) {
    const T** later = tokens[(i + 1) % 2];
    const i64 later_count = i + 1 < blocks ? locate(later, task, i + 1)
                            : next         ? locate(later, *next, 0)
                                           : 0;
    const i64 work = ceil_div(task.rows, kHeads) * (b.size + b.value_size) * count /
                     std::max<i64>(later_count, 1);
    Prefetcher<T> ahead(later, later_count, b.cache.cols() * sizeof(T), work);
    float* results =
        task.result < 0 ? own + block_floats : b.results + task.result + i * block_floats;
    attend_rows(b, task, q, results, tokens[i % 2], task.block_start(i), count, ahead);
    if (task.result < 0) totals.add(results);
    count = later_count;
  }
  if (task.result < 0) totals.write();
}

// Writes the outputs of the rows whose blocks several tasks have computed.
inline void merge(const Batch& b, const Task& whole) {
  const i64 block_floats = whole.rows * result_stride(b);
  const Totals totals(b, whole, thread_scratch(block_floats));
  for (i64 i = 0; i < whole.blocks(); ++i) totals.add(b.results + whole.result + i * block_floats);
  totals.write();
}

}  // namespace hw::HW_ISA::attention::decode
