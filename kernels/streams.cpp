#include "streams.h"

#include "job.h"

namespace hw {

Upcoming note_and_predict(const Upcoming& weight) {
  // Two weights that share a place only spoil each other's prediction.
  constexpr int kBits = 13;
  static Upcoming successors[1 << kBits], *latest = successors;
  *latest = weight;
  latest = successors + (weight.data * 0x9e3779b97f4a7c15u >> (64 - kBits));
  return *latest;
}

void Preloader::aim(const Upcoming& weight, i64 thread, i64 threads) {
  // Half of the smallest L2 cache that a server's core has.
  constexpr i64 kMostBytes = 256 << 10;
  if (weight.data == weight_) return;
  weight_ = weight.data, done_ = wanted_ = 0;
  if (std::min({weight.panels, weight.panel_bytes, weight.most_streams}) <= 0) return;
  const Streams plan(weight.panels, weight.panel_bytes, threads, weight.most_streams);
  // Where the ranges are fewer than the threads, this is right only if each is one task.
  const i64 range = Job(plan.ranges, threads).member_of(thread);
  if (range < 0) return;
  const i64 first = plan.first_panel(range);
  first_ = weight.data + first * weight.panel_bytes;
  streams_ = ceil_div(plan.first_panel(range + 1) - first, plan.tasks);
  apart_ = plan.tasks * weight.panel_bytes;
  wanted_ = std::min(apart_, kMostBytes / streams_);
}

bool Preloader::advance() {
  if (done_ >= wanted_) return false;
  for (i64 s = 0; s < streams_; ++s)
    __builtin_prefetch(reinterpret_cast<const void*>(first_ + s * apart_ + done_), 0, 2);
  done_ += 64;
  return true;
}

}  // namespace hw
