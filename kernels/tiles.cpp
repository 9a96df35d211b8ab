#include "tiles.h"

#include <string_view>

#include "ops/check.h"
#include "ops/scratch.h"
#include "pool.h"

namespace hw {
namespace {

// A tile reads every weight once. Below the lower bound that costs more than the cache saves, and
// above the upper one a small encoder's feed-forward layer outgrows L2.
constexpr i64 kFewestRows = 48, kMostRows = 96;

// Whole register tiles of the matrix products, on every instruction set.
constexpr i64 kUnit = 12;

void run_tile(const TiledCalls& calls, i64 first, i64 rows, i64 row_bytes, i64 part, i64 parts) {
  thread_local ScratchMatrix memory;
  char* scratch = memory.get(DType::u8, rows, row_bytes).data;
  thread_local std::vector<Value> values;
  auto next = calls.arguments.begin();
  for (const Operator* op : calls.operators) {
    values.clear();
    for (i64 i = 0; i < op->arity; ++i) {
      const TiledArgument& argument = *next++;
      Value& value = values.emplace_back(argument.value);
      if (argument.kind == TiledArgument::Kind::whole) continue;
      Tensor& tensor = std::get<Tensor>(value);
      if (argument.kind == TiledArgument::Kind::columns) {
        tensor = tensor.slice(tensor.dims - 1, first, rows);
        continue;
      }
      if (argument.kind == TiledArgument::Kind::scratch) {
        tensor.data = scratch + argument.start * rows + reinterpret_cast<intptr_t>(tensor.data);
      }
      tensor = tensor.slice(0, argument.kind == TiledArgument::Kind::rows ? first : 0, rows);
    }
    for (Value& value : values) {
      Tensor* t = std::get_if<Tensor>(&value);
      if (parts == 1 || !t || t->dims < 3) continue;
      require(t->shape[1] % parts == 0, "a tensor's heads do not divide into the group's parts");
      *t = t->slice(1, t->shape[1] / parts * part, t->shape[1] / parts);
    }
    op->run(values.data());
  }
}

// Too few rows make one tile, and each of its calls shares its own work among the threads.
i64 tiles_with_products(i64 rows) {
  const i64 threads = thread_count();
  return rows < threads * kFewestRows ? 1 : round_up(ceil_div(rows, kMostRows), threads);
}

// With no weights to read, a tile need only be worth handing to another thread.
i64 tiles_without_products(const TiledCalls& calls, i64 rows) {
  i64 elements = 0;
  for (const TiledArgument& argument : calls.arguments) {
    if (argument.kind == TiledArgument::Kind::whole) continue;
    const Tensor& tensor = std::get<Tensor>(argument.value);
    elements += tensor.rows() * tensor.cols() / 2;  // As it is read, and as it is written.
  }
  const i64 enough = std::max(4 * i64(thread_count()), ceil_div(rows, kMostRows));
  return std::max<i64>(1, std::min({rows, enough, elements / kGrain}));
}

}  // namespace

void run_in_tiles(const TiledCalls& calls, i64 rows, i64 row_bytes, i64 head_parts) {
  const bool has_products =
      std::any_of(calls.operators.begin(), calls.operators.end(),
                  [](const Operator* op) { return std::string_view(op->name) == "linear"; });
  const i64 tiles = has_products ? tiles_with_products(rows) : tiles_without_products(calls, rows);
  const i64 unit = has_products ? kUnit : 1;
  // Where the rows would leave most threads idle, as one token does.
  const i64 parts =
      4 * tiles <= thread_count() && tiles * head_parts <= thread_count() ? head_parts : 1;
  parallel_for(tiles * parts, [&](i64 task) {
    const i64 tile = task % tiles;
    const auto start = [&](i64 i) { return std::min(rows, round_up(rows * i / tiles, unit)); };
    run_tile(calls, start(tile), start(tile + 1) - start(tile), row_bytes, task / tiles, parts);
  });
}

}  // namespace hw
