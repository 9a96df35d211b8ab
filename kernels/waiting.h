// How one thread of the pool waits for another.
#pragma once

#include <sched.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>

namespace hw {

// Lets one thread wait for a condition on atomics: spinning at first, then asleep.
class alignas(64) Signal {
 public:
  template <class Ready>
  void wait(bool spin, Ready ready) {
    if (ready()) return;
    const auto deadline = std::chrono::steady_clock::now() + kSpin;
    for (; spin; spin = std::chrono::steady_clock::now() < deadline) {
      for (int i = 0; i < 32; ++i) {
        if (ready()) return;
        relax();
      }
      // Another server's thread may be waiting for this core, with a task in its hands.
      if (std::chrono::steady_clock::now() > deadline - kSpin + kSpinBeforeYielding) sched_yield();
    }
    std::unique_lock<std::mutex> lock(mutex_);
    asleep_ = true;
    wake_.wait(lock, ready);
    asleep_ = false;
  }

  // Call it once the condition holds.
  void notify() {
    if (!asleep_) return;
    // Passing through the lock waits out a thread that is between its check and its sleep.
    mutex_.lock();
    mutex_.unlock();
    wake_.notify_one();
  }

 private:
  // Longer than the Python between a replay and the LM head, shorter than the gap between steps.
  static constexpr std::chrono::microseconds kSpin{400};
  // Longer than most waits within a step, which then make no system call.
  static constexpr std::chrono::microseconds kSpinBeforeYielding{10};

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  std::atomic<bool> asleep_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace hw
