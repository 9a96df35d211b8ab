// How the threads read a weight when they multiply few rows by it, and how a thread that has to
// wait uses the time to start on the next one.
#pragma once

#include "tensor.h"

namespace hw {

// Each thread has a range of the panels, which it reads as up to `most` stretches. Its task i takes
// panel i of each stretch, so task i + 1 continues every stream.
struct Streams {
  // Reading fewer bytes of weights than this takes less time than handing them to another thread.
  static constexpr i64 kRangeBytes = 16 << 10;

  Streams(i64 panels, i64 panel_bytes, i64 threads, i64 most)
      : ranges(std::min({threads, panels, ceil_div(panels * panel_bytes, kRangeBytes)})),
        tasks(ceil_div(ceil_quotient(panels, ranges), most)),
        range_panels_((panels << 32) / ranges + 1) {}

  // In fixed point, because a task is so short that dividing would show in its time.
  i64 first_panel(i64 range) const { return range_panels_ * range >> 32; }

  const i64 ranges, tasks;  // The tasks of each range.

 private:
  const i64 range_panels_;
};

// A weight that is about to be read as Streams. It is only ever prefetched, so it may have been
// freed.
struct Upcoming {
  uintptr_t data = 0;
  i64 panels = 0, panel_bytes = 0, most_streams = 0;
};

// Says that this weight is being read, and gives the one that came after it last time. A model
// takes its weights in the same order on every step.
Upcoming note_and_predict(const Upcoming& weight);

// One thread's progress in fetching the start of its streams into its own cache.
class Preloader {
 public:
  // Carries on from where it was, if that is the weight that it was given last.
  void aim(const Upcoming& weight, i64 thread, i64 threads);

  // Fetches a few more lines, or returns false if it has enough.
  bool advance();

 private:
  uintptr_t weight_ = 0, first_ = 0;
  i64 streams_ = 0, apart_ = 0, done_ = 0, wanted_ = 0;
};

}  // namespace hw
