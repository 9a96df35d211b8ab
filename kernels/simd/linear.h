// Cuts a matrix product on packed weights into calls of one register tile.
//
// A weight is stored as panels of 16 outputs, and a panel as steps of a few inputs (see isa.h). The
// tile of its format, in formats/, multiplies a few rows of x by a few panels, and keeps the sums
// in registers. The steps are taken in passes, each short enough for its part of x to stay in L1.
// Every output is summed in the order of its inputs, however the work is cut.
//
// Few rows are bound by reading the weights, so they take several panels at once, each a read
// stream. More rows are bound by arithmetic, so they reuse a piece of a panel while it is in L1.
#pragma once

#include "grid.h"
#include "simd/vec.h"

namespace hw::HW_ISA::linear {

constexpr int kVectorsPerPanel = kPanel / kLanes;

// The width of the many-row tile.
constexpr int kTilePanels = kLanes == 16 ? 2 : 1;

// The few-row tile: as many read streams as leave room for the sums of one row, up to four.
constexpr int kStreams = std::min(4, kRegisters / 2 / kVectorsPerPanel);

// The streams that a thread reads, and the bytes ahead in each that it prefetches. Together they
// cover a memory latency at one core's rate.
struct Reading {
  i64 streams, ahead;
};

// Zen 4 reads a fifth slower when it is asked for more than about 24 cache lines at a time.
inline Reading several_streams() { return {kStreams, is_zen4() ? 256 : 1024}; }

// A task's rows and columns. Its part of x (for one pass) and its sums fit a 512 KB L2.
constexpr i64 kTaskRows = 192, kTaskCols = 128;

// Rows of x converted at a time, which bounds the scratch memory.
constexpr i64 kBatchRows = 4 * kTaskRows;

// What a tile prefetches: from `offset` bytes past each panel's start, `advance` bytes a step.
struct Prefetch {
  i64 offset, advance;
  bool non_temporal = false;  // Only the few-row tile looks at this.
  i64 skew = 0;  // More offset for the many-row tile's second panel, if it reads from a buffer.
};

// How the tiles come by their weights. Most formats are multiplied where they lie, as here. One
// that has to be restored first brings a class of its own, with these members.
template <class F>
struct InPlace {
  static constexpr i64 step_bytes = F::kStepBytes, kBufferBytes = 64;
  // The registers that the few-row tile has for sums, and the rows that it takes in any case.
  // Four rows are a token and three drafts, which are still bound by reading the weights.
  static constexpr int kStreamSums = F::kSums, kStreamRows = 4;

  static Reading reading(i64 /*rows*/) { return several_streams(); }

  explicit InPlace(const Linear& whole) : steps(whole.packed.shape[1]) {}

  const char* at(const char* panel, i64 step) const { return panel + step * step_bytes; }

  // Steps [first, first + count) of a panel, in the form that F's tile reads.
  const char* piece(char* /*buffer*/, const char* panel, i64 first, i64 /*count*/) const {
    return at(panel, first);
  }

  // Where a stream has got to in its panel.
  using Cursor = const char*;
  Cursor start(const char* panel) const { return panel; }

  // F's tile on the next steps of each stream, for weights that are used only once.
  template <int Rows, int Panels>
  void stream(float* sums, i64 sums_stride, const float* x, Cursor* cursors, i64 first, i64 count,
              Prefetch prefetching) const {
    F::template tile<Rows, Panels>(sums, sums_stride, first > 0, x, cursors, count, prefetching);
    for (int p = 0; p < Panels; ++p) cursors[p] += count * step_bytes;
  }

  const i64 steps;
};

// `rows` rows of a product, from `first_row`.
class Operands {
 public:
  Operands(const Linear& whole, i64 first_row, i64 rows)
      : whole_(whole), first_row_(first_row), rows_(rows), panels_(whole.packed.shape[0]) {}

 protected:
  // Room for the converted x.
  float* reserve(i64 words) {
    float* scratch = shared_scratch(words + panels_ * kPanel);
    if (const MaybeTensor& b = whole_.bias)
      widen(bias_ = scratch + words, b->data, b->type, b->cols());
    return scratch;
  }

  // A row of x as the weight's inputs, and its type. It lasts until the thread's next call.
  HW_NOINLINE std::pair<const char*, DType> inputs_of(i64 row) const {
    const Tensor& x = whole_.x;
    const char* given = x.row(first_row_ + row);
    if (!whole_.order && !whole_.input_scales) return {given, x.type};
    const i64 width = round_up(x.cols(), kPanel), inputs = whole_.inputs();
    float* values = thread_scratch(width + round_up(inputs, kPanel));
    widen(values, given, x.type, x.cols());
    if (whole_.order) {
      const uint32_t* order = whole_.order->at<uint32_t>(0);
      for (i64 i = 0, cols = x.cols(); i < inputs; ++i)
        values[width + i] = order[i] < cols ? values[order[i]] : 0;
      values += width;
    }
    if (whole_.input_scales) {
      const float* scales = whole_.input_scales->at<float>(0);
      for (i64 i = 0; i < inputs; i += kLanes)
        store(values + i, load(values + i) * load(scales + i, inputs - i));
    }
    return {reinterpret_cast<const char*>(values), DType::f32};
  }

