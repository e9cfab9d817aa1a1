#include "core/sweep_cpu.h"
#include "darknet/elementwise_math.h"

namespace torchops {

TORCHOPS_ACTIVATING_LAYERS(Cpu);
TORCHOPS_PLAIN_LAYERS(Cpu);

}  // namespace torchops
