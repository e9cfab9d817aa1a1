#include "core/sweep_cuda.cuh"
#include "darknet/elementwise_math.h"

namespace torchops {

TORCHOPS_PLAIN_LAYERS(const Gpu&);

}  // namespace torchops
