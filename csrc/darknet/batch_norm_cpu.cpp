#include "core/sweep_cpu.h"
#include "darknet/batch_norm_math.h"

namespace torchops {

TORCHOPS_BATCH_NORM_FORWARD(Cpu);
TORCHOPS_BATCH_NORM_BACKWARD(Cpu, false);
TORCHOPS_BATCH_NORM_BACKWARD(Cpu, true);

void run(Cpu /*device*/, const RunningUpdate& job) {
  for (int64_t channel = 0; channel < job.channels; ++channel) job(channel);
}

}  // namespace torchops
