// A job ends when its tasks are done, not when every thread has checked in. So a thread that the
// system has descheduled (to run the API server, say) holds up nothing but the task in its hands.
//
// No step of a job costs one thread time in proportion to the number of threads. The caller only
// publishes the job's size, from which each member works out its own share (see job.h). Members
// wake each other along a tree, and count finished tasks in groups.
#include "pool.h"

#include <pthread.h>

#include <atomic>
#include <cstdlib>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

#include "job.h"
#include "recorder.h"
#include "waiting.h"

namespace hw {
namespace {

// Waking a sleeping thread takes a few microseconds, and it starts some tens later.
constexpr i64 kWokenByEach = 8;

// This many members count their finished tasks on one cache line.
constexpr i64 kGroup = 16;

thread_local bool in_task = false;

// Every task has a ticket, and a job's tickets follow those of the job before. A share remembers
// only the next ticket to give out. So it needs no resetting, and a thread that wakes late, with an
// earlier job in mind, can claim nothing.
class alignas(64) Share {
 public:
  // One of the tickets from `first` to just before `last`, or -1.
  i64 claim(i64 first, i64 last) {
    for (i64 seen = next_.load(std::memory_order_relaxed);;) {
      const i64 ticket = std::max(seen, first);
      if (ticket >= last) return -1;
      if (next_.compare_exchange_weak(seen, ticket + 1, std::memory_order_relaxed)) return ticket;
    }
  }

 private:
  std::atomic<i64> next_{0};
};

struct alignas(64) Counter {
  std::atomic<i64> value{0};
};

class Pool {
 public:
  explicit Pool(int size)
      : size_(size),
        // With more threads than CPUs, one that spins takes the core from one that has work.
        spins_(size <= CpuSet::of_this_thread().size()),
        shares_(size),
        started_(size),
        finished_in_group_(ceil_div(size, kGroup)) {}

  ~Pool() {
    stopping_ = true;
    for (Signal& signal : started_) signal.notify();
    for (std::thread& thread : threads_) thread.join();
  }

  void run(i64 count, TaskFunction task, const void* context) {
    // The caller is not bound, because every thread that Python starts would inherit that. It is
    // only moved back to its own CPUs when it has strayed.
    if (caller_cpus_ && !caller_cpus_->has(sched_getcpu())) Confinement{*caller_cpus_};
    run(count, task, context, /*stealing=*/true);
  }

  void run_on_each(TaskFunction task, const void* context) {
    std::optional<Confinement> confinement;
    if (caller_cpus_) confinement.emplace(*caller_cpus_);
    run(size_, task, context, /*stealing=*/false);
  }

  void expect(const Upcoming& weight) {
    const i64 fields[] = {i64(weight.data), weight.panels, weight.panel_bytes, weight.most_streams};
    for (int i = 0; i < 4; ++i) upcoming_[i].store(fields[i], std::memory_order_relaxed);
  }

  void keep_caller_on(const CpuSet& cpus) { caller_cpus_ = cpus; }

