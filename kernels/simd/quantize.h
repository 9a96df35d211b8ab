// Rounds weights to evenly spaced integers around zero, with a scale for each 32 inputs.
#pragma once

#include "simd/bytes.h"
#include "simd/math.h"

namespace hw::HW_ISA::quantize {

HW_INLINE V clamp(V x, float low, float high) {
  return x > low ? (x < high ? x : splat(high)) : splat(low);
}

// The nearest scale that float16 holds, which is never zero.
HW_INLINE V storable(V scale) {
  const V size = from_f16(to_f16(clamp(-minus_abs(scale), 0x1p-24f, 65504)));
  return scale < 0 ? -size : size;
}

// The integer for a weight, from -middle to middle - 1.
HW_INLINE V level(V weight, V inverse, float middle) {
  return (clamp(weight * inverse, -middle, middle - 1) + kRounder) - kRounder;
}

// Each lane is one row's group. The scale takes the sign that gives the largest weight the longer,
// negative side of the grid. Few levels make it pay to clip that weight, or to fall short of it. So
// this tries several widths, fits each by least squares, and keeps the one with the least error.
inline V fit(const V* weights, float middle) {
  V extreme{};
  for (int k = 0; k < kQuantGroup; ++k)
    extreme = minus_abs(weights[k]) < minus_abs(extreme) ? weights[k] : extreme;
  if (middle == 128) return storable(-minus_abs(extreme) / 127);
  V best = extreme / -middle, most{};
  for (const float more : {0.0f, -0.9f, -0.6f, -0.3f, 0.3f, 0.6f, 0.9f}) {
    const V inverse = 1 / storable(extreme / -(middle + more));
    V products{}, squares{};
    for (int k = 0; k < kQuantGroup; ++k) {
      const V code = level(weights[k], inverse, middle);
      products += code * weights[k], squares += code * code;
    }
    // The error falls by `gain`. Where it is NaN, every level is 0, and the comparison fails.
    const V scale = products / squares, gain = scale * products;
    best = gain > most ? scale : best;
    most = gain > most ? gain : most;
  }
  return storable(best);
}

// Least squares shrinks every group a little. Those errors all lie along the weights, so in a
// product they add up, where the others cancel. This scale leaves no error in that direction.
inline V without_bias(const V* weights, V step, float middle) {
  const V inverse = 1 / step;
  V squares{}, products{};
  for (int k = 0; k < kQuantGroup; ++k)
    squares += weights[k] * weights[k], products += level(weights[k], inverse, middle) * weights[k];
  return products != 0 ? storable(squares / products) : step;
}

// One group of a few rows, with a row in each lane.
struct Group {
  void read(const Rounding& job, i64 row, i64 lanes, i64 first_input) {
    first = first_input, count = std::min(kQuantGroup, job.weight.cols() - first);
    std::fill_n(weights, kQuantGroup, V{});
    for (int lane = 0; lane < lanes; ++lane) {
      alignas(64) float line[kQuantGroup];
      const char* from = job.weight.row(row + lane) + first * size_of(job.weight.type);
      widen(line, from, job.weight.type, count);
      for (i64 k = 0; k < count; ++k) weights[k][lane] = line[k];
    }
    for (i64 k = 0; k < count && job.input_scales; ++k)
      weights[k] *= 1 / *job.input_scales->at<float>(first + k);
  }

  V nan_if_not_finite() const {
    V sum{};
    for (i64 k = 0; k < count; ++k) sum += 0 * weights[k];
    return sum;
  }

  void write_codes(const Tensor& codes, i64 row, i64 lanes, float middle) const {
    const V inverse = 1 / step;
    U found[kQuantGroup];
    for (int k = 0; k < kQuantGroup; ++k)
      found[k] = U(level(weights[k], inverse, middle) + middle + kRounder);
    for (int lane = 0; lane < lanes; ++lane) {
      uint8_t* to = codes.at<uint8_t>(row + lane, first);
      for (i64 k = 0; k < count; ++k) to[k] = found[k][lane];
    }
  }

