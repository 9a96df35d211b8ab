// Cuts a batch of any mix of requests into tasks for the two attention kernels.
#pragma once

#include <vector>

#include "simd/attention_decode.h"
#include "simd/attention_prefill.h"

namespace hw::HW_ISA::attention {

// A request goes token by token if it is decoding, or would leave half a strip empty.
inline bool decodes(const Batch& b, i64 request) {
  return b.queries(request) == 1 || b.queries(request) * b.group < kLanes;
}

// Keys per decode task: about four tasks a thread, so that one long request still uses them all.
inline i64 keys_per_task(const Batch& b) {
  i64 keys = 0;
  for (i64 r = 0; r < b.requests(); ++r) {
    const i64 length = b.length(r);
    if (decodes(b, r)) keys += b.queries(r) * b.cache.shape[1] * (length - b.first_key(length - 1));
  }
  return std::max<i64>(2 * decode::kKeys, keys / (4 * thread_count()));
}

inline void run(const Attention& arguments) {
  const Batch b(arguments);
  std::vector<Task> tasks;
  std::vector<std::pair<i64, i64>> merges;  // The first task of a token's head, and how many.
  i64 results = 0;
  const i64 most_keys = keys_per_task(b);
  for (i64 r = 0; r < b.requests(); ++r) {
    const i64 rows = b.queries(r) * b.group, step = decodes(b, r) ? b.group : prefill::kTaskRows;
    for (i64 kv_head = 0; kv_head < b.cache.shape[1]; ++kv_head) {
      for (i64 row = 0; row < rows; row += step) {
        const i64 count = std::min(step, rows - row), first = b.first_key(b.position(r, row));
        const i64 keys = b.last_key(r, b.position(r, row + count - 1)) - first;
        const i64 pieces = decodes(b, r) ? ceil_div(keys, most_keys) : 1;
        if (decodes(b, r)) merges.emplace_back(tasks.size(), pieces), results += pieces;
        for (i64 i = 0; i < pieces; ++i) {
          tasks.push_back({r, kv_head, row, count, first + keys * i / pieces,
                           first + keys * (i + 1) / pieces, nullptr});
        }
      }
    }
  }
  const i64 result_floats = round_up(b.group * decode::result_stride(b), 16);
  float* result = shared_scratch(results * result_floats);
  for (const auto& [first, count] : merges) {
    for (i64 i = 0; i < count; ++i, result += result_floats) tasks[first + i].partial = result;
  }
  with_type(b.cache.type, [&](auto* tag) {
    using T = std::remove_pointer_t<decltype(tag)>;
    parallel_for(tasks.size(), [&](i64 i) {
      tasks[i].partial ? decode::attend<T>(b, tasks[i]) : prefill::attend<T>(b, tasks[i]);
    });
  });
  parallel_rows(merges.size(), b.group * b.size, [&](i64 first, i64 last) {
    for (i64 i = first; i < last; ++i) decode::merge(b, &tasks[merges[i].first], merges[i].second);
  });
}

}  // namespace hw::HW_ISA::attention
