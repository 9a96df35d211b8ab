// Finds how long a program would take on more threads than this machine has.
#include <queue>
#include <tuple>
#include <vector>

#include "job.h"
#include "ops/check.h"
#include "ops/registry.h"
#include "pool.h"
#include "recorder.h"

namespace hw {
namespace {

void check_log(const Tensor& log, i64 threads) {
  check_ints(log, "log", {kAny, Recorder::kColumns});
  require(log.type == DType::i64, "log must be int64");
  require(threads >= 1 && threads <= kMaxThreads, "the thread count must be from 1 to 1024");
}

// See Recorder. The caller keeps both tensors alive until it calls stop_recording.
void start_recording(const Tensor& log, const Tensor& used, i64 threads) {
  check_log(log, threads);
  check_ints(used, "used", {1});
  require(used.type == DType::i64, "used must be int64");
  *used.at<i64>(0) = 0;
  recorder.emplace(log, used.at<i64>(0), threads);
}
HW_OPERATOR(start_recording);

void stop_recording() { recorder.reset(); }
HW_OPERATOR(stop_recording);

// When the last task would end, if the members took the tasks in `log` as they do in the pool.
i64 time_job(const Job& job, const Tensor& log) {
  std::vector<i64> next_task;
  using Member = std::tuple<i64, i64, i64>;  // When it is free, its turn, and its number.
  std::priority_queue<Member, std::vector<Member>, std::greater<>> members;
  for (i64 member = 0; member < job.members; ++member) {
    next_task.push_back(job.first_task(member));
    members.emplace(0, 0, member);
  }
  for (;;) {
    const auto [now, turn, member] = members.top();
    members.pop();
    if (const i64 victim = job.victim(member, turn); victim < 0) {
      if (members.empty()) return now;
    } else if (next_task[victim] == job.first_task(victim + 1)) {
      members.emplace(now, turn + 1, member);
    } else {
      members.emplace(now + log.index(next_task[victim]++, Recorder::kNanoseconds), turn, member);
    }
  }
}

// out[i] = the nanoseconds that row i of a log adds to the time on `threads` threads. A job's time
// all goes to its first row.
void schedule(const Tensor& out, const Tensor& log, i64 threads) {
  check_log(log, threads);
  check_ints(out, "out", {log.shape[0]});
  const Ints times(out, "out");
  for (i64 row = 0; row < log.shape[0];) {
    const i64 tasks = std::max<i64>(1, log.index(row, Recorder::kTasksInJob));
    require(tasks <= log.shape[0] - row, "the log ends within a job");
    times.set(row, time_job(Job(tasks, threads), log.slice(0, row, tasks)));
    for (const i64 last = row + tasks; ++row < last;) times.set(row, 0);
  }
}
HW_OPERATOR(schedule);

}  // namespace
}  // namespace hw
