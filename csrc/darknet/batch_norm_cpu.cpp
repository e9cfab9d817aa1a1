#include "core/sweep_cpu.h"
#include "darknet/batch_norm_math.h"

namespace torchops {

TORCHOPS_BATCH_NORM(Cpu);

void run(Cpu /*device*/, const ChannelCentres& job) {
  for (int64_t channel = 0; channel < job.sweep.channels; ++channel) job(channel);
}

}  // namespace torchops
