#include "core/rows_cpu.h"

#include "lstm/rows_math.h"

namespace torchops {

TORCHOPS_ROW_PROGRAM(Cpu, SparseRelu);
TORCHOPS_ROW_PROGRAM(Cpu, LayerNormGates);

}  // namespace torchops
