#include "grid.h"

namespace hw {

i64 Grid::first_cell(i64 task, i64 tasks) const {
  if (!costs_before_ || task == tasks) return quotient(bands_ * columns_ * task, tasks);
  const i64 column_cost = costs_before_[bands_], cost = column_cost * columns_ * task / tasks;
  const i64 node = node_of(cost / column_cost);
  const i64 first = first_column(node), width = first_column(node + 1) - first;
  const i64 in_node = cost - first * column_cost;
  const i64* band = std::upper_bound(costs_before_, costs_before_ + bands_, in_node / width) - 1;
  const i64 in_band = in_node - band[0] * width, cell_cost = band[1] - band[0];
  return first * bands_ + (band - costs_before_) * width + (in_band + cell_cost / 2) / cell_cost;
}

Grid::Span Grid::span_from(i64 cell) const {
  const i64 node = node_of(quotient(cell, bands_));
  const i64 first = first_column(node), width = first_column(node + 1) - first;
  const i64 in_node = cell - first * bands_, band = quotient(in_node, width);
  const i64 column = in_node - band * width;
  return {band, first + column, width - column};
}

i64 count_bands(i64 rows, i64 fewest, i64 columns) {
  // Each band reads the weights again, which takes about as long as multiplying this many rows.
  constexpr i64 kReadingRows = 8;
  const i64 threads = thread_count();
  const auto time = [&](i64 bands) {
    return ceil_div(bands * columns, threads) * (ceil_div(rows, bands) + kReadingRows);
  };
  i64 best = fewest;
  // With 16 cells for each thread, one cell more or less hardly shows.
  for (i64 bands = fewest + 1; bands * kReadingRows <= rows && (bands - 1) * columns < 16 * threads;
       ++bands) {
    if (time(bands) < time(best)) best = bands;
  }
  return best;
}

}  // namespace hw
