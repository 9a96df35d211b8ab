// The recurrences of gated delta nets and of Mamba. Scan, in isa.h, has their equations.
//
// A column of a head's state depends on no other column. So the state is stored as strips of 32
// columns, each a contiguous [key size, 32], and a strip stays in L1 while a chunk of tokens passes
// over it. One pass decays the strip, adds the token and reads the output, with no horizontal sum.
//
// GPUs turn a chunk into matrix products. That would save a CPU no arithmetic, and would round
// differently from decoding. Here a token has the same bits however its request is cut into steps.
#pragma once

#include "simd/rows.h"

namespace hw::HW_ISA::scan {

// The same for every instruction set, because a state may travel to another host.
constexpr i64 kStrip = 32;
constexpr int kVectors = kStrip / kLanes;

// A chunk's keys and queries are as large as a strip, and the two share a 32 KB L1.
constexpr i64 kChunk = 16;

// Rows ahead that the first pass over a strip prefetches, which covers a latency of the memory.
constexpr i64 kRowsAhead = 16;

inline float element(const Tensor& t, i64 row, i64 col) {
  float value[kLanes];
  widen(value, t.row(row) + col * size_of(t.type), t.type, 1);
  return value[0];
}

inline void normalize(float* x, i64 count, float scale) {
  V squares{};
  for (i64 i = 0; i < count; i += kLanes) squares = fused(squares, load(x + i), load(x + i));
  const float factor = scale / std::sqrt(sum_of(squares) + 1e-6f);
  rows::update(x, count, [factor](V v) { return v * factor; });
}

HW_INLINE void prefetch_row(const float* row) {
  for (i64 at = 0; at < kStrip * 4; at += kCacheLine)
    prefetch(uintptr_t(row) + kRowsAhead * kStrip * 4 + at);
}

// Columns [first, last) of one head of one request.
template <Rule rule>
class Task {
 public:
  Task(const Scan& s, i64 request, i64 head) : s_(s), request_(request), head_(head) {}

  void run(i64 first, i64 last) {
    float* state = s_.state.at<float>(s_.sequences.blocks.index(request_), head_);
    if (!s_.sequences.resumes(request_))
      std::fill(state + first * size_, state + last * size_, 0.0f);
    const i64 start = s_.sequences.starts.index(request_),
              end = start + s_.sequences.count(request_);
    const bool keeps_every_state = s_.sequences.keeps_every_state(request_);
    for (token_ = start; token_ < end; token_ += tokens_) {
      if (keeps_every_state && token_ > start) {
        float* kept =
            s_.state.at<float>(s_.sequences.blocks.index(request_, token_ - start), head_);
        std::memmove(kept + first * size_, state + first * size_,
                     (last - first) * size_ * sizeof(float));
      }
      tokens_ = std::min(keeps_every_state ? 1 : kChunk, end - token_);
      read_chunk();
      for (i64 col = first; col < last; col += kStrip) {
        const i64 width = std::min(kStrip, last - col);
        float* strip = state + col * size_;
        if (width == kStrip) {
          run_strip(strip, col, width);
          continue;
        }
        // The last strip may be narrower, and is worked on in a padded copy.
        std::fill_n(padded_, size_ * kStrip, 0.0f);
        for (i64 i = 0; i < size_; ++i) std::copy_n(strip + i * width, width, padded_ + i * kStrip);
        run_strip(padded_, col, width);
        for (i64 i = 0; i < size_; ++i) std::copy_n(padded_ + i * kStrip, width, strip + i * width);
      }
    }
  }

 private:
  float* key(i64 t) const { return chunk_ + 2 * t * stride_; }
  float* query(i64 t) const { return key(t) + stride_; }

  // What all the strips share of these tokens.
  void read_chunk() {
    const i64 groups = s_.key.shape[1], group = head_ / (s_.value.shape[1] / groups);
    for (i64 t = 0; t < tokens_; ++t) {
      rows::read(key(t), s_.key, (token_ + t) * groups + group);
      rows::read(query(t), s_.query, (token_ + t) * groups + group);
      if constexpr (rule == Rule::mamba1) continue;
      gain_[t] = softplus(element(s_.time, token_ + t, head_) + *s_.time_bias.at<float>(head_));
      decay_[t] = std::exp(gain_[t] * *s_.rate.at<float>(head_));
      if constexpr (rule == Rule::delta) {
        gain_[t] = s_.beta_scale / (1 + std::exp(-element(s_.extra, token_ + t, head_)));
        normalize(key(t), size_, 1);
        normalize(query(t), size_, 1 / std::sqrt(float(size_)));
      }
    }
  }

  // One token. `added` is what each key element multiplies. With Predict, `predicted` receives the
  // product of the new state with the next token's key, which the delta rule needs.
  template <bool Predict>
  HW_INLINE void pass(float* strip, i64 t, const V* added, V* out, V* predicted) const {
    const float *k = key(t), *q = query(t), *next = key(t + 1);
    const V decay = splat(decay_[t]);
    V sum[kVectors] = {}, ahead[kVectors] = {};
    for (i64 i = 0, size = size_; i < size; ++i, strip += kStrip) {
      if (!Predict) prefetch_row(strip);
      const V key_i = splat(k[i]), query_i = splat(q[i]), next_i = Predict ? splat(next[i]) : V{};
      HW_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const V state = fused(load(strip + v * kLanes) * decay, key_i, added[v]);
        store(strip + v * kLanes, state);
        sum[v] = fused(sum[v], state, query_i);
        if (Predict) ahead[v] = fused(ahead[v], state, next_i);
      }
    }
    HW_UNROLL
    for (int v = 0; v < kVectors; ++v) out[v] = sum[v], predicted[v] = ahead[v];
  }

