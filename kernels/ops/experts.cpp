// Runs the experts that each token has chosen, all of a layer's at once.
//
// Each choice of a local expert is a row, and the rows are sorted by expert. A task takes a run of
// one expert's rows through both of its products, on one thread and with no barrier. Where such
// tasks would be too few for the threads, or would read another memory node's part of the weights,
// each product is a pass of its own, cut by its outputs.
#include <algorithm>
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
const SortedChoices& sort_by_expert(const Ints& ids, const MaybeTensor& expert_map, i64 experts) {
  // Allocating these each time would take longer than sorting one token's choices.
  static SortedChoices sorted;
  static std::vector<i64> next;
  sorted.row_of_choice.clear(), sorted.runs.clear(), next.assign(experts, 0);
  for (i64 t = 0; t < ids.size(); ++t) {
    for (i64 i = 0; i < ids.cols(); ++i) {
      const i64 expert = expert_map ? Ints(*expert_map, "expert_map")(ids(t, i)) : ids(t, i);
      if (!expert_map || expert >= 0) ++next[in_range(expert, experts, "expert")];
      sorted.row_of_choice.push_back(expert);
    }
  }
  i64 total = 0;
  for (i64 expert = 0; expert < experts; ++expert) {
    const i64 rows = std::exchange(next[expert], total);
    if (rows == 0) continue;
    const i64 runs = ceil_div(rows, kRunRows);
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

// LoRA's two matrices for one product. Each is [adapters, experts, outputs, inputs].
struct LowRank {
  Tensor a, b;

  LowRank(const MaybeTensor& first, const MaybeTensor& second, i64 experts, i64 outputs, i64 inputs)
      : a(first.value_or(Tensor{})), b(second.value_or(Tensor{})) {
    check_floats(a, "an adapter's A", {kAny, experts, kAny, inputs});
    check_floats(b, "an adapter's B", {a.shape[0], experts, outputs, a.shape[2]});
  }

  // out += B @ A @ x, for one row. `index` holds the number of its adapter.
  void add(const Tensor& out, const Tensor& x, i64 expert, const Tensor& index) const {
    thread_local ScratchMatrix scratch;
    const Tensor low = scratch.get(DType::f32, 1, a.shape[2]);
    kernels().multiply_by_index(low, x, a.select(1, expert), index, 1, false);
    kernels().multiply_by_index(out, low, b.select(1, expert), index, 1, true);
  }
};

// out[t] = the weighted sum, over t's experts, of down @ gating(up @ x), with Gating as in isa.h.
// `ups` holds each expert's gate and then, if it is gated, its up projection, of `inner` each.
// Where those two are stored differently, `ups` holds the gate alone, and `seconds` the other.
// `adapters` has each token's LoRA adapter, or a negative number. A token may be several rows of x.
void experts(const Tensor& out, const Tensor& x, const Tensor& weights, const Tensor& ids,
             const MaybeTensor& expert_map,  //
             const Tensor& ups, i64 up_tag, const MaybeTensor& up_order,
             const MaybeTensor& up_scales,  //
             const MaybeTensor& seconds, i64 second_tag, const MaybeTensor& second_order,
             const MaybeTensor& second_scales,  //
             const Tensor& downs, i64 down_tag, const MaybeTensor& down_order,
             const MaybeTensor& down_scales,  //
             const MaybeTensor& up_biases, const MaybeTensor& down_biases, i64 inner, i64 function,
             i64 gated, double limit, double offset, double sharpness, i64 limit_after,  //
             const MaybeTensor& adapters, const MaybeTensor& down_a, const MaybeTensor& down_b,
             const MaybeTensor& first_a, const MaybeTensor& first_b, const MaybeTensor& second_a,
             const MaybeTensor& second_b) {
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
  const SortedChoices& sorted = sort_by_expert(Ints(ids, "ids", 2), expert_map, ups.shape[0]);
  const i64 rows = sorted.token_of_row.size(), runs = sorted.runs.size();

  // The down projection's, and then the gate's and the up projection's.
  std::vector<LowRank> low_ranks;
  bool adapted = false;
  if (adapters) {
    check_ints(*adapters, "adapters", {kAny});
    require(adapters->shape[0] ? tokens % adapters->shape[0] == 0 : !tokens,
            "the rows do not divide among the adapters' tokens");
    low_ranks.emplace_back(down_a, down_b, ups.shape[0], width, inner);
    low_ranks.emplace_back(first_a, first_b, ups.shape[0], inner, width);
    if (gated) low_ranks.emplace_back(second_a, second_b, ups.shape[0], inner, width);
    for (i64 t = 0; t < adapters->shape[0]; ++t) {
      if (adapters->index(t) < 0) continue;
      for (const LowRank& each : low_ranks)
        in_range(adapters->index(t), each.a.shape[0], "adapter");
      adapted = true;
    }
  }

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
  const bool whole_runs = threads == 1 || (node_count() == 1 && runs >= kTasksPerThread * threads);
  if (whole_runs && !adapted) {
    parallel_for(runs, [&](i64 task) {
      thread_local ScratchMatrix own_gates;
      const Run& run = sorted.runs[task];
      const Tensor gates = own_gates.get(DType::f32, run.rows, wide);
      run_up(gates, run, 0, part_width);
      run_down(gates, run, 0, width);
    });
  } else {
    const Tensor gates = all_gates.get(DType::f32, rows, wide);
    static std::vector<i64> costs;
    costs.assign(1, 0);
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
    const auto each_adapted_row = [&](const auto& add) {
      parallel_for(rows, [&](i64 row) {
        const auto is_before = [&](const Run& run) { return run.first + run.rows <= row; };
        const Run& run = *std::partition_point(sorted.runs.begin(), sorted.runs.end(), is_before);
        const i64 token = sorted.token_of_row[row] / (tokens / adapters->shape[0]);
        if (adapters->index(token) >= 0) add(row, run.expert, adapters->slice(0, token, 1));
      });
    };
    pass(part_width, run_up);
    if (adapted) {
      each_adapted_row([&](i64 row, i64 expert, const Tensor& index) {
        const Tensor in = x.slice(0, sorted.token_of_row[row], 1), own = gates.slice(0, row, 1);
        for (i64 half = 0; half < wide / inner; ++half)
          low_ranks[1 + half].add(own.slice(1, half * inner, inner), in, expert, index);
      });
    }
    pass(width, run_down);
    if (adapted) {
      each_adapted_row([&](i64 row, i64 expert, const Tensor& index) {
        thread_local ScratchMatrix activated;
        const Tensor in = activated.get(x.type, 1, inner);
        kernels().gate(in, gates.slice(0, row, 1), gating);
        low_ranks[0].add(results.slice(0, row, 1), in, expert, index);
      });
    }
  }
  kernels().weighted_sum(out, results, sorted.row_of_choice.data(), weights);
}
HW_ROW_OPERATOR(experts, "product tail", "out:rows:written x:rows weights:rows ids:rows");

}  // namespace
}  // namespace hw
