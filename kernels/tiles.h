// Takes a tile of rows through several calls, while its intermediate results are in one core's
// cache. hw_plugin/graph/tiling.py chooses the calls, and api.h has their encoding.
#pragma once

#include <vector>

#include "ops/registry.h"

namespace hw {

struct TiledArgument {
  enum class Kind {
    whole,    // Every tile gets it as it is.
    rows,     // A tile gets its own rows of the tensor.
    columns,  // A tile gets the elements of the last dimension that are numbered as its rows.
    scratch,  // A tile gets memory of its own. The tensor's address is an offset into that.
  };
  Kind kind;
  Value value;
  i64 start;  // For scratch: that memory starts this many bytes in, for each row of the tile.
};

struct TiledCall {
  const Operator* op;
  std::vector<TiledArgument> arguments;
};

// `row_bytes` is the scratch memory that one row needs.
void run_in_tiles(const std::vector<TiledCall>& calls, i64 rows, i64 row_bytes);

}  // namespace hw
