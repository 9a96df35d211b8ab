#include "tiles.h"

#include <string_view>

#include "ops/scratch.h"
#include "pool.h"

namespace hw {
namespace {

// A tile reads every weight once. Below the lower bound that costs more than the cache saves, and
// above the upper one a small encoder's feed-forward layer outgrows L2.
constexpr i64 kFewestRows = 48, kMostRows = 96;

// Whole register tiles of the matrix products, on every instruction set.
constexpr i64 kUnit = 12;

void run_tile(const std::vector<TiledCall>& calls, i64 first, i64 rows, i64 row_bytes) {
  thread_local ScratchMatrix memory;
  char* scratch = memory.get(DType::u8, rows, row_bytes).data;
  std::vector<Value> values;
  for (const TiledCall& call : calls) {
    values.clear();
    for (const TiledArgument& argument : call.arguments) {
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
    call.op->run(values.data());
  }
}

// Too few rows make one tile, and each of its calls shares its own work among the threads.
i64 tiles_with_products(i64 rows) {
  const i64 threads = thread_count();
  return rows < threads * kFewestRows ? 1 : round_up(ceil_div(rows, kMostRows), threads);
}

// With no weights to read, a tile need only be worth handing to another thread.
i64 tiles_without_products(const std::vector<TiledCall>& calls, i64 rows) {
  i64 elements = 0;
  for (const TiledCall& call : calls) {
    for (const TiledArgument& argument : call.arguments) {
      if (argument.kind == TiledArgument::Kind::whole) continue;
      const Tensor& tensor = std::get<Tensor>(argument.value);
      elements += tensor.rows() * tensor.cols() / 2;  // As it is read, and as it is written.
    }
  }
  const i64 enough = std::max(4 * i64(thread_count()), ceil_div(rows, kMostRows));
  return std::max<i64>(1, std::min({rows, enough, elements / kGrain}));
}

}  // namespace

void run_in_tiles(const std::vector<TiledCall>& calls, i64 rows, i64 row_bytes) {
  const bool has_products = std::any_of(calls.begin(), calls.end(), [](const TiledCall& call) {
    return std::string_view(call.op->name) == "linear";
  });
  const i64 tiles = has_products ? tiles_with_products(rows) : tiles_without_products(calls, rows);
  const i64 unit = has_products ? kUnit : 1;
  parallel_for(tiles, [&](i64 tile) {
    const auto start = [&](i64 i) { return std::min(rows, round_up(rows * i / tiles, unit)); };
    run_tile(calls, start(tile), start(tile + 1) - start(tile), row_bytes);
  });
}

}  // namespace hw
