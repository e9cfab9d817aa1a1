#include "core/sweep_cuda.cuh"
#include "lstm/gates_math.h"

namespace torchops {

TORCHOPS_GATES(const Gpu&);

}  // namespace torchops
