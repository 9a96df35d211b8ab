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

struct TiledCalls {
  std::vector<const Operator*> operators;
  std::vector<TiledArgument> arguments;  // Those of each in turn.
};

// `row_bytes` is the scratch memory that one row needs. If `head_parts` is over 1, the calls treat
// each head alone too, and the second dimension of each tensor that has more than two is its heads,
// which can be cut into that many equal parts.
void run_in_tiles(const TiledCalls& calls, i64 rows, i64 row_bytes, i64 head_parts);

}  // namespace hw
