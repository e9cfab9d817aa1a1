// Small windows of one dimension on the CPU, when only their maxima are wanted.
#pragma once

#include "pooling/pool.h"

namespace torchops {

// Returns false, having done nothing, for any other pooling.
bool try_lines(const PoolForward& args);

}  // namespace torchops
