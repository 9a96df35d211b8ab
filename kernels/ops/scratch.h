// Memory for an operator's intermediate results.
#pragma once

#include <vector>

#include "tensor.h"

namespace hw {

// A matrix in memory that is kept from call to call. Operators never run at the same time.
class ScratchMatrix {
 public:
  Tensor get(DType type, i64 rows, i64 cols) {
    const size_t lines = ceil_div(rows * cols * size_of(type), sizeof(Line));
    if (lines > memory_.size()) memory_ = std::vector<Line>(lines);
    return {reinterpret_cast<char*>(memory_.data()), type, 2, {rows, cols}, {cols, 1}};
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::vector<Line> memory_;
};

}  // namespace hw
