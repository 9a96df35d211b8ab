// What the two attention kernels share, the order of their arithmetic above all.
//
// A query's output has the same bits whichever kernel computes it, and whatever else is in the
// batch, because both take these steps:
//  1. The keys are cut into blocks, at positions that are multiples of kBlock.
//  2. A score is one chain of multiply-adds along the head dimension. With the bfloat16 dot
//     product, each link takes two elements, or 32 on AMX, and the scale is applied after the
//     chain.
//  3. A block's weights are taken against that block's own highest score. They are summed in four
//     interleaved chains, and the weighted values in one chain, in the order of the keys. Its links
//     take as many keys as a score's take elements, from positions that are multiples of that.
//  4. The blocks' results are merged in order, by merge_softmax.
// In an 8-bit or a rounded latent cache the chains are exact sums of integers. A key's scale
// multiplies its score. A value's multiplies its weight, which is then rounded against the largest
// in the block. A key or a whole block that the query must not see adds exact zeros, and so changes
// nothing.
#pragma once

#include <array>
#include <numeric>

#include "simd/attention/arithmetic.h"
#include "simd/attention/block.h"

namespace hw::HW_ISA::attention {

// Stands for -inf as a running maximum, where inf - inf would give NaN.
constexpr float kLowest = -1e30f;

// See Batch::query_words.
constexpr i64 kMaxQueryWords = 2 * kMaxHeadSize;

// What the earlier blocks' weighted values and a new block's are each multiplied by.
struct Rescale {
  V earlier, block;
  HW_INLINE V apply(V earlier_sum, V block_sum) const {
    return fused(earlier_sum * earlier, block_sum, block);
  }
};

// Takes a block into the running highest score and the running sum of the weights.
HW_INLINE Rescale merge_softmax(V& top, V& total, V block_top, V block_total) {
  const V new_top = max(top, block_top);
  const Rescale rescale{exp_negative(top - new_top), exp_negative(block_top - new_top)};
  top = new_top;
  total = rescale.apply(total, block_total);
  return rescale;
}

// Some of one request's queries, against keys [first_key, last_key) of one KV head.
// A query row is a token and one of the query heads that share that KV head.
struct Task {
  i64 request, kv_head;
  i64 first_row, rows;
  i64 first_key, last_key;
  // Where in Batch::results it leaves each block's result, if it has only some of a token's keys.
  i64 result = -1;

  i64 blocks() const { return ceil_div(last_key, kBlock) - first_key / kBlock; }
  i64 block_start(i64 block) const {
    return std::clamp((first_key / kBlock + block) * kBlock, first_key, last_key);
  }
};

// A stretch of a query, and the stretch of a token that it multiplies. There is one, but for an
// 8-bit or a rounded latent cache: its key is only the rotary part, and the query multiplies its
// value too.
struct Part {
  i64 in_query, in_token, size;
};

// What an integer of 1 stands for, in each part of a query.
using QuerySteps = std::array<float, 2>;

// What kLargestQuery stands for. Against rounded latents, it is also the sum of the magnitudes that
// must keep a score within 31 bits, each of them rounded up by as much as a half.
template <class A>
float query_reach(const float* numbers, i64 size) {
  const float largest = largest_magnitude(numbers, size);
  if constexpr (!kRounded<A>) return largest;
  constexpr float kLargestSum = INT32_MAX / kLargestLatent - kMaxHeadSize;
  V sum{};
  for (i64 d = 0; d < size; d += kLanes) sum -= minus_abs(load(numbers + d));
  return std::max(largest, sum_of(sum) * (kLargestQuery / kLargestSum));
}

struct Batch : Attention {
  Batch(const Attention& a, bool rounded)
      : Attention(a),
        size(query.shape[2]),
        value_size(out.shape[2]),
        group(query.shape[1] / cache.shape[1]),
        token_bytes(cache.cols() * size_of(cache.type)),
        trailer_offset(cache.cols() - (cache.type == DType::u8) * kKvTrailerBytes),
        part_count(trailer_offset == size && (cache.type == DType::u8 || rounded) ? 2 : 1),
        value_offset(cache.cols() == size && !rounded ? 0 : trailer_offset - value_size) {
    parts[0] = {size - (part_count == 2 ? value_offset : size), 0,
                part_count == 2 ? value_offset : size};
    parts[1] = {0, value_offset, part_count == 2 ? value_size : 0};
    copy_end();
  }

