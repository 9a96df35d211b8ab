// Attention for many queries. It is bound by arithmetic. With the queries in the lanes, keys and
// values are only ever broadcast, so the cache needs no transposing, and softmax no reduction.
#pragma once

#include "simd/attention_common.h"

namespace hw::HW_ISA::attention::prefill {

// A strip is two vectors of queries. Its tile keeps sums in three quarters of the registers.
constexpr int kStrip = 2 * kLanes;
constexpr int kTileRows = kRegisters * 3 / 8;

// Queries per task, which share the cost of converting keys and values to floats.
constexpr i64 kTaskRows = 128;

// out[Rows, kStrip] = a[Rows, steps] @ b[steps, kStrip]. With `rescale`, one for each half of the
// strip, that product is merged into `out`.
template <int Rows>
void tile(float* out, const Rescale* rescale, const float* a, i64 a_row, i64 a_step, const float* b,
          i64 steps) {
  V sum[Rows][2] = {};
  for (i64 s = 0; s < steps; ++s, a += a_step, b += kStrip) {
    const V low = load(b), high = load(b + kLanes);
    HW_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const V x = splat(a[r * a_row]);
      sum[r][0] = multiply_add(sum[r][0], x, low);
      sum[r][1] = multiply_add(sum[r][1], x, high);
    }
  }
  HW_UNROLL
  for (int r = 0; r < Rows; ++r) {
    HW_UNROLL
    for (int v = 0; v < 2; ++v) {
      float* to = out + r * kStrip + v * kLanes;
      store(to, rescale ? rescale[v].apply(load(to), sum[r][v]) : sum[r][v]);
    }
  }
}

HW_INLINE void product(float* out, const Rescale* rescale, i64 rows, const float* a, i64 a_row,
                       i64 a_step, const float* b, i64 steps) {
  for (i64 r = 0; r < rows; r += kTileRows) {
    with_count<kTileRows>(rows - r, [&](auto n) {
      tile<n()>(out + r * kStrip, rescale, a + r * a_row, a_row, a_step, b, steps);
    });
  }
}

// scores[Rows, kStrip] = scale * keys[Rows, words] @ q[words, kStrip], on pairs of bfloat16.
template <int Rows>
void score_pairs(float* scores, const float* keys, i64 key_stride, const float* q, i64 words,
                 float scale) {
  V sum[Rows][2] = {};
  for (i64 w = 0; w < words; ++w, ++keys, q += kStrip) {
    const U low = load_bits<U>(q), high = load_bits<U>(q + kLanes);
    HW_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const U key = splat_bits(load_bits<uint32_t>(keys + r * key_stride));
      sum[r][0] = dot_pairs(sum[r][0], key, low);
      sum[r][1] = dot_pairs(sum[r][1], key, high);
    }
  }
  HW_UNROLL
  for (int i = 0; i < 2 * Rows; ++i) store(scores + i * kLanes, sum[i / 2][i % 2] * scale);
}

// The same on AMX, for `count` keys. It reads and scores up to 15 more, to fill its last tile.
inline void score_on_amx(float* scores, const float* keys, i64 count, i64 key_stride,
                         const float* q, i64 words, float scale) {
  amx::configure(amx::kRows, amx::kWords);
  for (i64 first = 0; first < count; first += 2 * amx::kRows) {
    with_count<2>(ceil_div(count - first, amx::kRows), [&](auto halves) {
      constexpr int kHalves = halves();
      amx::for_each<2 * kHalves>([](auto t) { amx::zero<t()>(); });
      for (i64 word = 0; word < words; word += amx::kWords) {
        amx::for_each<2>([&](auto v) {
          amx::load<amx::kRight + v()>(q + word * kStrip + v * kLanes, kStrip * 4);
        });
        amx::for_each<kHalves>([&](auto half) {
          amx::load<amx::kLeft + half()>(keys + (first + half * amx::kRows) * key_stride + word,
                                         key_stride * 4);
          amx::multiply_pairs<2 * half(), amx::kLeft + half(), amx::kRight>();
          amx::multiply_pairs<2 * half() + 1, amx::kLeft + half(), amx::kRight + 1>();
        });
      }
      amx::for_each<2 * kHalves>([&](auto t) {
        amx::store<t()>(scores + (first + t / 2 * amx::kRows) * kStrip + t % 2 * kLanes,
                        kStrip * 4);
      });
    });
  }
  for (i64 i = 0; i < count * kStrip; i += kLanes) store(scores + i, load(scores + i) * scale);
}