  // A tile that overhangs the matrix repeats the last panel, and those sums are dropped.
  const char* panel_start(i64 panel) const {
    const Tensor& packed = whole_.packed;
    return packed.data + std::min(panel, panels_ - 1) * packed.stride[0] * size_of(packed.type);
  }

  HW_NOINLINE void finish(const float* sums, i64 sums_stride, i64 row, i64 rows, i64 panel,
                          i64 panels) const {
    const Tensor& out = whole_.out;
    const i64 col = panel * kPanel, cols = std::min(panels * kPanel, out.cols() - col);
    const float* bias = bias_ ? bias_ + col : nullptr;
    with_type(out.type, [&](auto* tag) {
      auto* first = out.at<std::remove_pointer_t<decltype(tag)>>(first_row_ + row, 0) + col;
      for (i64 r = 0, stride = out.stride[0]; r < rows; ++r) {
        for (i64 c = 0; c < cols; c += kLanes) {
          const V sum = load(sums + r * sums_stride + c);
          store(first + r * stride + c, bias ? sum + load(bias + c) : sum, cols - c);
        }
      }
    });
  }

  const Linear& whole_;
  const i64 first_row_, rows_, panels_;

 private:
  float* bias_ = nullptr;
};

// `F` is a format's Tile, which also converts x to the form that it multiplies. Where it has a
// matrix_tile, for up to kMatrixRows rows, that is its many-row tile.
template <class F, class Weights = InPlace<F>>
class Product : Operands {
  static constexpr int kTileRows =
      F::kMatrixRows ? F::kMatrixRows : F::kSums / (kTilePanels * kVectorsPerPanel);
  static constexpr int kStreamRows =
      std::max(Weights::kStreamRows, F::kSums / (kStreams * kVectorsPerPanel));

 public:
  static HW_NOINLINE void multiply(const Linear& whole, const Weights& weights) {
    const i64 rows = whole.x.shape[0], batch = ceil_div(rows, ceil_div(rows, kBatchRows));
    for (i64 first = 0; first < rows; first += batch)
      Product(whole, weights, first, std::min(batch, rows - first)).run();
  }

 private:
  Product(const Linear& whole, const Weights& weights, i64 first_row, i64 rows)
      : Operands(whole, first_row, rows), weights_(weights) {}

  void run() {
    x_ = reserve(passes_ * rows_ * F::kRowWords);
    parallel_rows(rows_, whole_.x.cols(), [&](i64 first, i64 last) {
      for (i64 r = first; r < last; ++r) convert_row(r);
    });
    if (rows_ <= kStreamRows) return with_count<kStreamRows>(rows_, [&](auto n) { stream<n()>(); });
    const i64 strips = ceil_div(panels_, kTilePanels), threads = thread_count();
    const i64 bands = count_bands(rows_, ceil_div(rows_, kTaskRows), strips);
    // Narrower tasks where wide ones would be too few to share out evenly.
    const i64 each = ceil_div(bands * strips, threads);
    const i64 tasks = std::max(ceil_div(each, kTaskCols / kPanel / kTilePanels),
                               std::min<i64>(each, threads > 1 ? 8 : 1));
    // A matrix tile that is partly empty takes as long as a full one.
    const i64 unit = F::kMatrixRows && rows_ >= bands * kTileRows ? kTileRows : 1;
    const i64 units = ceil_quotient(rows_, unit);
    const auto first_row = [&](i64 band) {
      return std::min(rows_, quotient(units * band, bands) * unit);
    };
    Grid(bands, nullptr, strips).run(tasks, [&](i64 band, i64 strip, i64 count) {
      const i64 row = first_row(band), panel = strip * kTilePanels;
      block(row, first_row(band + 1) - row, panel, std::min(count * kTilePanels, panels_ - panel));
    });
  }

  float* x_at(i64 pass, i64 row) const { return x_ + (pass * rows_ + row) * F::kRowWords; }
  i64 steps_in(i64 pass) const { return std::min(pass_steps_, steps_ - pass * pass_steps_); }

  const char* panel_at(i64 panel, i64 pass) const {
    return weights_.at(panel_start(panel), pass * pass_steps_);
  }

  void convert_row(i64 row) const {
    const auto [inputs, type] = inputs_of(row);
    for (i64 pass = 0, depth = pass_steps_ * F::kGroup; pass < passes_; ++pass) {
      const i64 count = std::min(depth, whole_.inputs() - pass * depth);
      F::convert(x_at(pass, row), inputs + pass * depth * size_of(type), type, count);
    }
  }

