// Which thread runs which tasks of a parallel_for. The pool follows these rules, and so does the
// simulation of a larger machine.
#pragma once

#include "tensor.h"

namespace hw {

// A job uses no more threads than it has tasks. Those threads are its members, and each has a
// share of neighbouring tasks. Member 0 is the caller.
struct Job {
  Job(i64 tasks, i64 threads) : tasks(tasks), threads(threads), members(std::min(tasks, threads)) {}

  // The members are spread over all the threads. So whatever the number of tasks, the first half
  // of them run on the first half of the threads, whose memory node holds their weights.
  i64 thread_of(i64 member) const { return quotient(member * threads, members); }

  // -1 if the job does not use this thread.
  i64 member_of(i64 thread) const {
    const i64 member = ceil_quotient(thread * members, threads);
    return member < members && thread_of(member) == thread ? member : -1;
  }

  i64 first_task(i64 member) const { return ceil_quotient(tasks * member, members); }

  // The member whose share `member` works on in its turn number `turn`, or -1 after its last turn.
  // It starts with its own, and then steals from members 1, 2, 4... places away, so the cost of
  // looking for work grows with the logarithm of the threads. Only the caller looks at every
  // share, which ends the job even if no other thread gets a core.
  i64 victim(i64 member, i64 turn) const {
    if (member == 0) return turn < members ? turn : -1;
    if (turn == 0) return member;
    const i64 distance = i64(1) << (turn - 1);
    return distance < members ? std::min(member ^ distance, members - 1) : -1;
  }

  const i64 tasks, threads, members;
};

}  // namespace hw
