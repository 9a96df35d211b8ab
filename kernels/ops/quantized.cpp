// Quantized weights: rounding floats to codes, and laying codes out in records.
#include <cstring>

#include "isa.h"
#include "ops/packed.h"
#include "ops/registry.h"
#include "pool.h"

namespace hw {
namespace {

// Rounding, in isa.h, describes the arguments.
void quantize(const Tensor& codes, const Tensor& scales, const MaybeTensor& multipliers,
              const Tensor& weight, const MaybeTensor& input_scales, i64 bits, i64 paired) {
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
  require(!paired || (bits == 8 && !multipliers && weight.cols() % (2 * kQuantGroup) == 0),
          "paired scales need 8 bits, and a multiple of 64 inputs");
  kernels().quantize({codes, scales, multipliers, weight, input_scales, bits, paired != 0});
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
    book->folded[entry] = word | word >> Codebook::fold(book->inputs);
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

// One group of `count` neighbouring outputs, whose codes are `stride` bytes apart.
template <int Bits>
void write_outputs(char* to, const uint8_t* codes, i64 stride, i64 count) {
  for (i64 i = 0; i < count; ++i) write_lines<Bits>(to + i * 4, codes + i * stride);
}

void write_codes(char* group, i64 col, const uint8_t* codes, i64 stride, i64 count,
                 const Coding& coding) {
  if (coding.lane_bytes == 2) {
    for (i64 output = 0; output < count; ++output) {
      for (int i = 0; i < kQuantGroup; i += 2)
        std::memcpy(group + i * kPanel + (col + output) * 2, codes + output * stride + i, 2);
    }
    return;
  }
  constexpr decltype(&write_outputs<1>) writers[] = {
      write_outputs<1>, write_outputs<2>, write_outputs<3>, write_outputs<4>,
      write_outputs<5>, write_outputs<6>, write_outputs<7>, write_outputs<8>};
  if (coding.bits > 0) writers[coding.bits - 1](group + col * 4, codes, stride, count);
}

// A line of a record: one value from each of `count` rows of `from`.
template <class T>
void write_column(char* to, const Tensor& from, i64 row, i64 col, i64 count) {
  const T* const values = from.at<T>(row, col);
  const i64 stride = from.stride[0];
  for (i64 i = 0; i < count; ++i) std::memcpy(to + i * sizeof(T), values + i * stride, sizeof(T));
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
    const i64 count = std::min(first_row + rows, (panel + 1) * kPanel) - begin;
    const i64 row = begin - first_row, col = begin % kPanel;
    for (i64 record = 0; record < records && count > 0; ++record) {
      char* to = packed.at<char>(panel, record);
      for (i64 word = record * coding.words; word < (record + 1) * coding.words; ++word) {
        write_column<uint16_t>(to + col * 2, *words, row, word, count);
        to += kPanel * 2;
      }
      for (i64 group = record * coding.groups; group < (record + 1) * coding.groups; ++group) {
        const uint8_t* const first = codes.at<uint8_t>(row, group * kQuantGroup);
        write_codes(to, col, first, codes.stride[0], count, coding);
        to += coding.code_bytes();
        for (i64 byte = group * coding.bytes; byte < (group + 1) * coding.bytes; ++byte) {
          write_column<uint8_t>(to + col, *bytes, row, byte, count);
          to += kPanel;
        }
      }
    }
  });
}
HW_OPERATOR(pack_codes);

}  // namespace
}  // namespace hw