  i64 position(i64 request, i64 row) const {
    return length(request) - queries(request) + row / group;
  }

  // A query at `position` sees the keys from the first to just before the last.
  i64 first_key(i64 position) const { return window ? std::max<i64>(0, position + 1 - window) : 0; }
  i64 last_key(i64 request, i64 position) const {
    if (visible)
      return visible->index(query_starts.index(request + 1) - length(request) + position);
    if (causal) return chosen ? std::min(position + 1, chosen->cols()) : position + 1;
    return window ? std::min(length(request), position + window) : length(request);
  }

  // A request's first rows, which see every key before them. Each later token sees the keys that
  // were chosen for it, as if those were the request's first, and so needs a task of its own.
  i64 dense_rows(i64 request) const {
    const i64 tokens = queries(request);
    return group *
           (chosen ? std::clamp<i64>(chosen->cols() - position(request, 0), 0, tokens) : tokens);
  }
  bool is_sparse(const Task& task) const {
    return chosen && task.first_row >= dense_rows(task.request);
  }

  // These rows, against every key that one of them sees.
  Task task(i64 request, i64 kv_head, i64 first_row, i64 rows) const {
    const i64 first = first_key(position(request, first_row));
    const i64 last = last_key(request, position(request, first_row + rows - 1));
    return {request, kv_head, first_row, rows, first, last};
  }

  i64 head(const Task& task, i64 row) const { return task.kv_head * group + row % group; }

  // The row's place in `query` or `out`.
  char* row_of(const Tensor& t, const Task& task, i64 row) const {
    const i64 token = query_starts.index(task.request) + row / group;
    return t.data + (token * t.stride[0] + head(task, row) * t.stride[1]) * size_of(t.type);
  }

  // The 32-bit words of a part of a key, or of one plane of that part of a query.
  template <class A>
  i64 plane_words(i64 part) const {
    return round_up(ceil_div(parts[part].size, A::kPerWord), 16);
  }

  // Each plane of each part. After planes comes the first part again, an integer to a word.
  template <class A>
  i64 query_words() const {
    return A::kPlanes * (plane_words<A>(0) + plane_words<A>(1)) +
           (A::kPlanes == 2) * round_up(parts[0].size, 16);
  }

  // Writes a query as A multiplies it, with zeros after each plane. Only floats are scaled here.
  // `integers` gets the first part of a query that is rounded to them.
  template <class A>
  QuerySteps read_query(float* to, const Task& task, i64 row, int32_t* integers = nullptr) const {
    const char* from = row_of(query, task, row);
    if (kQuantized<A> || size % 32) std::fill_n(to, query_words<A>(), 0.0f);
    QuerySteps steps{};
    if constexpr (kPaired<A>) {
      std::memcpy(to, from, size * sizeof(BF16));
    } else if constexpr (!kQuantized<A>) {
      widen(to, from, query.type, size);
      for (i64 d = 0; d < size; d += kLanes) store(to + d, load(to + d) * scale);
    } else {
      float* whole = to + A::kPlanes * (plane_words<A>(0) + plane_words<A>(1));
      for (i64 p = 0; p < part_count; to += A::kPlanes * plane_words<A>(p++)) {
        alignas(64) float numbers[kMaxHeadSize];
        widen(numbers, from + parts[p].in_query * size_of(query.type), query.type, parts[p].size);
        const V step = step_for(splat(query_reach<A>(numbers, parts[p].size)), kLargestQuery);
        steps[p] = step[0] * scale;
        for (i64 d = 0; d < parts[p].size; d += kLanes) {
          const U rounded = round_to_integer(load(numbers + d), 1 / step) - U(splat(kRounder));
          store_along<A>(to, plane_words<A>(p), d, rounded);
          if (p == 0 && A::kPlanes == 2) store(whole + d, V(rounded));
          if (p == 0 && integers) std::memcpy(integers + d, &rounded, sizeof rounded);
        }
      }
    }
    return steps;
  }

  float slope(i64 head) const { return slopes ? *slopes->at<float>(head) : 0.0f; }

  // The highest score and the sum of the weights before any key. A sink is one more score, whose
  // value is zero.
  void begin_softmax(i64 head, float& top, float& total) const {
    float sink[kLanes] = {-INFINITY};
    if (sinks) widen(sink, sinks->data + head * size_of(sinks->type), sinks->type, 1);
    top = std::max(sink[0], kLowest);
    total = top > kLowest ? 1.0f : 0.0f;
  }

