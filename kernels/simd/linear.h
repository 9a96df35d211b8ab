// Matrix products on packed weights.
//
// One register tile serves every shape: a few rows of x, broadcast, against whole panels.
// Few rows are bound by reading the weights, so they take several panels at once, each a read
// stream. More rows are bound by arithmetic, so they reuse a piece of a panel while it is in L1.
#pragma once

#include "simd/vec.h"

namespace hw::HW_ISA::linear {

constexpr int kVectorsPerPanel = kPanel / kLanes;

// The many-row tile. Two multiply-add units of latency 4 to 6 need 8 to 12 independent sums.
// Sums take three quarters of the registers, leaving room for the weights and a broadcast.
constexpr int kTilePanels = kLanes == 16 ? 2 : 1;
constexpr int kTileRows = kRegisters * 3 / 4 / (kTilePanels * kVectorsPerPanel);

// The few-row tile: as many read streams as leave room for the sums of one row, up to four.
constexpr int kStreams = std::min(4, kRegisters / 2 / kVectorsPerPanel);
constexpr int kStreamRows = kRegisters * 3 / 4 / (kStreams * kVectorsPerPanel);

// Bytes ahead in each stream: the streams together cover a memory latency at one core's rate.
constexpr i64 kReadAhead = 1024;

// Inputs per pass. That much of a panel and of a tile's rows fill about half of a 32 KB L1.
constexpr i64 kDepth = 320;

// A task's rows and columns. Its part of x (for one pass) and its sums fit a 512 KB L2.
constexpr i64 kTaskRows = 192, kTaskCols = 128;

// Rows of x converted at a time, which bounds the scratch memory.
constexpr i64 kBatchRows = 4 * kTaskRows;

template <class W>
struct Format {
  static constexpr int kGroup = std::is_same_v<W, BF16> ? 2 : 1;
  static constexpr bool kDot = kHasDot && kGroup == 2;
  static constexpr i64 kStepBytes = kPanel * kGroup * sizeof(W);
  // x is held in 4-byte words: floats, or bfloat16 pairs for the dot product.
  static constexpr int kWordsPerStep = kDot ? 1 : kGroup;
  // A constant distance between rows costs no register. The padding spreads them over L1's sets.
  static constexpr i64 kRowWords = kDepth / kGroup * kWordsPerStep + 16;
};

// What a tile prefetches: from `offset` bytes past each panel's start, `advance` bytes a step.
struct Ahead {
  i64 offset, advance;
};

// sums[Rows, Panels * kPanel] (+)= x[Rows, steps] @ panels
template <class W, int Rows, int Panels>
void tile(float* sums, i64 sums_stride, bool resume, const float* x, const W* const* panels,
          i64 steps, Ahead ahead) {
  using F = Format<W>;
  constexpr int kVectors = Panels * kVectorsPerPanel;
  V sum[Rows][kVectors];
  const W* w[Panels];
  HW_UNROLL
  for (int p = 0; p < Panels; ++p) w[p] = panels[p];
  HW_UNROLL
  for (int r = 0; r < Rows; ++r) {
    HW_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      sum[r][v] = resume ? load(sums + r * sums_stride + v * kLanes) : V{};
    }
  }
  i64 offset = ahead.offset;
  for (i64 s = 0; s < steps; ++s, offset += ahead.advance - F::kStepBytes) {
    HW_UNROLL
    for (int p = 0; p < Panels; ++p) prefetch(uintptr_t(w[p]) + offset);
    HW_UNROLL
    for (int word = 0; word < F::kWordsPerStep; ++word, ++x) {
      V weights[kVectors];
      HW_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const W* from = w[v / kVectorsPerPanel] + v % kVectorsPerPanel * kLanes * F::kGroup;
        if constexpr (F::kDot) {
          weights[v] = load_bits<V>(from);
        } else if constexpr (F::kGroup == 2) {
          const U pairs = load_bits<U>(from);
          weights[v] = word ? second_of_pairs(pairs) : first_of_pairs(pairs);
        } else {
          weights[v] = load(from);
        }
      }
      HW_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const U input = splat_bits(load_bits<uint32_t>(x + r * F::kRowWords));
        HW_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          if constexpr (F::kDot) {
            sum[r][v] = dot_pairs(sum[r][v], input, U(weights[v]));
          } else {
            accumulate(sum[r][v], V(input), weights[v]);
          }
        }
      }
      // Makes the compiler load the pairs again, where keeping them would spill the sums.
      HW_UNROLL
      for (int p = 0; p < Panels; ++p) asm("" : "+r"(w[p]));
    }
    HW_UNROLL
    for (int p = 0; p < Panels; ++p) w[p] += kPanel * F::kGroup;
  }
  HW_UNROLL
  for (int r = 0; r < Rows; ++r) {
    HW_UNROLL
    for (int v = 0; v < kVectors; ++v) store(sums + r * sums_stride + v * kLanes, sum[r][v]);
  }
}

