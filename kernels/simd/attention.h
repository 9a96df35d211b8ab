// Cuts a batch of any mix of requests into tasks for the two attention kernels. How it is cut
// affects only the speed: attention/batch.h fixes the order of every sum.
#pragma once

#include <vector>

#include "simd/attention/decode.h"
#include "simd/attention/prefill.h"

namespace hw::HW_ISA::attention {

// A request goes to the decode kernel if it has one token, or would leave half a strip empty. So do
// drafts in a long context, where the prefill kernel would not repay its copy of every block, or
// would leave threads idle, since it does not share out the keys.
inline bool decodes(const Batch& b, i64 request) {
  const i64 rows = b.queries(request) * b.group;
  if (b.queries(request) == 1 || rows < kLanes) return true;
  if (b.length(request) < 4 * kBlock) return false;
  if (b.threads > b.requests() * b.cache.shape[1]) return rows <= 2 * prefill::kStrip;
  return !kHasAmx && rows <= prefill::kStrip * 3 / 4;
}

// The blocks of keys that the decode kernel has to read.
inline i64 count_decode_blocks(const Batch& b) {
  i64 blocks = 0;
  for (i64 r = 0; r < b.requests(); ++r) {
    if (!decodes(b, r) || b.queries(r) == 0) continue;
    blocks += b.cache.shape[1] * b.task(r, 0, 0, b.queries(r) * b.group).blocks();
  }
  return std::max<i64>(1, blocks);
}

// The query rows of a prefill task: fewer than the most, if that gives each thread about four
// tasks.
inline i64 rows_per_task(const Batch& b) {
  i64 rows = 0;
  for (i64 r = 0; r < b.requests(); ++r)
    rows += decodes(b, r) ? 0 : b.queries(r) * b.query.shape[1];
  if (thread_count() == 1) return prefill::kTaskRows;
  const i64 strips = rows / (4 * thread_count() * prefill::kStrip);
  return std::clamp<i64>(strips * prefill::kStrip, prefill::kStrip, prefill::kTaskRows);
}

struct Plan {
  std::vector<Task> tasks;
  // Each row of the tasks whose keys are cut into several of `tasks`.
  std::vector<std::pair<Task, i64>> shared;
  i64 results = 0;  // The floats that their blocks' results need.

  void add_prefill(const Batch& b, i64 request, i64 kv_head, i64 step) {
    const i64 rows = b.dense_rows(request), count = ceil_div(rows, step);
    // Later rows see more keys. Early and late ones alternate, so that threads get equal shares.
    for (i64 i = 0; i < count; ++i) {
      const i64 row = (i % 2 ? i / 2 : count - 1 - i / 2) * step;
      tasks.push_back(b.task(request, kv_head, row, std::min(step, rows - row)));
    }
    for (i64 row = rows; row < b.queries(request) * b.group; row += tasks.back().rows)
      tasks.push_back(b.task(request, kv_head, row, std::min(step, b.group - row % b.group)));
  }

