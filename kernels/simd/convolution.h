// The causal convolution that comes before a recurrence, or in LFM2 stands in for one.
#pragma once

#include "simd/elementwise.h"

namespace hw::HW_ISA::convolution {

// A task's channels: its weights and its latest inputs stay in L1.
constexpr i64 kChannels = 512;

inline void run_task(const Convolution& c, i64 request, i64 first, i64 count) {
  const i64 taps = c.weight.shape[0], start = c.sequences.starts.index(request);
  const i64 tokens = c.sequences.count(request);
  // A ring of inputs, in which the step's token t is row t + taps - 1.
  float* ring = thread_scratch((2 * taps + 2) * kChannels);
  float *weights = ring + taps * kChannels, *bias = weights + taps * kChannels,
        *sum = bias + kChannels;
  const auto input = [&](i64 row) { return ring + row % taps * kChannels; };
  const auto part = [&](const Tensor& t, i64 row) { return t.row(row) + first * size_of(t.type); };
  const auto state_in = [&](i64 column) {
    return c.state.select(0, c.sequences.blocks.index(request, column)).slice(1, first, count);
  };
  const auto save = [&](i64 column, i64 done) {
    const Tensor to = state_in(column);
    for (i64 row = 0; row + 1 < taps; ++row) elementwise::write(to, row, input(done + row), sum);
  };
  const Tensor state = state_in(0);
  for (i64 tap = 0; tap < taps; ++tap)
    widen(weights + tap * kChannels, part(c.weight, tap), DType::f32, count);
  c.bias ? widen(bias, part(*c.bias, 0), c.bias->type, count) : rows::fill(bias, 0, count);
  for (i64 row = 0; row + 1 < taps; ++row) {
    c.sequences.resumes(request) ? elementwise::read(input(row), sum, state, row)
                                 : rows::fill(input(row), 0, count);
  }
  for (i64 t = 0; t < tokens; ++t) {
    const char* x = part(c.x, start + t);
    // Tokens lie too far apart for the hardware to prefetch them.
    for (i64 at = 0; at < count * size_of(c.x.type); at += kCacheLine) {
      prefetch(uintptr_t(x) + 2 * c.x.stride[0] * size_of(c.x.type) + at);
    }
    widen(input(t + taps - 1), x, c.x.type, count);
    for (i64 tap = 0; tap < taps; ++tap) {
      const float *before = tap ? sum : bias, *in = input(t + tap), *w = weights + tap * kChannels;
      for (i64 i = 0; i < count; i += kLanes)
        store(sum + i, fused(load(before + i), load(in + i), load(w + i)));
    }
    if (c.silu) rows::activate(sum, sum, count, Activation::silu);
    narrow(part(c.out, start + t), c.out.type, sum, count);
    if (t + 1 < tokens && c.sequences.keeps_every_state(request)) save(t + 1, t + 1);
  }
  save(0, tokens);
}

inline void run(const Convolution& c) {
  const i64 channels = c.x.cols(), requests = c.sequences.size();
  // Requests vary fastest, so that every thread's share holds a part of a long prompt.
  parallel_for(ceil_div(channels, kChannels) * requests, [&](i64 task) {
    const i64 first = task / requests * kChannels, request = task % requests;
    if (c.sequences.count(request))
      run_task(c, request, first, std::min(kChannels, channels - first));
  });
}

}  // namespace hw::HW_ISA::convolution
