// Times a program's tasks as they would be cut for another number of threads. While it records,
// every task runs on the caller's thread. tools/bench/simulation.py reads the log.
#pragma once

#include <chrono>
#include <optional>

#include "tensor.h"

namespace hw {

class Recorder {
 public:
  // A row of the log is a task, or a stretch in which the caller worked alone.
  enum Column {
    kOperator,
    kTasksInJob,  // 0 for a stretch of the caller alone.
    kNanoseconds,
    kColumns
  };

  // `used` counts the rows, and goes on counting once `log` is full.
  Recorder(const Tensor& log, i64* used, int threads) : log_(log), used_(used), threads_(threads) {}

  int threads() const { return threads_; }

  // The time since the last row was spent outside the kernels, and is left out.
  void resume() { mark_ = Clock::now(); }

  // Ends a row.
  void lap(i64 tasks_in_job = 0) {
    const Clock::time_point now = Clock::now();
    if (const i64 row = (*used_)++; row < log_.shape[0]) {
      *log_.at<i64>(row, kOperator) = operator_;
      *log_.at<i64>(row, kTasksInJob) = tasks_in_job;
      *log_.at<i64>(row, kNanoseconds) = std::chrono::nanoseconds(now - mark_).count();
    }
    mark_ = now;
  }

  void begin_operator(i64 id) {
    lap();
    operator_ = id;
  }

 private:
  using Clock = std::chrono::steady_clock;

  const Tensor log_;
  i64* const used_;
  const int threads_;
  i64 operator_ = -1;
  Clock::time_point mark_ = Clock::now();
};

inline std::optional<Recorder> recorder;

}  // namespace hw
