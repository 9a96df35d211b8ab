// Stands in for an instruction set that is on trial. It has the portable kernels, with the fault
// that the variable FAULT names.
#include <chrono>
#include <cstdlib>
#include <string>
#include <thread>

#include "isa.h"

namespace hw {
namespace portable {
extern const Kernels table;
extern const Products product_table;
}  // namespace portable

namespace plain_amx {
namespace {

const std::string fault = std::getenv("FAULT");
constexpr i64 kFaultyTag = 20;  // q4_k

void faulty_linear(const Linear& call) {
  if (fault == "illegal") __builtin_trap();
  if (fault == "idle") return;
  portable::product_table.formats[kFaultyTag].linear(call);
  float& last = *call.out.at<float>(call.out.shape[0] - 1, call.out.cols() - 1);
  if (fault == "value") last = -last;
  if (fault == "batch" && call.out.shape[0] == 3) last *= 1.000001f;
}

bool faulty_attention(const Attention& call) {
  Attention changed = call;
  if (fault == "attention") changed.scale *= 1.05f;
  if (fault == "slow") std::this_thread::sleep_for(std::chrono::milliseconds(100));
  if (!portable::product_table.dotted_attention(changed)) portable::table.attention(changed);
  return true;
}

const Format* faulty_formats() {
  static Format formats[64];
  std::copy_n(portable::product_table.formats, portable::product_table.format_count, formats);
  formats[kFaultyTag].linear = faulty_linear;
  return formats;
}

}  // namespace

extern const Products product_table;
const Products product_table = {faulty_formats(), portable::product_table.format_count,
                                portable::product_table.multiply_add, faulty_attention, nullptr};

}  // namespace plain_amx
}  // namespace hw
