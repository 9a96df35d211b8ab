// The prefill kernel's work on one block of keys, for one strip of queries.
#pragma once

#include "simd/attention/strip_product.h"

namespace hw::HW_ISA::attention::prefill {

// An odd number of cache lines, so that a column of such rows spans all of L1's sets.
constexpr i64 odd_lines(i64 words) { return round_up(words, 32) + 16; }

struct Strip {
  float *q, *out;  // [the words of a query, kStrip] and [value size, kStrip]
  const Task* task;
  i64 first_position, last_position;
  i64 shared_last_key;  // Every query of the strip sees up to just before it.
  alignas(64) float position[kStrip], last_key[kStrip], slope[kStrip], top[kStrip], total[kStrip];
  alignas(64) float query_step[2][kStrip];
};

// One block of the cache in the words that A multiplies, and the room to attend to it.
template <class A>
class Workspace {
  using T = typename A::Element;
  // Keys are taken in groups of this many, at fixed positions.
  static constexpr i64 kGroup = kOnAmx<A> ? 32 : 4;
  // Of the weights, and of a channel of the values. AMX reads 16 words at a time.
  static constexpr i64 kWords = round_up(kBlock / A::kPerWord, 16);
  static constexpr i64 kValueStride = kWords | 16;

 public:
  Workspace(const Batch& b, i64 more_floats) : b_(b) {
    const i64 channels = round_up(b.value_size, kOverread);
    const i64 sizes[] = {kBlock * key_stride_,
                         channels * kValueStride + amx::kWords,
                         kBlock * kStrip,
                         std::max(channels, kBlock) * kStrip,
                         A::kPlanes * kWords * kStrip,
                         kRounded<A> * RoundedLatents::floats(b.size),
                         more_floats};
    float** const places[] = {&keys_, &values_, &scores_, &sums_, &weights_, &rounded_, &more};
    float* next = thread_scratch(std::accumulate(sizes, std::end(sizes), i64(0)));
    for (size_t i = 0; i < std::size(sizes); next += sizes[i++]) *places[i] = next;
    if constexpr (A::kPerWord == 1) weights_ = scores_;
    if constexpr (kOnAmx<A>) amx::configure(amx::kRows, amx::kWords);
  }

  void read(Block<T>& block) {
    if constexpr (kRounded<A>) RoundedLatents(rounded_, b_.size, b_.value_size).round(block);
    start_ = block.start;
    const i64 first = block.first / kGroup * kGroup, last = round_up(block.last, kGroup);
    for (i64 t = first; t < last; ++t) read_key(keys_ + t * key_stride_, block.tokens[t]);
    for (i64 word = first / A::kPerWord / kLanes * kLanes; word * A::kPerWord < last;
         word += kLanes)
      read_values(block, word);
    if constexpr (kQuantized<A>) b_.read_scales(scales_, block.tokens, first, last);
    if constexpr (kHasOutliers<A>) read_outliers(block, first, last);
  }

  // Takes keys [first, last) of the block into the strip's results.
  void attend(Strip& strip, i64 first, i64 last, Prefetcher<T>& ahead) {
    first = first / kGroup * kGroup;
    const i64 count = round_up(last, kGroup) - first, words = count / A::kPerWord;
    score(strip, first, count, ahead);
    if constexpr (!kQuantized<A>) {
      if (b_.bias) add_bias(strip, first, count);
    }
    V step[2];
    const Rescale rescale[2] = {softmax(strip, 0, first, count, step[0]),
                                softmax(strip, kLanes, first, count, step[1])};
    for (int plane = 0; kOnAmx<A> && plane < A::kPlanes; ++plane) {
      std::fill_n(weights_ + (plane * kWords + words) * kStrip,
                  (round_up(words, amx::kWords) - words) * kStrip, 0.0f);
    }
    multiply<A>(sums_, b_.value_size,
                {values_ + first / A::kPerWord, kValueStride, weights_, kWords, words}, ahead);
    const float* sums = sums_;
    for (float *out = strip.out, *end = out + b_.value_size * kStrip; out < end;) {
      HW_UNROLL
      for (int half = 0; half < 2; ++half, out += kLanes, sums += kLanes) {
        const V sum = kQuantized<A> ? to_floats(I(load(sums))) * step[half] : load(sums);
        store(out, rescale[half].apply(load(out), sum));
      }
    }
  }

  float* more;  // For the caller.

