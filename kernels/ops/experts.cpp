// Runs the experts that each token has chosen, all of a layer's at once.
//
// Each choice of a local expert is a row, and the rows are sorted by expert. A task takes a run of
// one expert's rows through both of its products, on one thread and with no barrier. Where such
// tasks would be too few for the threads, or would read another memory node's part of the weights,
// each product is a pass of its own, cut by its outputs.
#include <cstring>
#include <vector>

#include "grid.h"
#include "isa.h"
#include "ops/packed.h"
#include "ops/registry.h"
#include "ops/scratch.h"
#include "pool.h"

namespace hw {
namespace {

// As many rows as the products take against one reading of a weight.
constexpr i64 kRunRows = 192;

// Tasks of uneven size, on threads of uneven speed, need about this many each to end together.
constexpr i64 kTasksPerThread = 8;

// A pass is cut into columns of this many outputs, which is a whole tile on any instruction set.
constexpr i64 kColumn = 2 * kPanel;

struct Run {
  i64 expert, first, rows;

  // Up to about five rows, a product takes the time of reading its weight.
  i64 cost() const { return std::max<i64>(8, rows + 3); }
};

struct SortedChoices {
  std::vector<i64> token_of_row;
  std::vector<i64> row_of_choice;  // [tokens, choices]. -1 if another rank holds the expert.
  std::vector<Run> runs;
};

// `expert_map` maps an id to a local expert, or to -1 on another rank.
SortedChoices sort_by_expert(const Ints& ids, const MaybeTensor& expert_map, i64 experts) {
  SortedChoices sorted;
  std::vector<i64> next(experts);
  for (i64 t = 0; t < ids.size(); ++t) {
    for (i64 i = 0; i < ids.cols(); ++i) {
      const i64 expert = expert_map ? Ints(*expert_map, "expert_map")(ids(t, i)) : ids(t, i);
      if (!expert_map || expert >= 0) ++next[in_range(expert, experts, "expert")];
      sorted.row_of_choice.push_back(expert);
    }
  }
  i64 total = 0;
  for (i64 expert = 0; expert < experts; ++expert) {
    const i64 rows = std::exchange(next[expert], total), runs = ceil_div(rows, kRunRows);
    for (i64 i = 0; i < runs; ++i) {
      sorted.runs.push_back(
          {expert, total + rows * i / runs, rows * (i + 1) / runs - rows * i / runs});
    }
    total += rows;
  }
  sorted.token_of_row.resize(total);
  for (size_t choice = 0; choice < sorted.row_of_choice.size(); ++choice) {
    i64& row = sorted.row_of_choice[choice];
    if (row >= 0) sorted.token_of_row[row = next[row]++] = choice / ids.cols();
  }
  return sorted;
}

MaybeTensor of_expert(const MaybeTensor& stack, i64 expert) {
  return stack ? MaybeTensor(stack->select(0, expert)) : std::nullopt;
}

// One product, for every expert. Each tensor stacks what `linear` takes for one of them.
struct Projection {
  Tensor weights;
  i64 tag;
  MaybeTensor order, input_scales, biases;
  const Format* format = nullptr;

  void check(i64 experts, i64 outputs, i64 inputs, DType type) {
    check_shape(weights, "the experts' weights", {experts, kAny, kAny, kAny});
    if (order) check_shape(*order, "order", {experts, kAny});
    if (input_scales) check_shape(*input_scales, "input_scales", {experts, kAny});
    if (biases) check_floats(*biases, "biases", {experts, outputs});
    format = &check_weight(weights.select(0, 0), tag, of_expert(order, 0),
                           of_expert(input_scales, 0), outputs, inputs, type);
  }

