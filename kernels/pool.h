// The thread pool, and scratch memory for its tasks.
#pragma once

#include <vector>

#include "affinity.h"
#include "streams.h"
#include "tensor.h"

namespace hw {

constexpr int kMaxThreads = 1024;

// A new count undoes bind_threads and set_nodes.
void set_threads(int count);
int thread_count();  // Within a task, 1.

// Says that the threads, in order, lie on this many memory nodes. The first node holds the first
// part of every weight's outputs and of the KV heads, so work on them is cut in that order.
void set_nodes(int count);
int node_count();  // Within a task, 1.

// Keeps each thread on its own set of CPUs. Returns whether the system allowed it.
bool bind_threads(const std::vector<CpuSet>& cpus);

// For the child of a fork, which has none of its parent's threads.
void forget_threads();

// Says that the next job reads this weight. After it, threads that wait fetch the weight after
// that.
void about_to_stream(const Upcoming& weight);

using TaskFunction = void (*)(const void* context, i64 index);
void run_tasks(i64 count, TaskFunction task, const void* context);
void run_on_each_thread(TaskFunction task, const void* context);

// Calls `task(i)` for each i below `count`, on all threads, and returns when all are done.
// A thread takes neighbouring indices in order, so memory that they read in turn stays one stream.
// Within a task it is a plain loop, so a task may call a kernel that would otherwise be parallel.
template <class Task>
void parallel_for(i64 count, const Task& task) {
  run_tasks(count, [](const void* t, i64 i) { (*static_cast<const Task*>(t))(i); }, &task);
}

// Calls `task(i)` on thread i, for every thread. Unlike parallel_for, it waits for a slow one.
template <class Task>
void on_each_thread(const Task& task) {
  run_on_each_thread([](const void* t, i64 i) { (*static_cast<const Task*>(t))(i); }, &task);
}

// Handing work to another core costs about as much as a pass over this many elements.
constexpr i64 kGrain = 4096;

// Calls `body(first, last)` over `rows` rows of `cols` elements, in pieces big enough to share.
template <class Body>
void parallel_rows(i64 rows, i64 cols, const Body& body) {
  const i64 step = ceil_div(kGrain, std::max<i64>(cols, 1));
  parallel_for(ceil_div(rows, step),
               [&](i64 i) { body(i * step, std::min(rows, (i + 1) * step)); });
}

// Aligned to a cache line, and valid until the next request for the same kind.
float* thread_scratch(i64 floats);  // The calling thread's own.
// Asked for before a parallel_for, and used by all of its tasks.
float* shared_scratch(i64 floats);

}  // namespace hw
