#include "tiles.h"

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
      if (argument.kind == TiledArgument::Kind::scratch) {
        tensor.data = scratch + argument.start * rows + reinterpret_cast<intptr_t>(tensor.data);
      }
      tensor = tensor.slice(0, argument.kind == TiledArgument::Kind::rows ? first : 0, rows);
    }
    call.op->run(values.data());
  }
}

}  // namespace

void run_in_tiles(const std::vector<TiledCall>& calls, i64 rows, i64 row_bytes) {
  const i64 threads = thread_count();
  // Too few rows make one tile, and each of its calls shares its own work among the threads.
  const i64 tiles = rows < threads * kFewestRows ? 1 : round_up(ceil_div(rows, kMostRows), threads);
  parallel_for(tiles, [&](i64 tile) {
    const auto start = [&](i64 i) { return std::min(rows, round_up(rows * i / tiles, kUnit)); };
    run_tile(calls, start(tile), start(tile + 1) - start(tile), row_bytes);
  });
}

}  // namespace hw
