// What the two attention kernels share.
#pragma once

#include "simd/math.h"

namespace hw::HW_ISA::attention {

// Stands for -inf as a running maximum, where inf - inf would give NaN.
constexpr float kLowest = -1e30f;

// Some of one request's queries, against keys [first_key, last_key) of one KV head.
// A query row is a token and one of the query heads that share that KV head.
struct Task {
  i64 request, kv_head;
  i64 first_row, rows;
  i64 first_key, last_key;
  float* partial;  // Where a decode task leaves its result. Null for a prefill task.
};

struct Batch : Attention {
  explicit Batch(const Attention& a)
      : Attention(a),
        size(query.shape[2]),
        padded(round_up(size, kLanes)),
        group(query.shape[1] / cache.shape[1]) {}

  i64 position(i64 request, i64 row) const {
    return length(request) - queries(request) + row / group;
  }

  // A query at `position` sees the keys from the first to just before the last.
  i64 first_key(i64 position) const { return window ? std::max<i64>(0, position + 1 - window) : 0; }
  i64 last_key(i64 request, i64 position) const {
    if (causal) return position + 1;
    return window ? std::min(length(request), position + window) : length(request);
  }

  i64 head(const Task& task, i64 row) const { return task.kv_head * group + row % group; }

  // The row's place in `query` or `out`.
  char* row_of(const Tensor& t, const Task& task, i64 row) const {
    const i64 token = query_starts.index(task.request) + row / group;
    return t.data + (token * t.stride[0] + head(task, row) * t.stride[1]) * size_of(t.type);
  }

  float slope(i64 head) const { return slopes ? *slopes->at<float>(head) : 0.0f; }

  // A sink is one more score, whose value is zero.
  float sink(i64 head) const {
    if (!sinks) return -INFINITY;
    float value[kLanes];
    widen(value, sinks->data + head * size_of(sinks->type), sinks->type, 1);
    return value[0];
  }

  // Finds `count` tokens of the cache, from `first`.
  template <class T>
  void locate(const T** tokens, const Task& task, i64 first, i64 count) const {
    const i64 block_size = cache.shape[2];
    if (!block_table) first += keys.index(task.request);
    for (i64 i = 0, block = first / block_size, offset = first % block_size; i < count; ++block) {
      const T* base =
          cache.at<T>(block_table ? block_table->index(task.request, block) : 0, task.kv_head);
      for (; offset < block_size && i < count; ++offset)
        tokens[i++] = base + offset * cache.stride[2];
      offset = 0;
    }
  }

  // Soft cap and ALiBi. `distance` is the key's position less the query's.
  HW_INLINE V adjust(V score, V slope, V distance) const {
    if (soft_cap > 0) score = soft_cap * tanh(score * (1 / soft_cap));
    return score + slope * distance;
  }

  const i64 size, padded, group;
};

}  // namespace hw::HW_ISA::attention
