// Takes apart the bit fields of GGUF's blocks, as a file loads. Each row is one block.
#include <cstring>

#include "isa.h"
#include "ops/packed.h"
#include "ops/registry.h"
#include "pool.h"

namespace hw {
namespace {

constexpr i64 kBlocksPerTask = 512;

template <class Each>
void for_blocks(const Tensor& out, const Tensor& packed, Each each) {
  const i64 blocks = out.shape[0];
  parallel_for(ceil_div(blocks, kBlocksPerTask), [&](i64 task) {
    const i64 end = std::min(blocks, (task + 1) * kBlocksPerTask);
    for (i64 block = task * kBlocksPerTask; block < end; ++block)
      each(out.at<uint8_t>(block), packed.at<uint8_t>(block));
  });
}

// `Word` is as many bytes as are handled at once.
template <class Word>
void spread(const Tensor& out, const Tensor& packed, int bits, i64 width, int shift) {
  Word mask;
  std::memset(&mask, (1 << bits) - 1, sizeof mask);
  for_blocks(out, packed, [=, size = packed.cols()](uint8_t* to, const uint8_t* from) {
    for (const uint8_t* line = from; line < from + size; line += width) {
      for (int low = 0; low < 8; low += bits) {
        for (i64 i = 0; i < width; i += sizeof(Word), to += sizeof(Word)) {
          Word codes, before = {};
          std::memcpy(&codes, line + i, sizeof codes);
          if (shift) std::memcpy(&before, to, sizeof before);
          codes = before | (codes >> low & mask) << shift;
          std::memcpy(to, &codes, sizeof codes);
        }
      }
    }
  });
}

// Each `width` bytes of `packed` hold that many codes in their lowest bits, and later codes above
// them. `out` gets a byte for each. With a `shift`, they are the high bits of the codes in `out`.
void spread_bits(const Tensor& out, const Tensor& packed, i64 bits, i64 width, i64 shift) {
  require(bits == 1 || bits == 2 || bits == 4, "bits must be 1, 2 or 4");
  require(shift >= 0 && shift <= 8 - bits, "the codes must fit in a byte");
  check_bytes(packed, "packed", kAny, kAny);
  check_bytes(out, "out", packed.shape[0], packed.cols() * 8 / bits);
  require(width > 0 && packed.cols() % width == 0, "packed must be whole lines");
  using Wide = uint64_t __attribute__((vector_size(16)));
  (width % sizeof(Wide) ? spread<uint8_t> : spread<Wide>)(out, packed, bits, width, shift);
}
HW_OPERATOR(spread_bits);

// The eight scales and eight minimums of a block of Q4_K or Q5_K, in pairs. The first four of each
// have a byte's low six bits. The other four have a nibble of the last four bytes, and above it the
// bits that the first four leave.
void k_scales(const Tensor& out, const Tensor& packed) {
  check_bytes(packed, "packed", kAny, 12);
  check_bytes(out, "out", packed.shape[0], 16);
  for_blocks(out, packed, [](uint8_t* to, const uint8_t* from) {
    for (int group = 0; group < 4; ++group) {
      for (int which = 0; which < 2; ++which) {
        const uint8_t first = from[4 * which + group], last = from[8 + group];
        to[2 * group + which] = first & 63;
        to[2 * (group + 4) + which] = (last >> 4 * which & 15) | first >> 6 << 4;
      }
    }
  });
}
HW_OPERATOR(k_scales);

}  // namespace
}  // namespace hw
