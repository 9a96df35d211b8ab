// Says where the pool's threads run, and puts memory on their nodes.
#include <unistd.h>

#include "ops/check.h"
#include "ops/registry.h"
#include "pool.h"
#include "recorder.h"

namespace hw {
namespace {

// Row i of `cpus` lists the CPUs of thread i, padded with -1. The threads, in order, lie on `nodes`
// memory nodes.
void place_threads(const MaybeTensor& cpus, i64 nodes) {
  require(nodes >= 1 && nodes <= kMaxThreads, "the node count must be from 1 to 1024");
  require(!recorder, "the tasks are being recorded");
  if (cpus) {
    check_ints(*cpus, "cpus", {thread_count(), kAny});
    std::vector<CpuSet> sets(thread_count());
    for (i64 thread = 0; thread < cpus->shape[0]; ++thread) {
      for (i64 i = 0; i < cpus->cols() && cpus->index(thread, i) >= 0; ++i) {
        sets[thread].add(in_range(cpus->index(thread, i), CpuSet::kCapacity, "CPU"));
      }
    }
    require(bind_threads(sets), "the system does not let a thread choose these CPUs");
  }
  set_nodes(nodes);
}
HW_OPERATOR(place_threads);

// `memory` is [repeats, bytes], and has never been written. Each thread writes a zero to every page
// that starts in its part of each row. Linux puts a page on the node of the thread that first
// writes it, so this needs none of the memory policy calls, which containers often forbid.
void touch_pages(const Tensor& memory) {
  check_shape(memory, "memory", {kAny, kAny});
  check_dense_rows(memory, "memory");
  require(memory.type == DType::u8, "memory must be bytes");
  require(!recorder, "the tasks are being recorded");
  const i64 page = sysconf(_SC_PAGESIZE), threads = thread_count();
  on_each_thread([&](i64 thread) {
    for (i64 row = 0; row < memory.shape[0]; ++row) {
      const i64 start = i64(memory.row(row)), last = start + memory.cols() * (thread + 1) / threads;
      for (i64 at = round_up(start + memory.cols() * thread / threads, page); at < last; at += page)
        *reinterpret_cast<volatile char*>(at) = 0;
    }
  });
}
HW_OPERATOR(touch_pages);

}  // namespace
}  // namespace hw
