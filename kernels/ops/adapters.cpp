// LoRA's small products, in which each token has its own adapter.
#include "isa.h"
#include "ops/check.h"
#include "ops/registry.h"

namespace hw {
namespace {

// out[t] = scale * weights[indices[t]] @ x[t], or += that. A negative index counts as zeros.
void multiply_by_index(const Tensor& out, const Tensor& x, const Tensor& weights,
                       const Tensor& indices, double scale, i64 add) {
  check_floats(x, "x", {kAny, kAny});
  check_floats(out, "out", {x.shape[0], kAny});
  check_floats(weights, "weights", {kAny, out.cols(), x.cols()});
  check_ints(indices, "indices", {x.shape[0]});
  require(x.cols() > 0, "the weights are empty");
  for (i64 t = 0; t < x.shape[0]; ++t) {
    if (indices.index(t) >= 0) in_range(indices.index(t), weights.shape[0], "index");
  }
  kernels().multiply_by_index(out, x, weights, indices, float(scale), add);
}
HW_OPERATOR(multiply_by_index);

}  // namespace
}  // namespace hw
