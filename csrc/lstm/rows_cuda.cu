#include "core/rows_cuda.cuh"
#include "lstm/rows_math.h"

namespace torchops {

TORCHOPS_ROW_PROGRAM(const Gpu&, SparseRelu);
TORCHOPS_ROW_PROGRAM(const Gpu&, LayerNormGates);

}  // namespace torchops
