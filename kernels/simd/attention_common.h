// What the two attention kernels share, the order of their arithmetic above all.
//
// A query's output has the same bits whichever kernel computes it, and whatever else is in the
// batch, because both take these steps:
//  1. The keys are cut into blocks, at positions that are multiples of kBlock.
//  2. A score is one chain of multiply-adds along the head dimension. With the bfloat16 dot
//     product, each link takes two elements, or 32 on AMX, and the scale is applied after the
//     chain.
//  3. A block's weights are taken against that block's own highest score. They are summed in four
//     interleaved chains, and the weighted values in one chain, in the order of the keys.
//  4. The blocks' results are merged in order, by merge_softmax.
// In an 8-bit cache the chains run on the codes. A key's scale multiplies its score, and a value's
// multiplies its weight, once the weights have been summed.
// A key or a whole block that the query must not see adds exact zeros, and so changes nothing.
#pragma once

#include "simd/amx.h"
#include "simd/math.h"
#include "simd/quantized_kv.h"

namespace hw::HW_ISA::attention {

// An element of a bfloat16 cache that is scored with the dot-product instruction. Queries and keys
// then stay in bfloat16, two to each 32-bit word. The weights stay in float32, because rounding
// them would cost accuracy.
enum class Paired : uint16_t {};

template <class T>
constexpr bool kPaired = std::is_same_v<T, Paired>;

HW_INLINE V load(const Paired* p) { return load(reinterpret_cast<const BF16*>(p)); }

// AMX, where there is any, computes the scores of paired keys that fill whole rows of a tile.
constexpr bool fills_amx_rows(i64 key_size) { return key_size % (2 * amx::kWords) == 0; }

// Stands for -inf as a running maximum, where inf - inf would give NaN.
constexpr float kLowest = -1e30f;

// Whole tiles of either kernel, and enough keys to amortise merging them.
constexpr i64 kBlock = 96;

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

// Those of one block's tokens, in an 8-bit cache.
struct Scales {
  // With room for a vector that starts at the last token.
  float key[kBlock + kLanes], value[kBlock + kLanes];
};

struct Batch : Attention {
  explicit Batch(const Attention& a)
      : Attention(a),
        size(query.shape[2]),
        value_size(out.shape[2]),
        value_offset(cache.cols() == size ? 0 : size + (cache.type == DType::u8) * kKvScaleBytes),
        padded(round_up(value_size, kLanes)),
        group(query.shape[1] / cache.shape[1]) {}

  i64 position(i64 request, i64 row) const {
    return length(request) - queries(request) + row / group;
  }

  // A query at `position` sees the keys from the first to just before the last.
  i64 first_key(i64 position) const { return window ? std::max<i64>(0, position + 1 - window) : 0; }
  i64 last_key(i64 request, i64 position) const {
    if (visible)
      return visible->index(query_starts.index(request + 1) - length(request) + position);
    if (causal) return position + 1;
    return window ? std::min(length(request), position + window) : length(request);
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

  // The 32-bit words of a query or a key, as the scores take them.
  template <class T>
  i64 key_words() const {
    return kPaired<T> ? size / 2 : size;
  }

  // Copies a query as pairs, or else converts it to floats and scales it.
  template <class T>
  void read_query(float* to, const Task& task, i64 row) const {
    if constexpr (kPaired<T>) {
      std::memcpy(to, row_of(query, task, row), size * sizeof(T));
    } else {
      widen(to, row_of(query, task, row), query.type, size);
      for (i64 d = 0; d < size; d += kLanes) store(to + d, load(to + d) * scale);
    }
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

  template <class T>
  void read_scales(Scales& scales, const T* const* tokens, i64 count) const {
    if constexpr (kQuantized<T>) {
      for (i64 t = 0; t < count; ++t) {
        scales.key[t] = scale_at(tokens[t] + size);
        scales.value[t] = scale_at(tokens[t] + value_offset + value_size);
      }
      store(scales.key + count, V{});
      store(scales.value + count, V{});
    }
  }

  // Soft cap and ALiBi. `distance` is the key's position less the query's.
  HW_INLINE V adjust(V score, V slope, V distance) const {
    if (soft_cap > 0) score = soft_cap * tanh(score * (1 / soft_cap));
    return fused(score, slope, distance);
  }

  const i64 size, value_size, value_offset;  // Of a key, of a value, and the value's place.
  const i64 padded;                          // A value's size in whole vectors.
  const i64 group;
  float* results = nullptr;
};

}  // namespace hw::HW_ISA::attention
