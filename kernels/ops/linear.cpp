// Packed weights: making them, multiplying by them, and looking rows up in them.
#include <cstring>
#include <vector>

#include "isa.h"
#include "ops/packed.h"
#include "ops/registry.h"
#include "pool.h"

namespace hw {
namespace {

// Copies one row of a weight between its plain and its packed form, `Unit` bytes at a time.
template <size_t Unit>
void copy_units(char* to, i64 to_step, const char* from, i64 from_step, i64 bytes) {
  for (; bytes >= i64(Unit); bytes -= Unit, to += to_step, from += from_step) {
    std::memcpy(to, from, Unit);
  }
  if (bytes) std::memcpy(to, from, bytes);
}

void copy_row(const Tensor& packed, i64 row, char* plain, i64 inputs, bool into_packed) {
  const i64 element = size_of(packed.type), unit = element * group_of(packed.type);
  char* column = packed.data + row / kPanel * packed.stride[0] * element + row % kPanel * unit;
  const auto copy = unit == 4 ? copy_units<4> : copy_units<2>;
  if (into_packed) {
    copy(column, kPanel * unit, plain, unit, inputs * element);
  } else {
    copy(plain, unit, column, kPanel * unit, inputs * element);
  }
}

void read_row(const Tensor& out, i64 place, const Tensor& packed, i64 row) {
  if (packed.type == DType::u8) {
    return products().restore_row(out.row(place), out.type, out.cols(), packed, row);
  }
  if (packed.type == out.type) return copy_row(packed, row, out.row(place), out.cols(), false);
  std::vector<char> halves(out.cols() * size_of(packed.type));
  copy_row(packed, row, halves.data(), out.cols(), false);
  kernels().convert({out.row(place), out.type, 1, {out.cols()}, {1}},
                    {halves.data(), packed.type, 1, {out.cols()}, {1}});
}

// Quantizes too, if `packed` is bytes.
void pack(const Tensor& packed, const Tensor& weight) {
  check_floats(weight, "weight", {kAny, kAny});
  const i64 outputs = weight.shape[0], inputs = weight.shape[1];
  check_packed(packed, outputs, inputs, weight.type);
  require(packed.type == DType::u8 || packed.type == weight.type,
          "packed and weight must have one type");
  const i64 element = size_of(packed.type);
  parallel_for(packed.shape[0], [&](i64 panel) {
    if (packed.type == DType::u8) return products().quantize_panel(packed, weight, panel);
    std::memset(packed.data + panel * packed.stride[0] * element, 0,
                packed.shape[1] * packed.shape[2] * element);
    for (i64 row = panel * kPanel; row < std::min(outputs, (panel + 1) * kPanel); ++row) {
      copy_row(packed, row, weight.row(row), inputs, true);
    }
  });
}
HW_OPERATOR(pack);

// out[i] = weight[ids[i]], which lets tied embeddings be stored once.
void packed_rows(const Tensor& out, const Tensor& packed, const Tensor& ids, i64 outputs) {
  check_ints(ids, "ids", {kAny});
  check_floats(out, "out", {ids.shape[0], kAny});
  check_packed(packed, outputs, out.cols(), out.type);
  for (i64 i = 0; i < ids.shape[0]; ++i) in_range(ids.index(i), outputs, "id");
  parallel_rows(ids.shape[0], out.cols(), [&](i64 first, i64 last) {
    for (i64 i = first; i < last; ++i) read_row(out, i, packed, ids.index(i));
  });
}
HW_OPERATOR(packed_rows);

// The same for a rank that holds rows [first, first + count) of a table. Other ids give zeros.
void shard_rows(const Tensor& out, const Tensor& packed, const Tensor& ids, i64 first, i64 count) {
  check_ints(ids, "ids", {kAny});
  check_floats(out, "out", {ids.shape[0], kAny});
  check_packed(packed, packed.shape[0] * kPanel, out.cols(), out.type);
  require(first >= 0 && count >= 0 && count <= packed.shape[0] * kPanel,
          "the shard is not in packed");
  parallel_rows(ids.shape[0], out.cols(), [&](i64 begin, i64 end) {
    for (i64 i = begin; i < end; ++i) {
      if (const i64 id = ids.index(i); id >= first && id - first < count) {
        read_row(out, i, packed, id - first);
      } else {
        std::memset(out.row(i), 0, out.cols() * size_of(out.type));
      }
    }
  });
}
HW_OPERATOR(shard_rows);

// out = x @ weight.T + bias
void linear(const Tensor& out, const Tensor& x, const Tensor& packed, const MaybeTensor& bias) {
  check_floats(x, "x", {kAny, kAny});
  check_floats(out, "out", {x.shape[0], kAny});
  check_packed(packed, out.cols(), x.cols(), x.type);
  if (bias) check_floats(*bias, "bias", {out.cols()});
  if (x.shape[0] > 0) products().linear({out, x, packed, bias});
}
HW_OPERATOR(linear);

}  // namespace
}  // namespace hw
