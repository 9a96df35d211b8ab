// Cuts a matrix product, or one for each of several experts, into tasks of equal cost.
#pragma once

#include "pool.h"

namespace hw {

// The work is a table. A band is some rows of x, a column is a few of a weight's panels, and the
// cells of one band all cost the same. The cells are laid in a line: memory node by memory node,
// each with its own columns, and within a node band by band. The tasks are equal lengths of that
// line, so every thread has as much to do as the next, and reads the weights on its own node.
class Grid {
 public:
  // `costs_before` has bands + 1 running totals of a cell's cost. If null, every cell costs 1.
  Grid(i64 bands, const i64* costs_before, i64 columns)
      : bands_(bands), costs_before_(costs_before), columns_(columns), nodes_(node_count()) {}

  // Calls `body(band, first_column, columns)` on every cell, in this many tasks for each thread.
  template <class Body>
  void run(i64 tasks_per_thread, const Body& body) const {
    const i64 tasks = std::min(bands_ * columns_, tasks_per_thread * thread_count());
    parallel_for(tasks, [&](i64 task) {
      const i64 last = first_cell(task + 1, tasks);
      for (i64 cell = first_cell(task, tasks); cell < last;) {
        const Span span = span_from(cell);
        const i64 count = std::min(span.columns, last - cell);
        body(span.band, span.first_column, count);
        cell += count;
      }
    });
  }

 private:
  struct Span {
    i64 band, first_column, columns;
  };

  i64 first_column(i64 node) const { return quotient(columns_ * node, nodes_); }
  i64 node_of(i64 column) const { return quotient((column + 1) * nodes_ - 1, columns_); }
  i64 first_cell(i64 task, i64 tasks) const;
  Span span_from(i64 cell) const;  // To the last column of its node.

  const i64 bands_;
  const i64* const costs_before_;
  const i64 columns_, nodes_;
};

// Into how many bands to cut `rows`: at least `fewest`, and more if threads would stand idle.
i64 count_bands(i64 rows, i64 fewest, i64 columns);

}  // namespace hw