  template <int Rows>
  void stream() const {
    const i64 panel_bytes = whole_.packed.stride[0] * size_of(whole_.packed.type);
    const Streams plan(panels_, panel_bytes, thread_count(), reading_.streams);
    const i64 tasks = plan.tasks;
    about_to_stream({uintptr_t(whole_.packed.data), panels_, panel_bytes, reading_.streams});
    parallel_for(plan.ranges * tasks, [&](i64 task) {
      const i64 range = quotient(task, tasks), last = plan.first_panel(range + 1);
      const i64 first = plan.first_panel(range) + task - range * tasks;
      alignas(64) float sums[Rows * kStreams * kPanel];
      typename Weights::Cursor cursors[kStreams];
      i64 streams = 0;
      for (; streams < reading_.streams && first + streams * tasks < last; ++streams)
        cursors[streams] = weights_.start(panel_start(first + streams * tasks));
      for (i64 pass = 0; pass < passes_; ++pass) stream_pass<Rows>(sums, cursors, streams, pass);
      for (i64 s = 0; s < streams; ++s) {
        finish(sums + s * kPanel, kStreams * kPanel, 0, rows_, first + s * tasks, 1);
      }
    });
  }

  template <int Rows>
  HW_INLINE void stream_pass(float* sums, typename Weights::Cursor* cursors, i64 streams,
                             i64 pass) const {
    // Where the sums of all the streams do not fit the registers, the streams take turns.
    constexpr int kRoom = Weights::kStreamSums / (Rows * kVectorsPerPanel);
    constexpr int kAtOnce = kRoom >= kStreams ? kStreams : kRoom >= 2 ? 2 : 1;
    // Each width of tile is compiled apart, and three streams at once pay only for one row.
    constexpr int kNarrower = Rows == 1 ? kAtOnce : std::min(2, kAtOnce);
    i64 s = 0;
    const auto take = [&](auto n) __attribute__((always_inline)) {
      const Prefetch prefetching{reading_.ahead * (reading_.streams >= 2 * n() ? 2 : 1),
                                 weights_.step_bytes, non_temporal_pays()};
      weights_.template stream<Rows, n()>(sums + s * kPanel, kStreams * kPanel, x_at(pass, 0),
                                          cursors + s, pass * pass_steps_, steps_in(pass),
                                          prefetching);
      s += n();
    };
    while (s + kAtOnce <= streams) take(std::integral_constant<int, kAtOnce>{});
    while (s < streams) with_count<kNarrower>(streams - s, take);
  }

  template <class... Arguments>
  static HW_INLINE void tile(i64 rows, Arguments... arguments) {
    if constexpr (F::kMatrixRows > 0) {
      F::matrix_tile(rows, arguments...);
    } else {
      with_count<kTileRows>(rows,
                            [&](auto n) { F::template tile<n(), kTilePanels>(arguments...); });
    }
  }

  void block(i64 row, i64 rows, i64 panel, i64 panels) const {
    constexpr i64 kWidth = kTilePanels * kPanel;
    const i64 strips = ceil_div(panels, kTilePanels), tiles = ceil_div(rows, kTileRows);
    const i64 stride = strips * kWidth + 16;
    float* sums = thread_scratch(rows * stride);
    alignas(64) char buffers[kTilePanels][Weights::kBufferBytes];
    for (i64 pass = 0; pass < passes_; ++pass) {
      const i64 steps = steps_in(pass);
      for (i64 strip = 0; strip < strips; ++strip) {
        const i64 first = panel + strip * kTilePanels;
        const char* w[kTilePanels];
        for (int p = 0; p < kTilePanels; ++p)
          w[p] = weights_.piece(buffers[p], panel_start(first + p), pass * pass_steps_, steps);
        // The tiles share out the fetching of the next piece, so memory works while they do.
        const char* next = strip + 1 < strips   ? panel_at(first + kTilePanels, pass)
                           : pass + 1 < passes_ ? panel_at(panel, pass + 1)
                                                : panel_at(panel + panels, 0);
        Prefetch prefetching{next - w[0],
                             ceil_div(pass_steps_ * weights_.step_bytes, tiles * steps)};
        prefetching.skew = (panel_start(first + kTilePanels - 1) - panel_start(first)) -
                           (w[kTilePanels - 1] - w[0]);
        for (i64 t = 0, done = 0; t < tiles;
             ++t, prefetching.offset += prefetching.advance * steps) {
          const i64 height = F::kMatrixRows ? std::min<i64>(kTileRows, rows - done)
                                            : rows / tiles + (t < rows % tiles);
          tile(height, sums + done * stride + strip * kWidth, stride, pass > 0,
               x_at(pass, row + done), w, steps, prefetching);
          done += height;
        }
      }
    }
    finish(sums, stride, row, rows, panel, panels);
  }

  const Weights weights_;
  const Reading reading_ = Weights::reading(rows_);
  const i64 steps_ = weights_.steps;
  // Passes of equal depth.
  const i64 pass_steps_ = round_up(ceil_div(steps_, ceil_div(steps_, F::kPassSteps)), F::kPassUnit);
  const i64 passes_ = ceil_div(steps_, pass_steps_);
  float* x_ = nullptr;
};

template <class F, class Weights = InPlace<F>>
void multiply(const Linear& whole) {
  Product<F, Weights>::multiply(whole, Weights(whole));
}

}  // namespace hw::HW_ISA::linear
