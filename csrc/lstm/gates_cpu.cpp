#include "core/sweep_cpu.h"
#include "lstm/gates_math.h"

namespace torchops {

TORCHOPS_GATES(Cpu);

}  // namespace torchops
