// Quantized weights: rounding floats to codes, and laying codes out in records.
#include <cstring>

#include "isa.h"
#include "ops/packed.h"
#include "ops/registry.h"
#include "pool.h"

namespace hw {
namespace {

void check_bytes(const Tensor& t, const char* name, i64 rows, i64 cols) {
  if (t.type != DType::u8) reject(name, "must be bytes");
  check_shape(t, name, {rows, cols});
  check_dense_rows(t, name);
}

// Rounding, in isa.h, describes the arguments.
void quantize(const Tensor& codes, const Tensor& scales, const MaybeTensor& multipliers,
              const Tensor& weight, const MaybeTensor& input_scales, i64 bits) {
  check_floats(weight, "weight", {kAny, kAny});
  check_bytes(codes, "codes", weight.shape[0], weight.cols());
  const i64 block = kQuantGroup * (multipliers ? kTwoLevelGroups : 1);
  check_shape(scales, "scales", {weight.shape[0], ceil_div(weight.cols(), block)});
  if (multipliers) {
    require(weight.cols() % block == 0, "two-level scales need a multiple of 256 inputs");
    check_bytes(*multipliers, "multipliers", weight.shape[0], weight.cols() / kQuantGroup);
  }
  require(scales.type == DType::f16, "scales must be float16");
  if (input_scales) check_float32(*input_scales, "input_scales", {weight.cols()});
  require(bits >= 2 && bits <= 8, "bits must be from 2 to 8");
  kernels().quantize({codes, scales, multipliers, weight, input_scales, bits});
}
HW_OPERATOR(quantize);

// sums[j] += the sum over rows i of weight[i, j]^2 / mean(weight[i]^2)
void add_column_squares(const Tensor& sums, const Tensor& weight) {
  check_floats(weight, "weight", {kAny, kAny});
  check_float32(sums, "sums", {weight.cols()});
  kernels().add_column_squares(sums, weight);
}
HW_OPERATOR(add_column_squares);

// `entries` is [entries, inputs]. See Codebook.
void load_codebook(i64 tag, const Tensor& entries) {
  Codebook* book = products().formats[in_range(tag, products().format_count, "format")].codebook;
  require(book, "this format has no codebook");
  check_bytes(entries, "entries", kAny, book->inputs);
  require(entries.shape[0] <= Codebook::kMostEntries, "the codebook is too long");
  for (i64 entry = 0; entry < entries.shape[0]; ++entry) {
    uint32_t word = 0;
    for (int i = 0; i < book->inputs; ++i)
      word |= in_range(*entries.at<uint8_t>(entry, i), 8, "place") << (i % 4 * 8 + i / 4 * 4);
    book->entries[entry] = word;
  }
  book->loaded = true;
}
HW_OPERATOR(load_codebook);

// Takes 32 codes to one output's lanes of `Bits` lines.
template <int Bits>
void write_lines(char* to, const uint8_t* codes) {
  constexpr auto mask = [](int bits) { return 0x01010101u * ((1 << bits) - 1); };
  uint32_t quads[8], lines[Bits + 1] = {};
  std::memcpy(quads, codes, sizeof quads);
#pragma GCC unroll 8
  for (int quad = 0; quad < 8; ++quad) {
    const int line = quad * Bits / 8, shift = quad * Bits % 8, low = std::min(Bits, 8 - shift);
    lines[line] |= (quads[quad] & mask(low)) << shift;
    lines[line + 1] |= quads[quad] >> low & mask(Bits - low);
  }
  for (int line = 0; line < Bits; ++line) std::memcpy(to + line * kPanel * 4, lines + line, 4);
}

void write_codes(char* group, i64 col, const uint8_t* codes, const Coding& coding) {
  if (coding.lane_bytes == 2) {
    for (int i = 0; i < kQuantGroup; i += 2)
      std::memcpy(group + i * kPanel + col * 2, codes + i, 2);
    return;
  }
  constexpr decltype(&write_lines<1>) writers[] = {write_lines<1>, write_lines<2>, write_lines<3>,
                                                   write_lines<4>, write_lines<5>, write_lines<6>,
                                                   write_lines<7>, write_lines<8>};
  if (coding.bits > 0) writers[coding.bits - 1](group + col * 4, codes);
}

// Writes some of a weight's rows, from `first_row`. Each row of `codes`, `words` and `bytes` holds
// those of all its records or groups, end to end. Coding, in isa.h, describes them.
void pack_codes(const Tensor& packed, i64 tag, i64 first_row, const Tensor& codes,
                const MaybeTensor& words, const MaybeTensor& bytes) {
  check_bytes(codes, "codes", kAny, kAny);
  check_shape(packed, "packed", {kAny, kAny, kAny});
  const i64 rows = codes.shape[0], records = packed.shape[1], room = packed.shape[0] * kPanel;
  const Coding& coding = check_packed(packed, tag, room, codes.cols(), DType::f32).coding;
  require(coding.groups > 0, "this format holds no codes");
  require(codes.cols() == records * coding.groups * kQuantGroup, "codes must be whole records");
  require(first_row >= 0 && first_row <= room - rows, "the rows are not in packed");
  require(bool(words) == (coding.words > 0) && bool(bytes) == (coding.bytes > 0),
          "this format takes other scales");
  if (words) check_shape(*words, "words", {rows, records * coding.words});
  require(!words || words->type == DType::f16, "words must be float16");
  if (bytes) check_bytes(*bytes, "bytes", rows, records * coding.groups * coding.bytes);
  const i64 first_panel = first_row / kPanel;
  parallel_for(ceil_div(first_row + rows, kPanel) - first_panel, [&](i64 task) {
    const i64 panel = first_panel + task, begin = std::max(first_row, panel * kPanel);
    const i64 end = std::min(first_row + rows, (panel + 1) * kPanel);
    for (i64 record = 0; record < records; ++record) {
      char* const start = packed.at<char>(panel, record);
      for (i64 output = begin; output < end; ++output) {
        const i64 row = output - first_row, col = output % kPanel;
        for (int i = 0; i < coding.words; ++i) {
          const uint16_t* word = words->at<uint16_t>(row, record * coding.words + i);
          std::memcpy(start + (i * kPanel + col) * 2, word, 2);
        }
        char* to = start + coding.word_bytes();
        for (i64 group = record * coding.groups; group < (record + 1) * coding.groups; ++group) {
          write_codes(to, col, codes.at<uint8_t>(row, group * kQuantGroup), coding);
          for (int i = 0; i < coding.bytes; ++i)
            to[coding.code_bytes() + i * kPanel + col] =
                *bytes->at<char>(row, group * coding.bytes + i);
          to += coding.group_bytes();
        }
      }
    }
  });
}
HW_OPERATOR(pack_codes);

}  // namespace
}  // namespace hw