  V weights[kQuantGroup];
  V step, scale;  // The weights are rounded to multiples of `step`, and restored with `scale`.
  i64 first, count;
};

// Writes each group's scale as a multiple of a shared one, which it returns.
inline V share_scale(Group* groups, const Tensor& multipliers, i64 row, i64 lanes) {
  V largest{};
  for (int g = 0; g < kTwoLevelGroups; ++g) largest = max(largest, -minus_abs(groups[g].scale));
  const V shared = storable(largest / 127);
  for (Group* group = groups; group < groups + kTwoLevelGroups; ++group) {
    const V size = (clamp(-minus_abs(group->scale) / shared, 1, 127) + kRounder) - kRounder;
    const V multiplier = group->scale < 0 ? -size : size;
    group->step *= multiplier * shared / group->scale;  // So that the codes suit what is stored.
    for (int lane = 0; lane < lanes; ++lane)
      *multipliers.at<uint8_t>(row + lane, group->first / kQuantGroup) = multiplier[lane] + 128;
  }
  return shared;
}

inline void round_rows_in_pairs(const Rounding& job) {
  const i64 rows = job.weight.shape[0];
  parallel_for(ceil_div(rows, kLanes), [&](i64 task) {
    const i64 row = task * kLanes, lanes = std::min<i64>(kLanes, rows - row);
    for (i64 first = 0; first < job.scales.cols(); first += 2) {
      Group pair[2];
      for (int g = 0; g < 2; ++g) pair[g].read(job, row, lanes, (first + g) * kQuantGroup);
      const V step = max(fit(pair[0].weights, 128), fit(pair[1].weights, 128));
      const Halves stored =
          to_f16(step + pair[0].nan_if_not_finite() + pair[1].nan_if_not_finite());
      for (int g = 0; g < 2; ++g) {
        pair[g].step = step;
        pair[g].write_codes(job.codes, row, lanes, 128);
        for (int lane = 0; lane < lanes; ++lane)
          *job.scales.at<uint16_t>(row + lane, first + g) = stored[lane];
      }
    }
  });
}

inline void round_rows(const Rounding& job) {
  const i64 rows = job.weight.shape[0], sharing = job.multipliers ? kTwoLevelGroups : 1;
  if (job.paired) return round_rows_in_pairs(job);
  const float middle = 1 << (job.bits - 1);
  parallel_for(ceil_div(rows, kLanes), [&](i64 task) {
    const i64 row = task * kLanes, lanes = std::min<i64>(kLanes, rows - row);
    for (i64 block = 0; block < job.scales.cols(); ++block) {
      Group groups[kTwoLevelGroups];
      V nan_if_not_finite{};
      for (i64 g = 0; g < sharing; ++g) {
        Group& group = groups[g];
        group.read(job, row, lanes, (block * sharing + g) * kQuantGroup);
        group.step = fit(group.weights, middle);
        group.scale = job.bits < 8 ? without_bias(group.weights, group.step, middle) : group.step;
        nan_if_not_finite += group.nan_if_not_finite();
      }
      const V scale =
          job.multipliers ? share_scale(groups, *job.multipliers, row, lanes) : groups[0].scale;
      const Halves stored = to_f16(scale + nan_if_not_finite);
      for (int lane = 0; lane < lanes; ++lane)
        *job.scales.at<uint16_t>(row + lane, block) = stored[lane];
      for (i64 g = 0; g < sharing; ++g) groups[g].write_codes(job.codes, row, lanes, middle);
    }
  });
}

// Adds to `sums` the square of each weight in its column, as a share of its row's mean square.
// Each sum is taken in the order of the rows, whatever the threads.
inline void add_column_squares(const Tensor& sums, const Tensor& weight) {
  const i64 rows = weight.shape[0], inputs = weight.cols();
  float* inverses = shared_scratch(rows);
  with_type(weight.type, [&](auto* tag) {
    const auto squares = [&](i64 row, i64 col) {
      const V values = load(reinterpret_cast<decltype(tag)>(weight.row(row)) + col, inputs - col);
      return values * values;
    };
    parallel_for(rows, [&](i64 row) {
      V total{};
      for (i64 col = 0; col < inputs; col += kLanes) total += squares(row, col);
      inverses[row] = inputs / (sum_of(total) + 1e-30f);
    });
    constexpr i64 kTaskCols = 256;
    parallel_for(ceil_div(inputs, kTaskCols), [&](i64 task) {
      const i64 last = std::min(inputs, (task + 1) * kTaskCols);
      for (i64 row = 0; row < rows; ++row) {
        for (i64 col = task * kTaskCols; col < last; col += kLanes) {
          float* to = sums.at<float>(col);
          const V sum = fused(load(to, last - col), squares(row, col), splat(inverses[row]));
          store(to, sum, last - col);
        }
      }
    });
  });
}

}  // namespace hw::HW_ISA::quantize
