// Packed weights: making them, multiplying by them, and looking rows up in them.
#include <atomic>
#include <cstring>

#include "isa.h"
#include "ops/packed.h"
#include "ops/registry.h"
#include "pool.h"

namespace hw {
namespace {

// Rounds the weight, if the format is narrower.
void pack(const Tensor& packed, i64 tag, const Tensor& weight) {
  check_floats(weight, "weight", {kAny, kAny});
  const Format& format = check_packed(packed, tag, weight.shape[0], weight.cols(), weight.type);
  require(format.pack_panel, "this format is packed from codes");
  std::atomic<bool> fits{true};
  parallel_for(packed.shape[0], [&](i64 panel) {
    if (!format.pack_panel(packed, weight, panel)) fits = false;
  });
  require(fits, "packed has no room for its headers");
}
HW_OPERATOR(pack);

// out[i] = the steps that panel i of the weight needs for its header, in a format that has one.
void header_steps(const Tensor& out, i64 tag, const Tensor& weight) {
  check_floats(weight, "weight", {kAny, kAny});
  check_ints(out, "out", {ceil_div(weight.shape[0], kPanel)});
  require(out.type == DType::i64, "out must be int64");
  const Format& format = products().formats[in_range(tag, products().format_count, "format")];
  require(format.header_steps, "this format has no headers");
  require(format.takes(weight.type), "packed and its operand must have one type");
  parallel_for(out.shape[0],
               [&](i64 panel) { *out.at<i64>(panel) = format.header_steps(weight, panel); });
}
HW_OPERATOR(header_steps);

// out[i] = weight[ids[i]], which lets tied embeddings be stored once.
void packed_rows(const Tensor& out, const Tensor& packed, i64 tag, const Tensor& ids, i64 outputs) {
  check_ints(ids, "ids", {kAny});
  check_floats(out, "out", {ids.shape[0], kAny});
  const Format& format = check_packed(packed, tag, outputs, out.cols(), out.type);
  for (i64 i = 0; i < ids.shape[0]; ++i) in_range(ids.index(i), outputs, "id");
  parallel_rows(ids.shape[0], out.cols(), [&](i64 first, i64 last) {
    for (i64 i = first; i < last; ++i) {
      format.unpack_row(out.row(i), out.type, out.cols(), packed, ids.index(i));
    }
  });
}
HW_OPERATOR(packed_rows);

// The same for a rank that holds rows [first, first + count) of a table. Other ids give zeros.
void shard_rows(const Tensor& out, const Tensor& packed, i64 tag, const Tensor& ids, i64 first,
                i64 count) {
  check_ints(ids, "ids", {kAny});
  check_floats(out, "out", {ids.shape[0], kAny});
  const Format& format = check_packed(packed, tag, packed.shape[0] * kPanel, out.cols(), out.type);
  require(first >= 0 && count >= 0 && count <= packed.shape[0] * kPanel,
          "the shard is not in packed");
  parallel_rows(ids.shape[0], out.cols(), [&](i64 begin, i64 end) {
    for (i64 i = begin; i < end; ++i) {
      if (const i64 id = ids.index(i); id >= first && id - first < count) {
        format.unpack_row(out.row(i), out.type, out.cols(), packed, id - first);
      } else {
        std::memset(out.row(i), 0, out.cols() * size_of(out.type));
      }
    }
  });
}
HW_OPERATOR(shard_rows);

// out = x @ weight.T + bias. Linear, in isa.h, describes `order` and `input_scales`.
void linear(const Tensor& out, const Tensor& x, const Tensor& packed, i64 tag,
            const MaybeTensor& order, const MaybeTensor& input_scales, const MaybeTensor& bias) {
  check_floats(x, "x", {kAny, kAny});
  check_floats(out, "out", {x.shape[0], kAny});
  const Format& format =
      check_weight(packed, tag, order, input_scales, out.cols(), x.cols(), x.type);
  if (bias) check_floats(*bias, "bias", {out.cols()});
  if (x.shape[0] > 0) format.linear({out, x, packed, bias, order, input_scales});
}
HW_ROW_OPERATOR(linear, "product encoder tail", "out:rows:written x:rows packed");

// out[:, h] = x[:, h] @ weights[h].T, where `packed` stacks one weight for each head.
void linear_by_head(const Tensor& out, const Tensor& x, const Tensor& packed, i64 tag) {
  check_floats(x, "x", {kAny, kAny, kAny});
  check_floats(out, "out", {x.shape[0], x.shape[1], kAny});
  check_shape(packed, "packed", {x.shape[1], kAny, kAny, kAny});
  const Format& format = check_packed(packed.select(0, 0), tag, out.cols(), x.cols(), x.type);
  constexpr i64 kTaskTokens = 192;
  const i64 pieces = ceil_div(x.shape[0], kTaskTokens);
  parallel_for(x.shape[1] * pieces, [&](i64 task) {
    const i64 head = task / pieces, first = task % pieces * kTaskTokens;
    const auto part = [&](const Tensor& t) {
      return t.select(1, head).slice(0, first, std::min(kTaskTokens, x.shape[0] - first));
    };
    format.linear({part(out), part(x), packed.select(0, head), {}});
  });
}
HW_OPERATOR(linear_by_head);

}  // namespace
}  // namespace hw
