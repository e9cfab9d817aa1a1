// The CPU's kernel for planes whose rows are too short to fill a vector.
#pragma once

#include "pooling/pool.h"

namespace torchops {

// Returns false, having done nothing, if the shape does not suit it.
bool try_small_planes(PoolForward args);

}  // namespace torchops