 private:
  void read_key(float* to, const T* token) const {
    if constexpr (kQuantized<A>) {
      for (i64 p = 0; p < b_.part_count; to += b_.plane_words<A>(p++)) {
        const Part part = b_.parts[p];
        for (i64 d = 0; d < part.size; d += A::kPerWord * kLanes)
          store(to + d / A::kPerWord, V(A::load_key(token + part.in_token + d)));
      }
    } else if constexpr (kPaired<A>) {
      const i64 words = b_.size / 2;
      for (i64 w = 0; w < words; w += kLanes) store(to + w, load_bits<V>(token + 2 * w));
      // AMX reads on to the end of a row of its tile, and zero times NaN is not zero.
      if (kOnAmx<A> && words % amx::kWords) store(to + words, V{});
    } else {
      for (i64 d = 0, size = b_.size; d < size; d += kLanes) store(to + d, load(token + d));
    }
  }

  // Gives each channel kLanes more words.
  void read_values(const Block<T>& block, i64 word) const {
    constexpr i64 kChannels = std::max(A::kSpread * kLanes, 16);
    alignas(64) float by_token[kLanes][kChannels];
    const float* rows[kLanes];
    for (i64 d = 0; d < b_.value_size; d += kChannels) {
      HW_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        const T* const* tokens = block.tokens + (word + i) * A::kPerWord;
        U words[kChannels / kLanes];
        for (int v = 0; v < kChannels / kLanes; v += A::kSpread)
          A::load_values(words + v, tokens, b_.value_offset + d + v * kLanes);
        for (int v = 0; v < kChannels / kLanes; ++v) store_in_order<A>(by_token[i], words[v], v);
        rows[i] = by_token[i];
      }
      transpose(values_ + d * kValueStride + word, kValueStride, rows, kChannels);
    }
  }

  // In 16 bits an outlier fits in its own place. Bytes leave it to `score`.
  void read_outliers(const Block<T>& block, i64 first, i64 last) {
    for (i64 t = first; t < last; ++t) {
      trailers_[t] = block.tokens[t] + b_.trailer_offset;
      if (A::kPlanes == 2 || !outlier_at(trailers_[t], 0).bits) continue;
      for (int i = 0; i < kOutliers; ++i) {
        const Outlier outlier = outlier_at(trailers_[t], i);
        char* place = reinterpret_cast<char*>(keys_ + t * key_stride_) +
                      2 * outlier.channel(b_.parts[0].size);
        const uint16_t code = load_bits<uint16_t>(place) + outlier.excess();
        std::memcpy(place, &code, sizeof code);
      }
    }
  }

  // `whole` is the queries with one integer in each word.
  void add_outliers(float* sums, const Code* trailer, const float* whole) const {
    if (!outlier_at(trailer, 0).bits) return;
    U low = U(load(sums)), high = U(load(sums + kLanes));
    for (int i = 0; i < kOutliers; ++i) {
      const Outlier outlier = outlier_at(trailer, i);
      const float* q = whole + outlier.channel(b_.parts[0].size) * kStrip;
      low += U(load(q)) * uint32_t(outlier.excess());
      high += U(load(q + kLanes)) * uint32_t(outlier.excess());
    }
    store(sums, V(low)), store(sums + kLanes, V(high));
  }

  void score(const Strip& strip, i64 first, i64 count, Prefetcher<T>& ahead) const {
    const float *key = keys_ + first * key_stride_, *q = strip.q;
    for (i64 p = 0; p < b_.part_count; ++p) {
      const i64 words = b_.plane_words<A>(p);
      multiply<A>(p ? sums_ : scores_, count,
                  {key, key_stride_, q, words, ceil_div(b_.parts[p].size, A::kPerWord)}, ahead);
      key += words, q += A::kPlanes * words * kStrip;
    }
    for (i64 t = 0; A::kPlanes == 2 && t < count; ++t)
      add_outliers(scores_ + t * kStrip, trailers_[first + t], q);
  }

  // It scales the sums itself, so that the bias is added after the scale, as in the decode kernel.
  void add_bias(const Strip& strip, i64 first, i64 count) const {
    for (i64 i = 0; kPaired<A> && i < count * kStrip; i += kLanes)
      store(scores_ + i, load(scores_ + i) * b_.scale);
    for (i64 row = strip.first_position; row <= strip.last_position; ++row) {
      b_.add_bias(scores_ + row - strip.first_position, kStrip, *strip.task, row, start_ + first,
                  count);
    }
  }