  // The same sum as `pass` makes, for a chunk's first token.
  void predict(const float* strip, V* predicted) const {
    V sum[kVectors] = {};
    for (i64 i = 0; i < size_; ++i, strip += kStrip) {
      prefetch_row(strip);
      HW_UNROLL
      for (int v = 0; v < kVectors; ++v)
        sum[v] = fused(sum[v], load(strip + v * kLanes), splat(key(0)[i]));
    }
    std::copy_n(sum, kVectors, predicted);
  }

  void pass_mamba1(float* strip, i64 t, i64 col, i64 width, const V* x, V* out) const {
    alignas(64) float steps[kStrip] = {};
    widen(steps, s_.time.row(token_ + t) + col * size_of(s_.time.type), s_.time.type, width);
    for (i64 c = 0; c < width; ++c)
      steps[c] = softplus(steps[c] + *s_.time_bias.at<float>(col + c));
    for (i64 c = 0; c < width; c += kLanes) {
      const V step = load(steps + c), added = step * x[c / kLanes];
      V sum{};
      for (i64 i = 0; i < size_; ++i) {
        const V decay = exp_negative(step * load(s_.rate.at<float>(i) + col + c, width - c));
        const V state = fused(load(strip + i * kStrip + c) * decay, splat(key(t)[i]), added);
        store(strip + i * kStrip + c, state);
        sum = fused(sum, state, splat(query(t)[i]));
      }
      out[c / kLanes] = fused(sum, x[c / kLanes], load(s_.extra.at<float>(col + c), width - c));
    }
  }

  void run_strip(float* strip, i64 col, i64 width) const {
    V predicted[kVectors] = {};
    if constexpr (rule == Rule::delta) predict(strip, predicted);
    for (i64 t = 0; t < tokens_; ++t) {
      const i64 row = (token_ + t) * s_.value.shape[1] + head_;
      const char* value = s_.value.row(row) + col * size_of(s_.value.type);
      // The next chunk's values, which lie too far apart for the hardware to prefetch them.
      for (i64 at = 0; at < kStrip * size_of(s_.value.type); at += kCacheLine) {
        prefetch(uintptr_t(value) + kChunk * s_.value.stride[0] * size_of(s_.value.type) + at);
      }
      V x[kVectors] = {}, added[kVectors], out[kVectors] = {};
      widen(reinterpret_cast<float*>(x), value, s_.value.type, width);
      if constexpr (rule == Rule::mamba1) {
        pass_mamba1(strip, t, col, width, x, out);
      } else if constexpr (rule == Rule::mamba2) {
        for (int v = 0; v < kVectors; ++v) added[v] = x[v] * gain_[t];
        pass<false>(strip, t, added, out, predicted);
        const V skip = splat(*s_.extra.at<float>(head_));
        for (int v = 0; v < kVectors; ++v) out[v] = fused(out[v], x[v], skip);
      } else {
        for (int v = 0; v < kVectors; ++v)
          added[v] = fused(x[v], predicted[v], splat(-decay_[t])) * gain_[t];
        t + 1 < tokens_ ? pass<true>(strip, t, added, out, predicted)
                        : pass<false>(strip, t, added, out, predicted);
      }
      narrow(s_.out.row(row) + col * size_of(s_.out.type), s_.out.type,
             reinterpret_cast<float*>(out), width);
    }
  }

  const Scan& s_;
  const i64 request_, head_;
  const i64 size_ = s_.key.cols(), stride_ = round_up(size_, 16);
  float* const chunk_ = thread_scratch(2 * kChunk * stride_ + size_ * kStrip);
  float* const padded_ = chunk_ + 2 * kChunk * stride_;
  i64 token_ = 0, tokens_ = 0;          // Of the chunk.
  float decay_[kChunk], gain_[kChunk];  // The gain is beta, or Mamba's step.
};

inline void run(const Scan& s) {
  const i64 requests = s.sequences.size(), heads = s.value.shape[1], cols = s.value.cols();
  // Heads are cut by their columns where they are too few to share out evenly.
  const i64 step = round_up(ceil_div(cols, ceil_div(4 * thread_count(), heads)), kStrip);
  const i64 pieces = ceil_div(cols, step);
  // Requests vary fastest, so that every thread's share holds a part of a long prompt.
  parallel_for(heads * pieces * requests, [&](i64 task) {
    const i64 request = task % requests, head = task / requests / pieces;
    const i64 first = task / requests % pieces * step, last = std::min(first + step, cols);
    if (s.sequences.count(request) == 0) return;
    if (s.rule == Rule::delta) return Task<Rule::delta>(s, request, head).run(first, last);
    if (s.rule == Rule::mamba2) return Task<Rule::mamba2>(s, request, head).run(first, last);
    Task<Rule::mamba1>(s, request, head).run(first, last);
  });
}

}  // namespace hw::HW_ISA::scan