template <class T>
HW_INLINE void score(const Batch& b, float* scores, const float* keys, i64 count, i64 stride,
                     const float* q) {
  if constexpr (kHasAmx && kPaired<T>) {
    if (fills_amx_rows(b.size))
      return score_on_amx(scores, keys, count, stride, q, b.size / 2, b.scale);
  }
  if constexpr (kPaired<T>) {
    for (i64 t = 0; t < count; t += kTileRows) {
      with_count<kTileRows>(count - t, [&](auto n) {
        score_pairs<n()>(scores + t * kStrip, keys + t * stride, stride, q, b.size / 2, b.scale);
      });
    }
  } else {
    product(scores, nullptr, count, keys, stride, 1, q, b.size);
  }
}

struct Strip {
  float *q, *out;  // [key size, kStrip] and [value size, kStrip]
  i64 first_position, last_position;
  i64 shared_last_key;  // Every query of the strip sees up to just before it.
  alignas(64) float position[kStrip], last_key[kStrip], slope[kStrip], top[kStrip], total[kStrip];
};

template <class T>
void begin(const Batch& b, const Task& task, i64 first, Strip& strip) {
  alignas(64) float queries[kLanes][kMaxHeadSize];
  const float* rows[kLanes];
  const i64 words = b.key_words<T>();
  const i64 last = std::min(first + kStrip, task.first_row + task.rows) - 1;
  strip.first_position = b.position(task.request, first);
  strip.last_position = b.position(task.request, last);
  strip.shared_last_key = b.last_key(task.request, strip.first_position);
  for (int lane = 0; lane < kStrip; ++lane) {
    const i64 r = std::min(first + lane, last), head = b.head(task, r);
    b.read_query<T>(queries[lane % kLanes], task, r);
    rows[lane % kLanes] = queries[lane % kLanes];
    for (i64 w = 0; w < words && lane % kLanes == kLanes - 1; w += 4) {
      U columns[4];
      load_transposed(columns, rows, w);
      for (i64 c = 0; c < 4 && w + c < words; ++c)
        store(strip.q + (w + c) * kStrip + lane + 1 - kLanes, V(columns[c]));
    }
    strip.position[lane] = float(b.position(task.request, r));
    strip.last_key[lane] = float(b.last_key(task.request, b.position(task.request, r)));
    strip.slope[lane] = b.slope(head);
    b.begin_softmax(head, strip.top[lane], strip.total[lane]);
  }
  std::fill_n(strip.out, b.value_size * kStrip, 0.0f);
}

// Turns the scores of keys [first, first + count) into weights, for half a strip, and takes
// them into its running softmax.
inline Rescale block_softmax(const Batch& b, Strip& strip, int lane, float* scores, i64 first,
                             i64 count) {
  const V position = load(strip.position + lane), slope = load(strip.slope + lane);
  const float reach = b.window ? -float(b.window) : -INFINITY;
  const V ahead = load(strip.last_key + lane) - 1 - position;
  // Keys that every query of the strip sees, and whose scores stand as they are.
  const i64 plain_first = b.first_key(strip.last_position);
  const i64 plain_last = b.slopes || b.soft_cap > 0 ? -1 : strip.shared_last_key - 1;
  V top = splat(kLowest);
  scores += lane;
  for (i64 t = 0; t < count; ++t) {
    V score = load(scores + t * kStrip);
    if (first + t < plain_first || first + t > plain_last) {
      const V distance = float(first + t) - position;
      score = distance > ahead ? splat(-INFINITY) : b.adjust(score, slope, distance);
      score = distance > reach ? score : splat(-INFINITY);
      store(scores + t * kStrip, score);
    }
    top = max(top, score);
  }
  V sum[4] = {};
  for (i64 t = 0; t < count; ++t) {
    const V weight = exp_negative(load(scores + t * kStrip) - top), oldest = sum[0];
    store(scores + t * kStrip, weight);
    sum[0] = sum[1], sum[1] = sum[2], sum[2] = sum[3], sum[3] = oldest + weight;
  }
  V running_top = load(strip.top + lane), total = load(strip.total + lane);
  // Paired like this, the chains give the same bits whichever of them took the first key.
  const Rescale rescale =
      merge_softmax(running_top, total, top, (sum[0] + sum[2]) + (sum[1] + sum[3]));
  store(strip.top + lane, running_top);
  store(strip.total + lane, total);
  return rescale;
}

// Writes the strip's outputs, and returns whether they are all finite.
inline bool end(const Batch& b, const Task& task, i64 first, const Strip& strip) {
  const V inverse[2] = {1 / load(strip.total), 1 / load(strip.total + kLanes)};
  const i64 size = b.value_size,
            queries = std::min<i64>(kStrip, task.first_row + task.rows - first);
  V zeros{};
  for (i64 i = 0; i < 2 * size; ++i) {
    const V output = load(strip.out + i * kLanes) * inverse[i % 2];
    store(strip.out + i * kLanes, output);
    zeros += 0 * output;
  }
  alignas(64) float outputs[4][kMaxHeadSize];
  for (i64 lane = 0; lane < queries; lane += 4) {
    for (i64 d = 0; d < size; d += kLanes) {
      const float* rows[kLanes];
      for (int i = 0; i < kLanes; ++i) rows[i] = strip.out + std::min(d + i, size - 1) * kStrip;
      U columns[4];
      load_transposed(columns, rows, lane);
      for (int c = 0; c < 4; ++c) store(outputs[c] + d, V(columns[c]));
    }
    for (i64 c = 0; c < 4 && lane + c < queries; ++c)
      narrow(b.row_of(b.out, task, first + lane + c), b.out.type, outputs[c], size);
  }
  return sum_of(zeros) == 0;
}

