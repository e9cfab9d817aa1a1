#include "core/sweep_cuda.cuh"
#include "darknet/batch_norm_math.h"

namespace torchops {

TORCHOPS_BATCH_NORM(const Gpu&);

void run(const Gpu& gpu, const ChannelCentres& job) { for_each(gpu, job.sweep.channels, job); }

}  // namespace torchops
