// Loads that find the machine's limits. The caller times them.
#include <atomic>

#include "isa.h"
#include "ops/check.h"
#include "ops/registry.h"
#include "pool.h"

namespace hw {
namespace {

// Reads `words` once, each thread from `streams` places at a time. out[0] is their XOR.
void read_memory(const Tensor& out, const Tensor& words, i64 streams) {
  check_ints(words, "words", {kAny});
  check_dense_rows(words, "words");
  require(words.type == DType::i32, "words must be int32");
  require(streams >= 1 && streams <= 8, "streams must be from 1 to 8");
  const i64 tasks = 4 * thread_count(), step = round_up(ceil_div(words.cols(), tasks), 16);
  std::atomic<uint32_t> total{0};
  parallel_for(tasks, [&](i64 i) {
    const i64 count = std::min(step, words.cols() - i * step);
    if (count > 0) total ^= kernels().read_memory(words.data + i * step * 4, count * 4, streams);
  });
  Ints(out, "out").set(0, int32_t(total));
}
HW_OPERATOR(read_memory);

// Keeps every thread on the multiply-add that `linear` uses for weights typed as `like`.
// out[0] is the number of FLOPs done.
void multiply_add(const Tensor& out, const Tensor& like, i64 rounds) {
  if (like.type != DType::u8) check_floats(like, "like");
  require(rounds >= 0, "rounds must not be negative");
  std::atomic<i64> total{0};
  parallel_for(16 * thread_count(),
               [&](i64) { total += i64(products().multiply_add(like.type, rounds)); });
  Ints(out, "out").set(0, total);
}
HW_OPERATOR(multiply_add);

// out[0] = whether few rows of bfloat16 have to go through AMX, which is slow for them.
void decodes_on_tiles(const Tensor& out) {
  const auto match = products().vectors_match_tiles;
  Ints(out, "out").set(0, match && !match());
}
HW_OPERATOR(decodes_on_tiles);

}  // namespace
}  // namespace hw