// The product for `rows` rows of x, from `first_row`.
template <class W>
class Product {
  using F = Format<W>;

 public:
  Product(const Tensor& out, const Tensor& x, const Tensor& packed, const MaybeTensor& bias,
          i64 first_row, i64 rows)
      : out_(out),
        packed_(packed),
        first_row_(first_row),
        rows_(rows),
        panels_(packed.shape[0]),
        steps_(packed.shape[1]),
        // Passes of equal depth, in whole vectors.
        pass_steps_(round_up(ceil_div(steps_, ceil_div(steps_, kDepth / F::kGroup)), 16)),
        passes_(ceil_div(steps_, pass_steps_)) {
    const i64 x_words = passes_ * rows * F::kRowWords;
    x_ = shared_scratch(x_words + panels_ * kPanel);
    if (bias) widen(bias_ = x_ + x_words, bias->data, bias->type, bias->cols());
    parallel_rows(rows, x.cols(), [&](i64 first, i64 last) {
      for (i64 r = first; r < last; ++r) convert_row(r, x.at<W>(first_row + r), x);
    });
  }

  void run() const {
    if (rows_ <= kStreamRows) return stream();
    const i64 row_tasks = ceil_div(rows_, kTaskRows);
    const i64 task_rows = round_up(ceil_div(rows_, row_tasks), kTileRows);
    // Narrower tasks where wide ones would be too few to share out evenly.
    const i64 fair = panels_ * row_tasks / (8 * thread_count()) / kTilePanels * kTilePanels;
    const i64 task_panels = std::clamp<i64>(fair, kTilePanels, kTaskCols / kPanel);
    const i64 col_tasks = ceil_div(panels_, task_panels);
    parallel_for(row_tasks * col_tasks, [&](i64 task) {
      const i64 row = task / col_tasks * task_rows, panel = task % col_tasks * task_panels;
      block(row, std::min(task_rows, rows_ - row), panel, std::min(task_panels, panels_ - panel));
    });
  }

 private:
  float* x_at(i64 pass, i64 row) const { return x_ + (pass * rows_ + row) * F::kRowWords; }
  i64 steps_in(i64 pass) const { return std::min(pass_steps_, steps_ - pass * pass_steps_); }

  // A tile that overhangs the matrix repeats the last panel, and those sums are dropped.
  const W* panel_at(i64 panel, i64 pass) const {
    return packed_.at<W>(std::min(panel, panels_ - 1)) + pass * pass_steps_ * kPanel * F::kGroup;
  }

  void convert_row(i64 row, const W* from, const Tensor& x) const {
    for (i64 pass = 0; pass < passes_; ++pass) {
      const i64 first = pass * pass_steps_ * F::kGroup;
      const i64 count = std::min(pass_steps_ * F::kGroup, x.cols() - first);
      float* to = x_at(pass, row);
      if constexpr (F::kDot) {
        to[(count - 1) / 2] = 0;  // The partner of an odd last input.
        std::memcpy(to, from + first, count * sizeof(W));
      } else {
        widen(to, from + first, x.type, count);
      }
    }
  }

