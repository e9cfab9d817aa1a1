#pragma once

#include "pooling/pool.h"

namespace torchops {

// Returns false, having done nothing, unless the windows are small and the channels many and last.
bool try_pixels(const PoolForward& args);

}  // namespace torchops