  // Finds the task's keys in its block number `number`.
  template <class T>
  void locate(Block<T>& found, const Task& task, i64 number) const {
    i64 first = task.block_start(number);
    found.start = first / kBlock * kBlock;
    found.keep(first - found.start, task.block_start(number + 1) - found.start);
    const i64 block_size = cache.shape[2], stride = cache.stride[2];
    if (!block_table) first += keys.index(task.request);
    const T **to = found.tokens + found.first, **const end = found.tokens + found.last;
    if (is_sparse(task)) {
      const i64 token = query_starts.index(task.request) + task.first_row / group;
      for (const int32_t* key = chosen->at<int32_t>(token, first); to < end; ++key) {
        const i64 block = quotient(*key, block_size);
        *to++ = cache.at<T>(block_table->index(task.request, block), task.kv_head,
                            *key - block * block_size);
      }
    }
    for (i64 block = first / block_size, offset = first % block_size; to < end; ++block) {
      const T* base =
          cache.at<T>(block_table ? block_table->index(task.request, block) : 0, task.kv_head);
      for (; offset < block_size && to < end; ++offset) *to++ = base + offset * stride;
      offset = 0;
    }
    for (to = found.tokens + found.first; near_end_ && to < end; ++to) {
      const i64 place = reinterpret_cast<const char*>(*to) - near_end_;
      if (place >= 0) *to = reinterpret_cast<const T*>(end_copy_ + place);
    }
  }

  template <class T>
  void read_scales(Scales& scales, const T* const* tokens, i64 first, i64 last) const {
    for (i64 t = first; t < last; ++t) {
      const Trailer trailer = load_bits<Trailer>(tokens[t] + trailer_offset);
      scales.key[t] = from_bfloat16(trailer.key_scale);
      scales.value[t] = from_bfloat16(trailer.value_scale);
    }
  }

  // Soft cap and ALiBi. `distance` is the key's position less the query's.
  HW_INLINE V adjust(V score, V slope, V distance) const {
    if (soft_cap > 0) score = soft_cap * tanh(score * (1 / soft_cap));
    return fused(score, slope, distance);
  }

  // Adds RelativeBias to the scores of `count` keys from `key`, which lie `stride` floats apart.
  void add_bias(float* scores, i64 stride, const Task& task, i64 row, i64 key, i64 count) const {
    const i64 first = query_starts.index(task.request), reach = bias->buckets.shape[0] / 2;
    const int32_t* buckets = bias->buckets.at<int32_t>(reach);
    const float* own = bias->by_query.at<float>(first + row, task.kv_head);
    const MaybeTensor& by_key = bias->by_key;
    const float* others = by_key ? by_key->at<float>(first, task.kv_head) : nullptr;
    const i64 pitch = by_key ? by_key->stride[0] : 0;
    for (i64 last = std::min(key + count, length(task.request)); key < last; ++key) {
      const i64 column = buckets[std::clamp(key - row, -reach, reach)];
      *scores += others ? own[column] + others[key * pitch + column] : own[column];
      scores += stride;
    }
  }

  const i64 size, value_size;  // Of a query and of an output.
  const i64 group, token_bytes;
  const i64 trailer_offset;  // The elements of a token's key and value.
  const i64 part_count, value_offset;
  const i64 threads = thread_count();
  Part parts[2];
  float* results = nullptr;

 private:
  // The tokens that are last in the cache's memory are read from a copy, which has room after it.
  void copy_end() {
    if ((size | value_size) % kOverread == 0) return;
    i64 bytes = token_bytes;
    for (int dim = 0; dim < 3; ++dim) {
      if (cache.shape[dim] == 0) return;
      bytes += (cache.shape[dim] - 1) * cache.stride[dim] * size_of(cache.type);
    }
    const i64 room = kOverread * size_of(cache.type), copied = std::min(bytes, token_bytes + room);
    near_end_ = cache.data + bytes - copied;
    std::fill_n(std::copy_n(near_end_, copied, end_copy_), room, 0);
  }

  const char* near_end_ = nullptr;
  alignas(64) char end_copy_[kMostTokenBytes + kOverread * sizeof(float)];
};

}  // namespace hw::HW_ISA::attention
