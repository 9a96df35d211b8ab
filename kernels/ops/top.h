// Finds the highest of some values.
#pragma once

#include <cmath>
#include <numeric>
#include <vector>

#include "tensor.h"

namespace hw {

// Fills `order` with the indices of `count` values, starting with the `wanted` highest, in order.
// Of equals, the lower index wins. NaN counts as the highest, as in torch, so that it spreads.
template <class T>
void put_highest_first(std::vector<i64>& order, const T* values, i64 count, i64 wanted) {
  order.resize(count);
  std::iota(order.begin(), order.end(), 0);
  std::partial_sort(order.begin(), order.begin() + wanted, order.end(), [&](i64 a, i64 b) {
    const T x = values[a], y = values[b];
    if (std::isnan(x) != std::isnan(y)) return bool(std::isnan(x));
    return x > y || (!(x < y) && a < b);
  });
}

}  // namespace hw
