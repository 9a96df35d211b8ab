// Runs seeded jobs of every size on the pool, and exits with 1 unless each task ran exactly once.
// The tasks' memory is plain, so ThreadSanitizer sees any hand-over that the pool fails to order.
// Usage: pool_stress THREADS JOBS
#include <cstdio>
#include <cstdlib>
#include <random>
#include <set>
#include <stdexcept>
#include <thread>

#include "pool.h"

using namespace hw;

void check(bool condition, const char* what) {
  if (!condition) std::puts(what), std::exit(1);
}

int main(int, char** argv) {
  const int threads = std::atoi(argv[1]), jobs = std::atoi(argv[2]);
  std::mt19937 random(threads);
  set_threads(threads);
  for (int job = 0; job < jobs; ++job) {
    const i64 count = random() % (job % 2 ? 2 * threads : 9 * threads + 20);
    const i64 slow = random() % (8 * count + 1), failing = job % 13 ? -1 : random() % (count + 1);
    std::vector<int> runs(2 * count);
    bool failed = false;
    // Weights that come round again, at addresses where there is no memory.
    const i64 weight = job % 7;
    about_to_stream({uintptr_t(weight + 1) << 20, 1 + weight * weight * 50, 96 << weight, 4});
    try {
      parallel_for(count, [&](i64 task) {
        if (task == slow) std::this_thread::sleep_for(std::chrono::microseconds(600));
        if (count > 1) check(thread_count() == 1, "a task could start a job of its own");
        parallel_for(2, [&](i64 half) { ++runs[2 * task + half]; });
        if (task == failing) throw std::runtime_error("a task failed");
      });
    } catch (const std::runtime_error&) {
      failed = true;
    }
    check(failed == (failing >= 0 && failing < count), "a failure was lost or made up");
    check(std::count(runs.begin(), runs.end(), 1) == 2 * count, "a task did not run exactly once");
    if (job % 50 == 0) {
      std::vector<std::thread::id> ids(threads);
      on_each_thread([&](i64 thread) { ids[thread] = std::this_thread::get_id(); });
      check(ids[0] == std::this_thread::get_id(), "the caller is not thread 0");
      check(std::set(ids.begin(), ids.end()).size() == ids.size(), "a thread took another's task");
      std::this_thread::sleep_for(std::chrono::milliseconds(1));  // The others fall asleep.
    }
    if (job % 400 == 399) set_threads(1), set_threads(threads);
  }
  set_threads(1);
}
