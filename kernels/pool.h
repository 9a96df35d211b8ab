// The thread pool, and scratch memory for its tasks.
#pragma once

#include "tensor.h"

namespace hw {

constexpr int kMaxThreads = 1024;

void set_threads(int count);
int thread_count();  // Within a task, 1.

// For the child of a fork, which has none of its parent's threads.
void forget_threads();

void run_tasks(i64 count, void (*task)(const void* context, i64 index), const void* context);

// Calls `task(i)` for each i below `count`, on all threads, and returns when all are done.
// A thread takes neighbouring indices in order, so memory that they read in turn stays one stream.
// Within a task it is a plain loop, so a task may call a kernel that would otherwise be parallel.
template <class Task>
void parallel_for(i64 count, const Task& task) {
  run_tasks(count, [](const void* t, i64 i) { (*static_cast<const Task*>(t))(i); }, &task);
}

// Calls `body(first, last)` over `rows` rows of `cols` elements, in pieces big enough to share.
template <class Body>
void parallel_rows(i64 rows, i64 cols, const Body& body) {
  // Handing work to another core costs about as much as a pass over this many elements.
  constexpr i64 kGrain = 4096;
  const i64 step = ceil_div(kGrain, std::max<i64>(cols, 1));
  parallel_for(ceil_div(rows, step),
               [&](i64 i) { body(i * step, std::min(rows, (i + 1) * step)); });
}

// Aligned to a cache line, and valid until the next request for the same kind.
float* thread_scratch(i64 floats);  // The calling thread's own.
// Asked for before a parallel_for, and used by all of its tasks.
float* shared_scratch(i64 floats);

}  // namespace hw