  void finish(float* sums, i64 sums_stride, i64 row, i64 rows, i64 panel, i64 panels) const {
    const i64 col = panel * kPanel, cols = std::min(panels * kPanel, out_.cols() - col);
    for (i64 r = 0; r < rows; ++r, sums += sums_stride) {
      for (i64 c = 0; bias_ && c < cols; c += kLanes) {
        store(sums + c, load(sums + c) + load(bias_ + col + c));
      }
      narrow(out_.row(first_row_ + row + r) + col * size_of(out_.type), out_.type, sums, cols);
    }
  }

  // Task i takes panel i of each of kStreams stretches, so task i + 1 continues every stream.
  void stream() const {
    const i64 tasks = ceil_div(panels_, kStreams);
    parallel_for(tasks, [&](i64 task) {
      alignas(64) float sums[kStreamRows * kStreams * kPanel];
      for (i64 pass = 0; pass < passes_; ++pass) {
        const W* w[kStreams];
        for (int s = 0; s < kStreams; ++s) w[s] = panel_at(task + s * tasks, pass);
        with_count<kStreamRows>(rows_, [&](auto rows) {
          tile<W, rows(), kStreams>(sums, kStreams * kPanel, pass > 0, x_at(pass, 0), w,
                                    steps_in(pass), {kReadAhead, F::kStepBytes});
        });
      }
      for (int s = 0; s < kStreams && task + s * tasks < panels_; ++s) {
        finish(sums + s * kPanel, kStreams * kPanel, 0, rows_, task + s * tasks, 1);
      }
    });
  }

  void block(i64 row, i64 rows, i64 panel, i64 panels) const {
    if (rows <= 0) return;
    constexpr i64 kWidth = kTilePanels * kPanel;
    const i64 strips = ceil_div(panels, kTilePanels), tiles = ceil_div(rows, kTileRows);
    const i64 stride = strips * kWidth + 16;
    float* sums = thread_scratch(rows * stride);
    for (i64 pass = 0; pass < passes_; ++pass) {
      const i64 steps = steps_in(pass);
      for (i64 strip = 0; strip < strips; ++strip) {
        const i64 first = panel + strip * kTilePanels;
        const W* w[kTilePanels];
        for (int p = 0; p < kTilePanels; ++p) w[p] = panel_at(first + p, pass);
        // The tiles share out the fetching of the next piece, so memory works while they do.
        const W* next = strip + 1 < strips   ? panel_at(first + kTilePanels, pass)
                        : pass + 1 < passes_ ? panel_at(panel, pass + 1)
                                             : panel_at(panel + panels, 0);
        Ahead ahead{(next - w[0]) * i64(sizeof(W)),
                    ceil_div(pass_steps_ * F::kStepBytes, tiles * steps)};
        for (i64 t = 0, done = 0; t < tiles; ++t, ahead.offset += ahead.advance * steps) {
          const i64 height = rows / tiles + (t < rows % tiles);
          with_count<kTileRows>(height, [&](auto n) {
            tile<W, n(), kTilePanels>(sums + done * stride + strip * kWidth, stride, pass > 0,
                                      x_at(pass, row + done), w, steps, ahead);
          });
          done += height;
        }
      }
    }
    finish(sums, stride, row, rows, panel, panels);
  }

  const Tensor &out_, &packed_;
  const i64 first_row_, rows_, panels_, steps_, pass_steps_, passes_;
  float *x_, *bias_ = nullptr;
};

inline void run(const Tensor& out, const Tensor& x, const Tensor& packed, const MaybeTensor& bias) {
  with_type(packed.type, [&](auto* tag) {
    using W = std::remove_pointer_t<decltype(tag)>;
    const i64 rows = x.shape[0], batch = ceil_div(rows, ceil_div(rows, kBatchRows));
    for (i64 first = 0; first < rows; first += batch) {
      Product<W>(out, x, packed, bias, first, std::min(batch, rows - first)).run();
    }
  });
}

}  // namespace hw::HW_ISA::linear