  // Outputs [first, last), as far as there are any.
  void apply(const Tensor& out, const Tensor& x, i64 expert, i64 first, i64 last) const {
    const i64 count = std::min(last, out.cols()) - first;
    const Tensor panels =
        weights.select(0, expert).slice(0, first / kPanel, ceil_div(count, kPanel));
    MaybeTensor bias;
    if (biases) bias = biases->select(0, expert).slice(0, first, count);
    format->linear({out.slice(1, first, count), x, panels, bias, of_expert(order, expert),
                    of_expert(input_scales, expert)});
  }
};

// out[t] = the weighted sum, over t's experts, of down @ gating(up @ x), with Gating as in isa.h.
// `ups` holds each expert's gate and then, if it is gated, its up projection, of `inner` each.
// Where those two are stored differently, `ups` holds the gate alone, and `seconds` the other.
void experts(const Tensor& out, const Tensor& x, const Tensor& weights, const Tensor& ids,
             const MaybeTensor& expert_map,  //
             const Tensor& ups, i64 up_tag, const MaybeTensor& up_order,
             const MaybeTensor& up_scales,  //
             const MaybeTensor& seconds, i64 second_tag, const MaybeTensor& second_order,
             const MaybeTensor& second_scales,  //
             const Tensor& downs, i64 down_tag, const MaybeTensor& down_order,
             const MaybeTensor& down_scales,  //
             const MaybeTensor& up_biases, const MaybeTensor& down_biases, i64 inner, i64 function,
             i64 gated, double limit, double offset, double sharpness, i64 limit_after) {
  check_floats(x, "x", {kAny, kAny});
  check_floats_like(out, "out", x);
  const i64 tokens = x.shape[0], width = x.cols(), wide = gated ? 2 * inner : inner;
  check_shape(ups, "ups", {kAny, kAny, kAny, kAny});
  require(gated || !seconds, "an expert with no gate has one up projection");
  if (up_biases) check_floats(*up_biases, "biases", {ups.shape[0], wide});
  Projection down{downs, down_tag, down_order, down_scales, down_biases};
  down.check(ups.shape[0], width, inner, x.type);
  Projection up[] = {{ups, up_tag, up_order, up_scales, {}},
                     {seconds.value_or(ups), second_tag, second_order, second_scales, {}}};
  const i64 parts = seconds ? 2 : 1, part_width = wide / parts;
  for (i64 i = 0; i < parts; ++i) {
    if (up_biases) up[i].biases = up_biases->slice(1, i * part_width, part_width);
    up[i].check(ups.shape[0], part_width, width, x.type);
  }
  check_float32(weights, "weights", {tokens, kAny});
  check_ints(ids, "ids", {tokens, weights.cols()});
  const Gating gating{Activation(in_range(function, i64(Activation::end), "activation")),
                      gated != 0,
                      float(limit),
                      float(offset),
                      float(sharpness),
                      limit_after != 0};
  const SortedChoices sorted = sort_by_expert(Ints(ids, "ids", 2), expert_map, ups.shape[0]);
  const i64 rows = sorted.token_of_row.size(), runs = sorted.runs.size();

  static ScratchMatrix all_results, all_gates;
  const Tensor results = all_results.get(DType::f32, rows, width);
  const auto run_up = [&](const Tensor& gates, const Run& run, i64 first, i64 last) {
    thread_local ScratchMatrix gathered;
    const Tensor in = gathered.get(x.type, run.rows, width);
    for (i64 r = 0; r < run.rows; ++r) {
      std::memcpy(in.row(r), x.row(sorted.token_of_row[run.first + r]), width * size_of(x.type));
    }
    for (i64 i = 0; i < parts; ++i)
      up[i].apply(gates.slice(1, i * part_width, part_width), in, run.expert, first, last);
  };
  const auto run_down = [&](const Tensor& gates, const Run& run, i64 first, i64 last) {
    thread_local ScratchMatrix activated;
    const Tensor in = activated.get(x.type, run.rows, inner);
    kernels().gate(in, gates, gating);
    down.apply(results.slice(0, run.first, run.rows), in, run.expert, first, last);
  };
  const i64 threads = thread_count();
  if (threads == 1 || (node_count() == 1 && runs >= kTasksPerThread * threads)) {
    parallel_for(runs, [&](i64 task) {
      thread_local ScratchMatrix own_gates;
      const Run& run = sorted.runs[task];
      const Tensor gates = own_gates.get(DType::f32, run.rows, wide);
      run_up(gates, run, 0, part_width);
      run_down(gates, run, 0, width);
    });
  } else {
    const Tensor gates = all_gates.get(DType::f32, rows, wide);
    std::vector<i64> costs{0};
    for (const Run& run : sorted.runs) costs.push_back(costs.back() + run.cost());
    const auto pass = [&](i64 outputs, const auto& product) {
      // Each task prepares its rows anew, so it should have several columns to use them on.
      const i64 columns = ceil_div(outputs, kColumn);
      const i64 tasks = std::clamp<i64>(runs * columns / (4 * threads), 1, kTasksPerThread);
      Grid(runs, costs.data(), columns).run(tasks, [&](i64 band, i64 column, i64 count) {
        const Run& run = sorted.runs[band];
        product(gates.slice(0, run.first, run.rows), run, column * kColumn,
                (column + count) * kColumn);
      });
    };
    pass(part_width, run_up);
    pass(width, run_down);
  }
  kernels().weighted_sum(out, results, sorted.row_of_choice.data(), weights);
}
HW_OPERATOR(experts);

}  // namespace
}  // namespace hw