  void add_decode(const Batch& b, Task whole, i64 most_blocks) {
    const i64 blocks = whole.blocks(), pieces = ceil_div(blocks, most_blocks);
    if (pieces == 1) return tasks.push_back(whole);
    const i64 result_floats = whole.rows * decode::result_stride(b);
    whole.result = results;
    for (i64 row = 0; row < whole.rows; ++row) shared.emplace_back(whole, row);
    for (i64 i = 0; i < pieces; ++i) {
      const i64 first = blocks * i / pieces, last = blocks * (i + 1) / pieces;
      tasks.push_back({whole.request, whole.kv_head, whole.first_row, whole.rows,
                       whole.block_start(first), whole.block_start(last),
                       results + first * result_floats});
    }
    results += blocks * result_floats;
  }
};

// Each memory node holds some of the KV heads, and the tasks on those come together.
inline const Plan& plan_tasks(const Batch& b) {
  static Plan plan;  // Allocating it each time would take longer than making it.
  plan.tasks.clear(), plan.shared.clear(), plan.results = 0;
  const i64 threads = thread_count(), blocks = count_decode_blocks(b), most_rows = rows_per_task(b);
  // About four decode tasks a thread, so that one long request still uses them all.
  const i64 most_blocks = ceil_div(blocks, 4 * threads);
  // With fewer blocks than threads, the query heads that share a block are shared out too.
  const i64 most_heads = ceil_div(b.group, std::max<i64>(1, threads / blocks));
  const i64 heads = b.cache.shape[1], nodes = node_count();
  for (i64 node = 0; node < nodes; ++node) {
    for (i64 r = 0; r < b.requests(); ++r) {
      if (b.queries(r) == 0) continue;
      for (i64 head = heads * node / nodes; head < heads * (node + 1) / nodes; ++head) {
        if (!decodes(b, r)) {
          plan.add_prefill(b, r, head, most_rows);
          continue;
        }
        const i64 rows = b.queries(r) * b.group, step = b.queries(r) == 1 ? most_heads : rows;
        for (i64 row = 0, dense = b.dense_rows(r); row < rows;) {
          const i64 count = std::min(step, row < dense ? dense - row : b.group - row % b.group);
          plan.add_decode(b, b.task(r, head, row, count), most_blocks);
          row += count;
        }
      }
    }
  }
  return plan;
}

// A NaN or an infinity in a value that a query must not see still reaches that query's sums in
// the prefill kernel, as its product with a weight of zero. The decode kernel never reads it.
template <class Prefill, class Decode>
void prefill_or_redo(const Batch& b, const Task& task) {
  if (prefill::attend<Prefill>(b, task)) return;
  for (i64 row = task.first_row; row < task.first_row + task.rows;) {
    const i64 rows = std::min(b.group - row % b.group, task.first_row + task.rows - row);
    decode::attend<Decode>(b, b.task(task.request, task.kv_head, row, rows), nullptr);
    row += rows;
  }
}

template <class Prefill, class Decode = Prefill>
void run_as(const Attention& arguments) {
  Batch b(arguments, kRounded<Prefill>);
  const Plan& plan = plan_tasks(b);
  const std::vector<Task>& tasks = plan.tasks;
  const auto& shared = plan.shared;
  b.results = shared_scratch(plan.results);
  parallel_for(tasks.size(), [&](i64 i) {
    const bool is_narrow = b.is_sparse(tasks[i]) && tasks[i].rows < kLanes;
    if (!decodes(b, tasks[i].request) && !is_narrow)
      return prefill_or_redo<Prefill, Decode>(b, tasks[i]);
    decode::attend<Decode>(b, tasks[i], i + 1 < i64(tasks.size()) ? &tasks[i + 1] : nullptr);
  });
  parallel_rows(shared.size(), plan.results / std::max<i64>(shared.size(), 1),
                [&](i64 first, i64 last) {
                  for (i64 i = first; i < last; ++i)
                    decode::merge(b, shared[i].first, shared[i].second);
                });
}

inline void run(const Attention& a) {
  with_type(a.cache.type,
            [&](auto* tag) { run_as<Floats<std::remove_pointer_t<decltype(tag)>>>(a); });
}

// Returns false, having done nothing, unless a dot product can multiply this cache. That depends on
// nothing in the batch, so a layer always takes the same path.
inline bool run_dotted(const Attention& a) {
  if (a.cache.type == DType::u8) return run_as<PrefillCodes, DecodeCodes>(a), true;
  if constexpr (kHasDot) {
    // The decode kernel reads 16 bytes of a key at a time.
    if (a.cache.type == DType::bf16 && a.query.type == DType::bf16 && a.query.shape[2] % 8 == 0)
      return run_as<Pairs>(a), true;
  } else if constexpr (kLanes >= 8) {  // On x86.
    const i64 size = a.query.shape[2];
    if (a.cache.type == DType::bf16 && a.cache.cols() == size && (size | a.out.shape[2]) % 32 == 0)
      return run_as<LatentShorts>(a), true;
  }
  return false;
}

}  // namespace hw::HW_ISA::attention