 private:
  void run(i64 count, TaskFunction task, const void* context, bool stealing) {
    while (i64(threads_.size()) + 1 < size_) {
      threads_.emplace_back([this, self = threads_.size() + 1] { serve(self); });
    }
    const i64 begin = end_.load(std::memory_order_relaxed), end = begin + count;
    task_ = task;
    context_ = context;
    if (!stealing) end_without_stealing_.store(end, std::memory_order_relaxed);
    begin_.store(begin, std::memory_order_relaxed);
    end_ = end;
    work(0, begin, end);
    all_finished_.wait(spins_, [&] { return finished_.value == end; });
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

  void serve(i64 self) {
    pthread_setname_np(pthread_self(), "hw-kernels");
    Preloader preloader;
    for (i64 end = 0; !stopping_;) {
      if (spins_) preload(preloader, self, end);
      started_[self].wait(spins_, [&] { return end_ != end || stopping_; });
      end = end_;
      // If this is already the start of a later job, the one that ends at `end` is over.
      const i64 begin = begin_.load(std::memory_order_relaxed);
      if (begin < end) work(self, begin, end);
    }
  }

  // Until the job after the one that ends at `end` begins.
  void preload(Preloader& preloader, i64 self, i64 end) {
    // Fields of two weights may get mixed, which only wastes the fetching.
    const auto field = [&](int i) { return upcoming_[i].load(std::memory_order_relaxed); };
    preloader.aim({uintptr_t(field(0)), field(1), field(2), field(3)}, self, size_);
    while (end_.load(std::memory_order_relaxed) == end && preloader.advance()) continue;
  }

  // Does this thread's share of the job with these tickets, then helps with others'.
  void work(i64 self, i64 begin, i64 end) {
    const Job job(end - begin, size_);
    const i64 member = job.member_of(self);
    if (member < 0) return;
    for (i64 i = 1; i <= kWokenByEach && member * kWokenByEach + i < job.members; ++i) {
      started_[job.thread_of(member * kWokenByEach + i)].notify();
    }
    const bool stealing = end_without_stealing_.load(std::memory_order_relaxed) != end;
    in_task = true;
    run_share(job, member, begin);
    for (i64 turn = 1, victim; stealing && (victim = job.victim(member, turn)) >= 0; ++turn) {
      if (finished_.value.load(std::memory_order_relaxed) >= end) break;
      run_share(job, victim, begin);
    }
    in_task = false;
  }

  void run_share(const Job& job, i64 owner, i64 begin) {
    Share& share = shares_[job.thread_of(owner)];
    const i64 first = begin + job.first_task(owner), last = begin + job.first_task(owner + 1);
    i64 done = 0;
    for (i64 ticket; (ticket = share.claim(first, last)) >= 0; ++done) {
      // The job cannot end before this task does, so task_ and context_ are still its own.
      try {
        task_(context_, ticket - begin);
      } catch (...) {
        std::lock_guard<std::mutex> lock(failure_mutex_);
        failure_ = std::current_exception();
      }
    }
    if (done == 0) return;
    if (job.members > kGroup && (done = count_in_group(job, owner / kGroup, done)) == 0) return;
    if ((finished_.value += done) == begin + job.tasks) all_finished_.notify();
  }

  // Returns the number of the group's tasks if these were its last, and otherwise 0.
  i64 count_in_group(const Job& job, i64 group, i64 done) {
    const i64 tasks = job.first_task(std::min(job.members, (group + 1) * kGroup)) -
                      job.first_task(group * kGroup);
    std::atomic<i64>& finished = finished_in_group_[group].value;
    return (finished += done) == tasks ? finished.exchange(0) : 0;
  }

  const i64 size_;
  const bool spins_;
  std::vector<Share> shares_;  // One for each thread, as is started_.
  std::vector<Signal> started_;
  std::vector<Counter> finished_in_group_;
  std::vector<std::thread> threads_;
  std::optional<CpuSet> caller_cpus_;
  std::mutex failure_mutex_;
  std::exception_ptr failure_;
  Signal all_finished_;
  Counter finished_;  // Over all jobs, so it reaches end_ when the current one is done.

  alignas(64) std::atomic<i64> upcoming_[4] = {};

  // What the threads wait on, in one cache line.
  alignas(64) std::atomic<i64> begin_{0};
  std::atomic<i64> end_{0}, end_without_stealing_{0};
  std::atomic<bool> stopping_{false};
  TaskFunction task_ = nullptr;
  const void* context_ = nullptr;
};

class Scratch {
 public:
  float* get(i64 floats) {
    if (floats > capacity_) {
      capacity_ = 0;
      data_.reset(static_cast<float*>(std::aligned_alloc(64, round_up(floats * 4, 64))));
      if (!data_) throw std::bad_alloc();
      capacity_ = floats;
    }
    return data_.get();
  }

 private:
  struct Free {
    void operator()(float* p) const { std::free(p); }
  };
  std::unique_ptr<float, Free> data_;
  i64 capacity_ = 0;
};

// Never destroyed at exit, when another thread may still be running a job.
Pool* pool = nullptr;
int threads = 1, nodes = 1;

Pool& the_pool() { return *(pool ? pool : pool = new Pool(threads)); }

void record_tasks(i64 count, TaskFunction task, const void* context) {
  struct InTask {
    InTask() { in_task = true; }
    ~InTask() { in_task = false; }
  } guard;
  recorder->lap();
  for (i64 i = 0; i < count; ++i) {
    task(context, i);
    recorder->lap(count);
  }
}

}  // namespace

void set_threads(int count) {
  if (count == threads) return;
  delete std::exchange(pool, nullptr);
  threads = count;
  nodes = 1;
}

int thread_count() { return in_task ? 1 : recorder ? recorder->threads() : threads; }

void set_nodes(int count) { nodes = count; }

int node_count() { return std::min(nodes, thread_count()); }

bool bind_threads(const std::vector<CpuSet>& cpus) {
  std::atomic<bool> allowed{true};
  on_each_thread([&](i64 thread) {
    if (thread > 0 && !cpus[thread].confine_this_thread()) allowed = false;
  });
  if (allowed) the_pool().keep_caller_on(cpus[0]);
  return allowed;
}

void about_to_stream(const Upcoming& weight) {
  if (thread_count() > 1) the_pool().expect(note_and_predict(weight));
}

void forget_threads() { pool = nullptr; }

void run_tasks(i64 count, TaskFunction task, const void* context) {
  if (count <= 1 || thread_count() == 1) {
    for (i64 i = 0; i < count; ++i) task(context, i);
  } else if (recorder) {
    record_tasks(count, task, context);
  } else {
    the_pool().run(count, task, context);
  }
}

void run_on_each_thread(TaskFunction task, const void* context) {
  the_pool().run_on_each(task, context);
}

float* thread_scratch(i64 floats) {
  thread_local Scratch scratch;
  return scratch.get(floats);
}

float* shared_scratch(i64 floats) {
  // A task that asks for it gets its own thread's, which no other task is using.
  static Scratch outside;
  thread_local Scratch inside;
  Scratch& scratch = in_task ? inside : outside;
  return scratch.get(floats);
}

}  // namespace hw
