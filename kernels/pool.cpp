// A job ends when its tasks are done, not when every thread has checked in. So a thread that the
// system has descheduled (to run the API server, say) holds up nothing but the task in its hands.
#include "pool.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace hw {
namespace {

// Longer than the Python between a replay and the LM head, shorter than the gap between two steps.
constexpr std::chrono::microseconds kSpin{400};

thread_local bool in_task = false;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Waits for a condition on atomics: spinning at first, then asleep.
class Signal {
 public:
  template <class Ready>
  void wait(Ready ready) {
    if (ready()) return;
    const auto deadline = std::chrono::steady_clock::now() + kSpin;
    do {
      for (int i = 0; i < 32; ++i) {
        if (ready()) return;
        relax();
      }
    } while (std::chrono::steady_clock::now() < deadline);
    std::unique_lock<std::mutex> lock(mutex_);
    ++sleepers_;
    wake_.wait(lock, ready);
    --sleepers_;
  }

  void notify() {
    if (sleepers_ == 0) return;
    // Passing through the lock waits out a thread that is between its check and its sleep.
    mutex_.lock();
    mutex_.unlock();
    wake_.notify_all();
  }

 private:
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
};

// One thread's share of a job. End and next index sit in one word, so a claim that succeeds
// belongs to the current job however late its thread woke.
class alignas(64) Share {
 public:
  void assign(i64 first, i64 last) {
    state_.store(uint64_t(last) << 32 | uint64_t(first), std::memory_order_release);
  }

  i64 claim() {
    if (!open(state_.load(std::memory_order_relaxed))) return -1;
    const uint64_t state = state_.fetch_add(1, std::memory_order_acquire);
    return open(state) ? i64(uint32_t(state)) : -1;
  }

 private:
  static bool open(uint64_t state) { return uint32_t(state) < (state >> 32); }
  std::atomic<uint64_t> state_{0};
};

class Pool {
 public:
  explicit Pool(int size) : shares_(size) {}

  ~Pool() {
    stopping_ = true;
    ++job_;
    started_.notify();
    for (std::thread& thread : threads_) thread.join();
  }

  void run(i64 count, void (*task)(const void*, i64), const void* context) {
    const i64 size = shares_.size();
    while (i64(threads_.size()) + 1 < size) {
      threads_.emplace_back([this, self = threads_.size() + 1] { serve(self); });
    }
    task_ = task;
    context_ = context;
    unfinished_.store(count, std::memory_order_relaxed);
    for (i64 i = 0; i < size; ++i) {
      shares_[i].assign(ceil_div(count * i, size), ceil_div(count * (i + 1), size));
    }
    ++job_;
    started_.notify();
    work(0);
    finished_.wait([&] { return unfinished_ == 0; });
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

 private:
  void serve(size_t self) {
    pthread_setname_np(pthread_self(), "hw-kernels");
    for (uint64_t seen = 0; !stopping_;) {
      started_.wait([&] { return job_ != seen || stopping_; });
      seen = job_;
      work(self);
    }
  }

  // Does this thread's share, then helps with the others'.
  void work(size_t self) {
    i64 done = 0;
    in_task = true;
    for (size_t i = 0; i < shares_.size(); ++i) {
      Share& share = shares_[(self + i) % shares_.size()];
      for (i64 index; (index = share.claim()) >= 0; ++done) {
        try {
          task_(context_, index);
        } catch (...) {
          std::lock_guard<std::mutex> lock(failure_mutex_);
          failure_ = std::current_exception();
        }
      }
    }
    in_task = false;
    if (done && (unfinished_ -= done) == 0) finished_.notify();
  }

  std::vector<Share> shares_;
  std::vector<std::thread> threads_;
  std::atomic<bool> stopping_{false};
  std::mutex failure_mutex_;
  std::exception_ptr failure_;
  Signal started_, finished_;
  alignas(64) std::atomic<uint64_t> job_{0};
  void (*task_)(const void*, i64) = nullptr;
  const void* context_ = nullptr;
  alignas(64) std::atomic<i64> unfinished_{0};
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
int threads = 1;

}  // namespace

void set_threads(int count) {
  if (count != threads) delete std::exchange(pool, nullptr);
  threads = count;
}

int thread_count() { return in_task ? 1 : threads; }

void forget_threads() { pool = nullptr; }

void run_tasks(i64 count, void (*task)(const void*, i64), const void* context) {
  if (count <= 1 || thread_count() == 1) {
    for (i64 i = 0; i < count; ++i) task(context, i);
    return;
  }
  if (!pool) pool = new Pool(threads);
  pool->run(count, task, context);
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
