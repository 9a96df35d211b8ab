// Draws one token. Top-k and top-p each come down to a cut-off logit, found by selection among
// the few tokens that could be it. Ties with the cut-off are kept.
#pragma once

#include <functional>
#include <vector>

#include "random.h"
#include "simd/math.h"

namespace hw::HW_ISA::sampling {

// Tokens per chunk. A chunk's maximum and total weight let later passes skip most of them.
constexpr i64 kChunk = 64;

// Draws an index in proportion to its weight, by the Gumbel-max trick. Unlike a walk along the
// cumulative weights, it gives the same index for most keys if the weights change a little. So a
// draft that is drawn with the model's key is more often right.
inline i64 race(const float* weights, i64 count, uint64_t key) {
  i64 winner = 0;
  double best = 0;
  for (i64 i = 0; i < count; ++i) {
    if (weights[i] == 0) continue;
    const double uniform = (double(i64(mix(key + (i + 1) * kGoldenRatio) >> 12)) + 0.5) * 0x1p-52;
    // The exponential draw is no less than the uniform one, so few need their logarithm.
    if (weights[i] <= best * uniform) continue;
    const double score = weights[i] / -std::log1p(-uniform);
    if (score > best) best = score, winner = i;
  }
  return winner;
}

class Row {
 public:
  explicit Row(const Draw& draw) : chunks_(ceil_div(draw.size, kChunk)) {
    const i64 padded = chunks_ * kChunk;
    logits_ = thread_scratch(2 * padded + 2 * chunks_);
    weights_ = logits_ + padded;
    peaks_ = weights_ + padded;
    masses_ = peaks_ + chunks_;
    widen(logits_, draw.logits, draw.type, draw.size);
    std::fill(logits_ + draw.size, logits_ + padded, -INFINITY);
    const bool divide = !draw.greedy && draw.temperature != 1;
    U unordered{};
    for (i64 c = 0; c < chunks_; ++c) {
      V peak = splat(-INFINITY);
      for (float* p = logits_ + c * kChunk; p < logits_ + (c + 1) * kChunk; p += kLanes) {
        if (divide) store(p, load(p) / draw.temperature);
        peak = max(load(p), peak);
        unordered |= U(load(p) != load(p));
      }
      peaks_[c] = max_of(peak);
      top_ = std::max(top_, peaks_[c]);
    }
    for (int lane = 0; lane < kLanes; ++lane) top_ = unordered[lane] ? NAN : top_;
  }

  // NaN if any logit is.
  float top() const { return top_; }
  float logit(i64 token) const { return logits_[token]; }

  i64 best() const {
    const float* chunk = logits_ + (std::find(peaks_, peaks_ + chunks_, top_) - peaks_) * kChunk;
    return std::find(chunk, chunk + kChunk, top_) - logits_;
  }

  float top_k_cut(i64 k) const {
    std::vector<float> values;
    const auto kth = [&] {
      if (i64(values.size()) < k) return -INFINITY;
      std::nth_element(values.begin(), values.begin() + k - 1, values.end(), std::greater<>());
      return values[k - 1];
    };
    // The k highest chunk maxima are k tokens, so the cut-off is no lower than the least of them.
    values.assign(peaks_, peaks_ + chunks_);
    const float floor = kth();
    values.clear();
    each_between(floor, INFINITY, [&](i64 token) { values.push_back(logits_[token]); });
    return kth();
  }

  // Gives tokens from `cut` up their softmax weights, unnormalised, and returns the total.
  double weigh(float cut) {
    double total = 0;
    for (i64 c = 0; c < chunks_; ++c) {
      V mass{};
      for (i64 i = c * kChunk; peaks_[c] >= cut && i < (c + 1) * kChunk; i += kLanes) {
        const V logit = load(logits_ + i);
        store(weights_ + i, logit >= cut ? exp_negative(logit - top_) : V{});
        mass += load(weights_ + i);
      }
      total += masses_[c] = sum_of(mass);
    }
    return total;
  }

