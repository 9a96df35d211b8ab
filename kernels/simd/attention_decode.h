// Attention for one token. It is bound by reading the cache, so it reads each token once for all
// the heads that share it, with the head dimension in the lanes.
#pragma once

#include "simd/attention_common.h"

namespace hw::HW_ISA::attention::decode {

// Keys per softmax update. Their values are still in L1 when the weights are ready.
constexpr i64 kKeys = 32;

// Both products hold four sums for each head, in three quarters of the registers.
constexpr int kHeads = std::min(4, kRegisters * 3 / 16);

// A result is, for each head: the weighted values, then a vector holding the maximum score
// and the sum of the weights.
inline i64 result_stride(const Batch& b) { return b.padded + kLanes; }

template <class T, int Heads>
void score_four(float* scores, const float* q, const T* const* keys, i64 size, i64 q_stride) {
  V sum[Heads][4] = {};
  const auto step = [&](i64 d, i64 count) __attribute__((always_inline)) {
    HW_UNROLL
    for (int t = 0; t < 4; ++t) {
      const V key = load(keys[t] + d, count);
      HW_UNROLL
      for (int h = 0; h < Heads; ++h) sum[h][t] += key * load(q + h * q_stride + d);
    }
  };
  const i64 whole = size / kLanes * kLanes;
  if (__builtin_expect(whole < size, 0)) step(whole, size - whole);
  for (i64 d = 0; d < whole; d += kLanes) step(d, kLanes);
  HW_UNROLL
  for (int h = 0; h < Heads; ++h) {
    const V4 four = sums_of(sum[h][0], sum[h][1], sum[h][2], sum[h][3]);
    std::memcpy(scores + h * kKeys, &four, sizeof four);
  }
}

// Adds the weighted elements [offset, offset + Vectors * kLanes) of `count` tokens to `out`.
// With Vectors 0, adds `rest` elements, fewer than a vector.
template <class T, int Heads, int Vectors>
void add_values(float* out, i64 out_stride, const float* weights, const T* const* tokens, i64 count,
                i64 offset, i64 rest = 0) {
  constexpr int kSums = std::max(Vectors, 1);
  V sum[Heads][kSums] = {};
  for (i64 t = 0; t < count; ++t) {
    HW_UNROLL
    for (int v = 0; v < kSums; ++v) {
      const V value = load(tokens[t] + offset + v * kLanes, Vectors ? kLanes : rest);
      HW_UNROLL
      for (int h = 0; h < Heads; ++h) sum[h][v] += value * weights[h * kKeys + t];
    }
  }
  HW_UNROLL
  for (int h = 0; h < Heads; ++h) {
    HW_UNROLL
    for (int v = 0; v < kSums; ++v) {
      float* to = out + h * out_stride + v * kLanes;
      store(to, load(to) + sum[h][v]);
    }
  }
}

// Turns one head's scores into weights, and rescales its result to the new maximum.
inline void soften(const Batch& b, float* scores, float* result, i64 count, float slope,
                   i64 distance) {
  float &top = result[b.padded], &total = result[b.padded + 1];
  V highest = splat(top);
  for (i64 t = 0; t < kKeys; t += kLanes) {
    const V index = lane_numbers() + float(t);
    const V score = b.adjust(load(scores + t), splat(slope), index + float(distance));
    store(scores + t, index < float(count) ? score : splat(-INFINITY));
    highest = max(highest, load(scores + t));
  }
  const float new_top = max_of(highest);
  if (new_top > top) {
    const V fade = exp_negative(splat(top - new_top));
    for (i64 d = 0; d < b.padded; d += kLanes) store(result + d, load(result + d) * fade);
    total *= fade[0];
    top = new_top;
  }
  V sum{};
  for (i64 t = 0; t < kKeys; t += kLanes) {
    store(scores + t, exp_negative(load(scores + t) - new_top));
    sum += load(scores + t);
  }
  total += sum_of(sum);
}

template <class T>
void attend(const Batch& b, const Task& task) {
  const i64 stride = result_stride(b), size = b.size, token_bytes = 2 * size * sizeof(T);
  const i64 position = b.position(task.request, task.first_row);
  float* q = thread_scratch(b.group * b.padded);
  for (i64 h = 0; h < b.group; ++h) {
    float* row = q + h * b.padded;
    widen(row, b.row_of(b.query, task, task.first_row + h), b.query.type, size);
    for (i64 d = 0; d < b.padded; d += kLanes) store(row + d, load(row + d) * b.scale);
    std::fill_n(task.partial + h * stride, stride, 0.0f);
    task.partial[h * stride + b.padded] = kLowest;
  }
  alignas(64) float scores[kHeads * kKeys] = {};
  for (i64 first = task.first_key; first < task.last_key; first += kKeys) {
    // These keys, and the next ones to prefetch: blocks are too short for the hardware to do it.
    const T* tokens[2 * kKeys];
    const i64 known = std::min(2 * kKeys, task.last_key - first), count = std::min(kKeys, known);
    b.locate(tokens, task, first, known);
    std::fill(tokens + known, tokens + 2 * kKeys, tokens[known - 1]);
    for (i64 head = 0; head < b.group; head += kHeads) {
      with_count<kHeads>(b.group - head, [&](auto heads) {
        constexpr int kCount = heads();
        for (i64 t = 0; t < count; t += 4) {
          for (i64 i = t + kKeys; head == 0 && i < std::min(known, t + kKeys + 4); ++i) {
            for (i64 at = 0; at < token_bytes; at += kCacheLine)
              prefetch(uintptr_t(tokens[i]) + at);
          }
          score_four<T, kCount>(scores + t, q + head * b.padded, tokens + t, size, b.padded);
        }
        float* out = task.partial + head * stride;
        for (int h = 0; h < kCount; ++h) {
          soften(b, scores + h * kKeys, out + h * stride, count, b.slope(b.head(task, head + h)),
                 first - position);
        }
        i64 d = 0;
        for (; d + 4 * kLanes <= size; d += 4 * kLanes) {
          add_values<T, kCount, 4>(out + d, stride, scores, tokens, count, size + d);
        }
        for (; d + kLanes <= size; d += kLanes) {
          add_values<T, kCount, 1>(out + d, stride, scores, tokens, count, size + d);
        }
        if (d < size) {
          add_values<T, kCount, 0>(out + d, stride, scores, tokens, count, size + d, size - d);
        }
      });
    }
  }
}

// Merges the results of `count` tasks that split one token's keys, and writes its output.
inline void merge(const Batch& b, const Task* tasks, i64 count) {
  for (i64 h = 0; h < b.group; ++h) {
    const i64 row = tasks->first_row + h, offset = h * result_stride(b);
    const float sink = b.sink(b.head(*tasks, row));
    float top = sink;
    for (i64 i = 0; i < count; ++i) top = std::max(top, tasks[i].partial[offset + b.padded]);
    alignas(64) float sum[kMaxHeadSize];
    V total = exp_negative(splat(sink - top));
    for (i64 i = 0; i < count; ++i) {
      const float* part = tasks[i].partial + offset;
      const V fade = exp_negative(splat(part[b.padded] - top));
      total += fade * part[b.padded + 1];
      for (i64 d = 0; d < b.padded; d += kLanes) {
        store(sum + d, load(part + d) * fade + (i ? load(sum + d) : V{}));
      }
    }
    const V inverse = 1.0f / total;
    for (i64 d = 0; d < b.padded; d += kLanes) store(sum + d, load(sum + d) * inverse);
    narrow(b.row_of(b.out, *tasks, row), b.out.type, sum, b.size);
  }
}

}  // namespace hw::HW_ISA::attention::decode
