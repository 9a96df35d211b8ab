// Attention for many queries. It is bound by arithmetic. With the queries in the lanes, keys and
// values are only ever broadcast, and softmax needs no reduction.
#pragma once

#include "simd/attention/prefill_block.h"

namespace hw::HW_ISA::attention::prefill {

// Queries per task, which share the cost of fetching and converting each block. With heads of 128,
// their queries and outputs take half of a typical L2.
constexpr i64 kTaskRows = 16 * kStrip;

template <class A>
void begin(const Batch& b, const Task& task, i64 first, Strip& strip) {
  alignas(64) float queries[kLanes][kMaxQueryWords];
  const float* rows[kLanes];
  const i64 last = std::min(first + kStrip, task.first_row + task.rows) - 1;
  strip.task = &task;
  strip.first_position = b.position(task.request, first);
  strip.last_position = b.position(task.request, last);
  strip.shared_last_key = b.last_key(task.request, strip.first_position);
  for (int lane = 0; lane < kStrip; ++lane) {
    const i64 r = std::min(first + lane, last), head = b.head(task, r);
    const QuerySteps steps = b.read_query<A>(queries[lane % kLanes], task, r);
    rows[lane % kLanes] = queries[lane % kLanes];
    if (lane % kLanes == kLanes - 1)
      transpose(strip.q + lane + 1 - kLanes, kStrip, rows, b.query_words<A>());
    strip.query_step[0][lane] = steps[0], strip.query_step[1][lane] = steps[1];
    strip.position[lane] = float(b.position(task.request, r));
    strip.last_key[lane] = float(b.last_key(task.request, b.position(task.request, r)));
    strip.slope[lane] = b.slope(head);
    b.begin_softmax(head, strip.top[lane], strip.total[lane]);
  }
  std::fill_n(strip.out, b.value_size * kStrip, 0.0f);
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
      for (int i = 0; i < kLanes; ++i)
        rows[i] = strip.out + std::min(d + i, size - 1) * kStrip + lane;
      transpose(outputs[0] + d, kMaxHeadSize, rows, 4);
    }
    for (i64 c = 0; c < 4 && lane + c < queries; ++c)
      narrow(b.row_of(b.out, task, first + lane + c), b.out.type, outputs[c], size);
  }
  return sum_of(zeros) == 0;
}

// Returns whether every output is finite.
template <class A>
bool attend(const Batch& b, const Task& task) {
  const i64 strip_count = ceil_div(task.rows, kStrip), query_floats = b.query_words<A>() * kStrip;
  const i64 strip_floats = query_floats + b.value_size * kStrip;
  Workspace<A> workspace(b, strip_count * strip_floats);
  Strip strips[kTaskRows / kStrip];
  // A head's rows lie far apart, where the processor's own prefetcher does not follow.
  for (i64 row = task.first_row; row < task.first_row + task.rows; ++row) {
    const uintptr_t query = uintptr_t(b.row_of(b.query, task, row));
    for (i64 at = 0; at < b.size * size_of(b.query.type); at += kCacheLine) prefetch(query + at);
  }
  for (i64 s = 0; s < strip_count; ++s) {
    strips[s].q = workspace.more + s * strip_floats;
    strips[s].out = strips[s].q + query_floats;
    begin<A>(b, task, task.first_row + s * kStrip, strips[s]);
  }
  Block<typename A::Element> blocks[2];
  b.locate(blocks[0], task, 0);
  for (i64 i = 0; i < task.blocks(); ++i) {
    auto &block = blocks[i % 2], &later = blocks[(i + 1) % 2];
    workspace.read(block);
    later.first = later.last = 0;
    if (i + 1 < task.blocks()) b.locate(later, task, i + 1);
    Prefetcher ahead(later, b.token_bytes, strip_count * (kBlock + b.value_size));
    for (Strip* strip = strips; strip < strips + strip_count; ++strip) {
      const i64 first = std::max(block.first, b.first_key(strip->first_position) - block.start);
      const i64 last =
          std::min(block.last, b.last_key(task.request, strip->last_position) - block.start);
      if (first < last) workspace.attend(*strip, first, last, ahead);
    }
  }
  bool finite = true;
  for (i64 s = 0; s < strip_count; ++s)
    finite &= end(b, task, task.first_row + s * kStrip, strips[s]);
  return finite;
}

}  // namespace hw::HW_ISA::attention::prefill