  // Turns the sums of products into scores, for half a strip, and returns the highest.
  V finish_scores(const Strip& strip, int lane, i64 first, i64 count) const {
    float* const scores = scores_ + lane;
    const V steps[2] = {load(strip.query_step[0] + lane), load(strip.query_step[1] + lane)};
    const bool latent = b_.part_count == 2;
    // Copies, which the stores below cannot be thought to change.
    const float scale = b_.bias ? 1 : b_.scale;
    const float* const sums = sums_ + lane;
    const auto score_of = [&](i64 t) __attribute__((always_inline)) {
      const V sum = load(scores + t * kStrip);
      if constexpr (!kQuantized<A>) return kPaired<A> ? sum * scale : sum;
      const V score = to_floats(I(sum)) * scales_.key[first + t] * steps[0];
      if (!latent) return score;
      return fused(score, to_floats(I(load(sums + t * kStrip))) * scales_.value[first + t],
                   steps[1]);
    };
    // Whether every query sees every key, and the scores stand as they are.
    const i64 key = start_ + first;
    if (key >= b_.first_key(strip.last_position) && key + count <= strip.shared_last_key &&
        !b_.slopes && b_.soft_cap <= 0) {
      V top[2] = {splat(kLowest), splat(kLowest)};
      for (i64 t = 0; t < count; t += 2) {
        const V even = score_of(t), odd = score_of(t + 1);
        if (A::kPerWord > 1)
          store(scores + t * kStrip, even), store(scores + (t + 1) * kStrip, odd);
        top[0] = max(top[0], even), top[1] = max(top[1], odd);
      }
      return max(top[0], top[1]);
    }
    const V position = load(strip.position + lane), slope = load(strip.slope + lane);
    const float reach = b_.window ? -float(b_.window) : -INFINITY;
    const V ahead = load(strip.last_key + lane) - 1 - position;
    V top = splat(kLowest);
    for (i64 t = 0; t < count; ++t) {
      const V distance = float(key + t) - position;
      V score = distance > ahead ? splat(-INFINITY) : b_.adjust(score_of(t), slope, distance);
      score = distance > reach ? score : splat(-INFINITY);
      store(scores + t * kStrip, score);
      top = max(top, score);
    }
    return top;
  }

  // Those of keys [t, t + 4).
  static HW_INLINE void store_weights(float* to, i64 t, const U* weights) {
    HW_UNROLL
    for (int plane = 0; plane < A::kPlanes; ++plane) {
      HW_UNROLL
      for (int i = 0; i < 4; i += A::kPerWord) {
        store(to + (plane * kWords + size_t(t + i) / A::kPerWord) * kStrip,
              V(pack_across<A>(weights + i, plane)));
      }
    }
  }

  // Makes the weights of half a strip, and takes them into its running softmax. Integer weights are
  // in multiples of `step`.
  Rescale softmax(Strip& strip, int lane, i64 first, i64 count, V& step) const {
    const V top = finish_scores(strip, lane, first, count);
    float *const scores = scores_ + lane, *const weights = weights_ + lane;
    V sum[4] = {}, largest{};
    U four[4];
    for (i64 t = 0; t < count; t += 4) {
      HW_UNROLL
      for (int i = 0; i < 4; ++i) {
        const V weight = exp_negative(load(scores + (t + i) * kStrip) - top);
        sum[i] += weight;
        four[i] = kPaired<A> ? round_to_bfloat16(weight) : U(weight);
        if constexpr (kQuantized<A>) {
          const V scaled = weight * scales_.value[first + t + i];
          store(scores + (t + i) * kStrip, scaled);
          largest = max_or_nan(largest, scaled);
        }
      }
      if constexpr (!kQuantized<A>) store_weights(weights, t, four);
    }
    step = step_for(largest, kLargestWeight<A>);
    const V factor = 1 / step;
    for (i64 t = 0; kQuantized<A> && t < count; t += 4) {
      HW_UNROLL
      for (int i = 0; i < 4; ++i)
        four[i] = round_to_integer(load(scores + (t + i) * kStrip), factor);
      store_weights(weights, t, four);
    }
    V running_top = load(strip.top + lane), total = load(strip.total + lane);
    const Rescale rescale =
        merge_softmax(running_top, total, top, (sum[0] + sum[2]) + (sum[1] + sum[3]));
    store(strip.top + lane, running_top);
    store(strip.total + lane, total);
    return rescale;
  }

  const Batch& b_;
  const i64 key_stride_ = odd_lines(b_.plane_words<A>(0) + b_.plane_words<A>(1));
  float* keys_;     // [kBlock, key_stride_]
  float* values_;   // [value size, kValueStride]
  float* scores_;   // [keys, kStrip]
  float* weights_;  // [planes, kWords, kStrip]
  float* sums_;     // [value size, kStrip]. Before that, the second part of a latent key's scores.
  float* rounded_;
  i64 start_ = 0;
  Scales scales_;
  const Code* trailers_[kBlock];
};

}  // namespace hw::HW_ISA::attention::prefill
