// The CPUs that a thread may run on.
#pragma once

#include <sched.h>

namespace hw {

class CpuSet {
 public:
  static constexpr int kCapacity = 8192;  // The most that Linux is built for.

  static CpuSet of_this_thread() {
    CpuSet set;
    sched_getaffinity(0, sizeof set.words_, set.words_);
    return set;
  }

  void add(int cpu) { CPU_SET_S(cpu, sizeof words_, words_); }
  bool has(int cpu) const { return CPU_ISSET_S(cpu, sizeof words_, words_); }
  int size() const { return CPU_COUNT_S(sizeof words_, words_); }

  // Returns whether the system allowed it.
  bool confine_this_thread() const { return sched_setaffinity(0, sizeof words_, words_) == 0; }

 private:
  cpu_set_t words_[kCapacity / CPU_SETSIZE] = {};
};

// Confines the calling thread for as long as it lives.
class Confinement {
 public:
  explicit Confinement(const CpuSet& cpus) { cpus.confine_this_thread(); }
  ~Confinement() { before_.confine_this_thread(); }

 private:
  const CpuSet before_ = CpuSet::of_this_thread();
};

}  // namespace hw