// Multiplies each key's scores or weights by its scale.
inline void apply_scales(float* scores, const float* scales, i64 count) {
  for (i64 i = 0; i < 2 * count; ++i) {
    store(scores + i * kLanes, load(scores + i * kLanes) * scales[i / 2]);
  }
}

// Where read_token puts the value. The key comes first.
template <class T>
i64 value_place(const Batch& b) {
  return kPaired<T> ? round_up(b.key_words<T>(), kLanes) : b.value_offset;
}

// Converts a token of the cache to floats, but for a key that is scored in pairs.
template <class T>
HW_INLINE void read_token(float* to, const T* token, const Batch& b) {
  const Tensor& cache = b.cache;
  if constexpr (kPaired<T>) {
    std::memcpy(to, token, b.size * sizeof(T));
    widen(to + value_place<T>(b), token + b.value_offset, cache.type, b.value_size);
  } else if constexpr (kQuantized<T>) {
    const i64 width = cache.cols() - kKvScaleBytes;
    for (i64 d = 0; d < width; d += kLanes) {
      // The last vector overlaps the one before, which is faster than loading a part of one.
      const i64 at = std::max<i64>(0, std::min(d, width - kLanes));
      store(to + at, load(token + at, width));
    }
  } else {
    widen(to, token, cache.type, cache.cols());
  }
}

// Returns whether every output is finite.
template <class T>
bool attend(const Batch& b, const Task& task) {
  const i64 strip_count = ceil_div(task.rows, kStrip),
            strip_floats = (b.size + b.value_size) * kStrip;
  // An odd number of cache lines between tokens, so that a column of them spans all of L1's sets.
  const i64 stride =
      round_up(kPaired<T> ? value_place<T>(b) + b.value_size : b.cache.cols(), 32) + 16;
  float* scores =
      thread_scratch(kBlock * (kStrip + stride) +
                     std::max(strip_count * strip_floats, kHasAmx * amx::kRows * stride));
  float* kv = scores + kBlock * kStrip;
  Strip strips[kTaskRows / kStrip];
  // A head's rows lie far apart, where the processor's own prefetcher does not follow.
  for (i64 row = task.first_row; row < task.first_row + task.rows; ++row) {
    const uintptr_t query = uintptr_t(b.row_of(b.query, task, row));
    for (i64 at = 0; at < b.size * size_of(b.query.type); at += kCacheLine) prefetch(query + at);
  }
  for (i64 s = 0; s < strip_count; ++s) {
    strips[s].q = kv + kBlock * stride + s * strip_floats;
    strips[s].out = strips[s].q + b.size * kStrip;
    begin<T>(b, task, task.first_row + s * kStrip, strips[s]);
  }
  for (i64 block = 0; block < task.blocks(); ++block) {
    const T* tokens[kBlock];
    const i64 first = task.block_start(block), count = task.block_start(block + 1) - first;
    b.locate(tokens, task, first, count);
    for (i64 t = 0; t < count; ++t) read_token(kv + t * stride, tokens[t], b);
    Scales scales;
    b.read_scales(scales, tokens, count);
    for (i64 s = 0; s < strip_count; ++s) {
      Strip& strip = strips[s];
      const i64 from = std::max(first, b.first_key(strip.first_position));
      const i64 keys =
          std::min(first + count, b.last_key(task.request, strip.last_position)) - from;
      if (keys <= 0) continue;
      const float* key = kv + (from - first) * stride;
      score<T>(b, scores, key, keys, stride, strip.q);
      if (kQuantized<T>) apply_scales(scores, scales.key + from - first, keys);
      const Rescale rescale[2] = {block_softmax(b, strip, 0, scores, from, keys),
                                  block_softmax(b, strip, kLanes, scores, from, keys)};
      if (kQuantized<T>) apply_scales(scores, scales.value + from - first, keys);
      product(strip.out, rescale, b.value_size, key + value_place<T>(b), 1, stride, scores, keys);
    }
  }
  bool finite = true;
  for (i64 s = 0; s < strip_count; ++s)
    finite &= end(b, task, task.first_row + s * kStrip, strips[s]);
  return finite;
}

}  // namespace hw::HW_ISA::attention::prefill