  // The highest cut-off that keeps a share `p` of the weight. Follows weigh(cut).
  float top_p_cut(float p, float cut, double total) const {
    // The tokens under `low` weigh less than 1 - p even all together.
    const float floor = top_ + std::log(float((1 - p) * total / (chunks_ * kChunk)));
    float low = std::min(std::max(cut, floor), top_), high = std::nextafter(top_, INFINITY);
    // A vector pass costs what selecting among a few hundred tokens does. Eight leave that many
    // even of a flat distribution.
    double above = 0;
    for (int pass = 0; pass < 8; ++pass) {
      const float middle = low + (high - low) / 2;
      const double mass = mass_from(middle);
      if (mass >= p * total) {
        low = middle;
      } else {
        high = middle, above = mass;
      }
    }
    std::vector<std::pair<float, float>> tokens;
    each_between(low, high,
                 [&](i64 token) { tokens.emplace_back(logits_[token], weights_[token]); });
    if (tokens.empty()) return low;
    const auto higher = [](const auto& a, const auto& b) { return a.first > b.first; };
    auto first = tokens.begin(), last = tokens.end();
    for (double wanted = p * total - above; last - first > 1;) {
      const auto middle = first + (last - first) / 2;
      std::nth_element(first, middle, last, higher);
      double mass = 0;
      for (auto token = first; token < middle; ++token) mass += token->second;
      if (mass >= wanted) {
        last = middle;
      } else {
        wanted -= mass;
        first = middle;
      }
    }
    return first->first;
  }

  // Draws a chunk, and then one of its tokens. Follows weigh().
  i64 pick(uint64_t key) const {
    const i64 first = race(masses_, chunks_, key) * kChunk;
    return first + race(weights_ + first, kChunk, mix(key));
  }

 private:
  double mass_from(float cut) const {
    V mass[2] = {};
    for (i64 c = 0; c < chunks_; ++c) {
      if (peaks_[c] < cut) continue;
      HW_UNROLL
      for (int v = 0; v < kChunk / kLanes; ++v) {
        const i64 i = c * kChunk + v * kLanes;
        mass[v % 2] += load(logits_ + i) >= cut ? load(weights_ + i) : V{};
      }
    }
    return sum_of(mass[0] + mass[1]);
  }

  template <class Visit>
  void each_between(float low, float high, Visit visit) const {
    for (i64 c = 0; c < chunks_; ++c) {
      const i64 first = c * kChunk;
      V found{};
      for (i64 i = first; peaks_[c] >= low && i < first + kChunk; i += kLanes) {
        found += ((load(logits_ + i) >= low) & (load(logits_ + i) < high)) ? splat(1) : V{};
      }
      for (i64 i = first, left = i64(sum_of(found)); left > 0; ++i) {
        if ((logits_[i] >= low) & (logits_[i] < high)) visit(i), --left;
      }
    }
  }

  const i64 chunks_;
  float *logits_, *weights_, *peaks_, *masses_;
  float top_ = -INFINITY;
};

inline i64 draw(const Draw& d) {
  Row row(d);
  if (!std::isfinite(row.top())) return row.top() < 0 ? Draw::kAllBanned : Draw::kNotFinite;
  if (d.greedy) return row.best();
  float cut = d.top_k > 0 && d.top_k < d.size ? row.top_k_cut(d.top_k) : -INFINITY;
  const double total = row.weigh(cut);
  if (d.top_p < 1) row.weigh(cut = row.top_p_cut(d.top_p, cut, total));
  for (i64 token = 0; d.mask && token < d.size; ++token) {
    if (row.logit(token) < cut) reinterpret_cast<float*>(d.logits)[token] = -INFINITY;
  }
  return row.pick(d.key);
}

}  // namespace hw::HW_ISA::sampling
